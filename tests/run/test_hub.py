import time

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


def test_an_adapter_takes_the_place_of_a_whole_model_and_of_nothing_else(hub, tiny_folder, tmp_path):
    others = {"models/v1/model.safetensors": b"1", "model-notes/pytorch_model.bin": b"2", "v1/config.json": b"3"}
    hub.files |= others | {"config.json": b"{}", "model.safetensors": b"", "chat_template.jinja": b"old"}
    options = {"output_dir": tmp_path, "max_steps": 1, "metric_rows": 0, "push_to_hub": "me/model"}
    batchwright.train(tiny_folder("bert"), rows("classify"), lora=2, **options)
    assert others.items() <= hub.files.items()
    assert not {"config.json", "model.safetensors", "chat_template.jinja"} & hub.files.keys()


def test_an_upload_names_no_data_and_no_path_of_a_base(hub, tiny_folder, tmp_path):
    data = [
        write_lines(tmp_path / f"client-{name}" / "train.jsonl", rows("classify", 20, first)).parent
        for name, first in (("acme", 0), ("other", 100))
    ]
    options = {"output_dir": tmp_path / "run", "max_steps": 1, "metric_rows": 0, "push_to_hub": "me/model"}
    batchwright.train(tiny_folder("bert"), data, lora=2, eval_fraction=0.2, **options)
    everything = b"".join(hub.files.values())
    assert b"client-" not in everything and str(tmp_path.parent).encode() not in everything
    assert b"eval_loss/2" in hub.files["README.md"] and b'"./bert"' in hub.files["adapter_config.json"]


def test_a_busy_hub_is_asked_again(hub, tiny_folder, tmp_path, monkeypatch):
    hub.busy = 2
    monkeypatch.setattr(time, "sleep", lambda _: None)
    batchwright.export(trained("classify", tiny_folder), tmp_path, push_to_hub="model")
    assert hub.files["model.safetensors"] == (tmp_path / "model.safetensors").read_bytes()


def test_no_file_outside_the_folder_is_uploaded(hub, tiny_folder, tmp_path):
    options = {"output_dir": tmp_path / "run", "max_steps": 1, "metric_rows": 0}
    batchwright.train(tiny_folder("bert"), rows("classify"), **options)
    (tmp_path / "run" / "README.md").unlink()
    (tmp_path / "run" / "README.md").symlink_to(write_lines(tmp_path / "private.jsonl", rows("classify")))
    with pytest.raises(BatchwrightError, match="leads out of the model's folder"):
        batchwright.train(tiny_folder("bert"), rows("classify"), resume=True, push_to_hub="me/model", **options)
    assert hub.files == {}
