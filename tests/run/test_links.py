"""A folder may come from anywhere. Reading it writes nothing, and nothing leaves it through a link."""

import json
import os
import shutil

import pytest

import batchwright
from batchwright import BatchwrightError
from support import training

pytestmark = pytest.mark.skipif(os.name == "nt", reason="needs links")
SHORT = {"max_steps": 1, "eval_fraction": 0}


def contents(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


@pytest.fixture
def elsewhere(tmp_path):
    folder = tmp_path / "elsewhere"
    (folder / "step-000001").mkdir(parents=True)
    for name in ("notes.txt", "b.txt", "config.json", "mine.jinja", "step-000001/state.json"):
        (folder / name).write_text("mine")
    return folder


@pytest.fixture
def half_swapped(model, elsewhere, out):
    shutil.copytree(model("llama"), out)
    (out / "link").symlink_to(elsewhere)
    ready = out / ".batchwright.ready"
    (ready / "link").mkdir(parents=True)
    (ready / "link" / "b.txt").write_text("theirs")
    (ready / ".replaced.json").write_text(
        json.dumps(["link/notes.txt", str(elsewhere / "b.txt"), "../elsewhere/b.txt"])
    )
    return out


def test_opening_a_model_changes_no_file(half_swapped, data, tmp_path):
    before = contents(tmp_path)
    batchwright.preview(half_swapped, data("llama"))
    assert contents(tmp_path) == before


def test_finishing_a_swap_stays_in_the_folder(half_swapped, model, data, elsewhere):
    before = contents(elsewhere)
    training.train(model("llama"), data("llama"), half_swapped, overwrite=True, **SHORT)
    assert contents(elsewhere) == before


@pytest.mark.parametrize(
    ("link", "target"),
    [
        ("metrics.jsonl", "notes.txt"),
        ("batchwright.running.json", "notes.txt"),
        ("README.md", "new.txt"),
        ("additional_chat_templates", "."),
        (".batchwright.staging", "."),
    ],
)
def test_a_run_writes_through_no_link(model, data, out, elsewhere, link, target):
    shutil.copytree(model("llama"), out)
    (out / "batchwright.json").write_text("{}")
    (out / link).symlink_to(elsewhere / target)
    before = contents(elsewhere)
    training.train(model("llama"), data("llama"), out, overwrite=True, **SHORT)
    assert contents(elsewhere) == before


@pytest.mark.parametrize("link", ["checkpoints", ".batchwright.ready"])
def test_a_link_in_the_place_of_a_runs_own_folder_is_refused(model, data, out, elsewhere, link):
    out.mkdir()
    (out / link).symlink_to(elsewhere)
    before = contents(elsewhere)
    with pytest.raises(BatchwrightError, match="is a link"):
        training.train(model("llama"), data("llama"), out, overwrite=True, **SHORT)
    assert contents(elsewhere) == before
