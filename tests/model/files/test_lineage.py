import json
import shutil
from functools import partial

import pytest

import batchwright
from batchwright import BatchwrightError
from support.runs import rows


def test_an_adapter_is_refused_once_its_base_holds_other_weights(tiny_folder, tmp_path):
    base, table = shutil.copytree(tiny_folder("bert"), tmp_path / "base"), rows("classify")
    short = {"max_steps": 1, "metric_rows": 0, "learning_rate": 0.1}
    adapter = batchwright.train(base, table, output_dir=tmp_path / "adapter", lora=2, **short).output_dir
    batchwright.train(base, rows("masked"), task="text", output_dir=base, overwrite=True, **short)
    for use in (partial(batchwright.evaluate, adapter, table), partial(batchwright.export, adapter, tmp_path / "out")):
        with pytest.raises(BatchwrightError, match="trained on other weights"):
            use()
    record = adapter / "batchwright.json"
    record.write_text(json.dumps(json.loads(record.read_bytes()) | {"base_fingerprint": ""}))
    assert batchwright.evaluate(adapter, table)["rows"] == len(table)
