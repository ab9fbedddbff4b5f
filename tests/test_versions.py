import re
from pathlib import Path

import pytest

import batchwright
from batchwright import BatchwrightError, versions


def test_the_floor_for_training_is_the_release_that_is_tested(monkeypatch):
    pinned = (Path(__file__).parents[1] / "constraints-floor.txt").read_text(encoding="utf-8")
    major, minor = map(int, re.search(r"transformers==(\d+)\.(\d+)\.0", pinned).groups())
    installed, gated = {"torch": "2.13.0"}, versions.needs_current_libraries(lambda: "ran")
    monkeypatch.setattr(versions, "version", installed.__getitem__)
    installed["transformers"] = f"{major}.{minor}.0"
    assert gated() == "ran"
    installed["transformers"] = f"{major}.{minor - 1}.9"
    with pytest.raises(BatchwrightError, match=f"needs transformers {major}.{minor} or newer"):
        gated()


def test_an_old_peft_is_refused_only_where_an_adapter_needs_it(model, data, out, monkeypatch):
    installed = versions.version
    monkeypatch.setattr(versions, "version", lambda package: "0.18.1" if package == "peft" else installed(package))
    with pytest.raises(BatchwrightError, match=r"needs peft 0\.19"):
        batchwright.train(model("bert"), data("bert"), output_dir=out, lora=2)
    with pytest.raises(BatchwrightError, match=r"needs peft 0\.19"):
        batchwright.predict(model("llama", lora=True), data("llama"))
    assert batchwright.predict(model("bert"), data("bert"))
