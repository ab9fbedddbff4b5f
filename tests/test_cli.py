import errno
import os
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path

import pytest

from batchwright import BatchwrightError
from batchwright.cli import _take_debug, main


def test_help_imports_no_heavy_library():
    program = "import sys\nfrom batchwright.cli import build_app\nbuild_app()\nprint(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert "batchwright.commands.train" in loaded
    assert not {"torch", "transformers", "datasets", "numpy", "pyarrow"} & set(loaded)


def test_a_mistake_exits_2_with_its_cure_and_debug_shows_the_traceback(run_cli):
    arguments = ["train", "model", "data", "--batch-size", "0"]
    code, out, error = run_cli(*arguments)
    assert (code, out) == (2, "")
    assert "--batch-size cannot be 0" in error and "at least 1" in error
    with pytest.raises(BatchwrightError):
        main([*arguments, "--debug"])


def test_debug_after_a_checked_script_belongs_to_the_script():
    assert _take_debug(["check", "train.py", "--debug"]) == (False, ["check", "train.py", "--debug"])
    assert _take_debug(["check", "--debug", "train.py"]) == (True, ["check", "train.py"])


@pytest.mark.parametrize("flag", ["--output-dir", "--config", "--eval-data", "--chat-template"])
def test_a_name_that_is_too_long_for_the_system_is_a_mistake(run_cli, model, data, out, flag):
    code, _, said = run_cli("train", model("llama"), data("llama"), "--output-dir", out, "--as-chat", flag, "x" * 300)
    assert code == 2 and "xxx" in said


@pytest.mark.parametrize("file", ["tokenizer", "report.html", "README.md"])
def test_a_disk_that_fills_at_the_end_of_a_run_is_named(run_cli, model, data, out, monkeypatch, file):
    replace = os.replace

    def full(source, target):
        if Path(target).name == file:
            raise OSError(errno.ENOSPC, "No space left on device")
        replace(source, target)

    def full_in_rust(*_, **__):
        raise Exception("No space left on device (os error 28)")

    monkeypatch.setattr(os, "replace", full)
    if file == "tokenizer":
        monkeypatch.setattr("transformers.PreTrainedTokenizerBase.save_pretrained", full_in_rust)
    code, _, said = run_cli(
        "train", model("llama"), data("llama"), "--output-dir", out, "--max-steps", 1, "--metric-rows", 0
    )
    assert code == 2 and "No space left" in said


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_results_that_cannot_be_written_are_a_mistake(run_cli, model, data):
    with open("/dev/full", "w") as full, redirect_stdout(full):  # noqa: PTH123
        code, _, said = run_cli("predict", model("bert"), data("bert"))
    assert code == 2 and "No space left" in said


def test_a_preview_works_where_the_locale_is_ascii(model, tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"prompt": "café ✓", "completion": "été"}\n', encoding="utf-8")
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-m", "batchwright", "preview", model("llama"), tmp_path / "rows.jsonl"]
    done = subprocess.run(command, env=ascii_only, capture_output=True, check=False)
    assert done.returncode == 0 and b"caf\\xe9" in done.stdout, done.stderr


def test_help_cuts_no_option_in_a_narrow_terminal(run_cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    code, shown, _ = run_cli("train", "--help")
    assert code == 0 and "…" not in shown and "--head-learning-rate" in shown


@pytest.mark.parametrize(
    ("command", "reason", "cure"),
    [
        ("predict", "CUDA out of memory. Tried to allocate 2.00 GiB", "--four-bit"),
        ("evaluate", "DefaultCPUAllocator: can't allocate memory", "--precision bf16"),
        ("preview", "DefaultCPUAllocator: can't allocate memory", "--max-rows"),
        ("export", "DefaultCPUAllocator: can't allocate memory", "Close other programs"),
    ],
)
def test_a_lack_of_memory_is_told_with_a_cure(run_cli, model, data, out, monkeypatch, command, reason, cure):
    def exhausted(*_, **__):
        raise RuntimeError(reason)

    arguments = (model("bert"), *(["--output-dir", out] if command == "export" else [data("bert")]))
    monkeypatch.setattr("transformers.AutoTokenizer.from_pretrained", exhausted)
    code, _, said = run_cli(command, *arguments)
    assert code == 2 and "ran out of memory" in said and cure in said
