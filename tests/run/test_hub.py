import pytest

import batchwright
from batchwright import BatchwrightError
from support.hub import mock_hub
from support.runs import rows, trained, write_lines


@pytest.fixture
def hub(monkeypatch):
    with mock_hub(monkeypatch) as server:
        yield server


def test_a_run_is_uploaded_in_private_without_its_rows_or_paths(hub, tiny_folder, tmp_path):
    data = [row | {"text": f"confidential {row['text']}"} for row in rows("classify", 20)]
    options = {"output_dir": tmp_path / "run", "max_steps": 1, "save_every": 1, "push_to_hub": "me/model"}
    batchwright.train(tiny_folder("bert"), write_lines(tmp_path / "rows.jsonl", data), **options)
    assert hub.created["visibility"] == "private"
    assert {"model.safetensors", "config.json", "tokenizer.json", "README.md", "batchwright.json"} <= set(hub.files)
    everything = b"".join(hub.files.values())
    assert b"confidential" not in everything and str(tmp_path.parent).encode() not in everything

    (tmp_path / "download").mkdir()
    for name, content in hub.files.items():
        (tmp_path / "download" / name).write_bytes(content)
    assert batchwright.predict(tmp_path / "download", data) == batchwright.predict(tmp_path / "run", data)


def test_an_export_takes_the_place_of_an_uploaded_adapter(hub, tiny_folder, tmp_path):
    hub.files |= {"adapter_config.json": b"{}", "adapter_model.safetensors": b"", "LICENSE": b"mine"}
    result = batchwright.export(trained("chat_lora", tiny_folder), tmp_path, push_to_hub="model", public=True)
    assert (result.url, hub.created["visibility"]) == (f"{hub.url}/me/model", "public")
    assert hub.files["model.safetensors"] == (tmp_path / "model.safetensors").read_bytes()
    assert "LICENSE" in hub.files and "adapter_config.json" not in hub.files


def test_a_wrong_login_stops_the_run_before_it_trains(hub, tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    with pytest.raises(BatchwrightError, match="hf auth login"):
        batchwright.train(tiny_folder("bert"), rows("classify"), output_dir=tmp_path / "run", push_to_hub="me/model")
    assert not (tmp_path / "run").exists()


def test_a_token_that_may_only_read_stops_the_run_before_it_trains(hub, tiny_folder, tmp_path):
    hub.may_write, hub.visibility = False, "private"
    with pytest.raises(BatchwrightError, match="a token that may write"):
        batchwright.train(tiny_folder("bert"), rows("classify"), output_dir=tmp_path / "run", push_to_hub="me/model")
    assert not (tmp_path / "run").exists()


def test_a_public_repository_gets_nothing_without_public(hub, tiny_folder, tmp_path):
    hub.visibility = "public"
    with pytest.raises(BatchwrightError, match=r"(?s)me/model is a public repository.*--public"):
        batchwright.export(trained("chat_lora", tiny_folder), tmp_path, push_to_hub="model")
    assert hub.files == {}
