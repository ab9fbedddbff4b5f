import gc
import json
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from batchwright.training.memory import MemoryBudget
from batchwright.verification import sizing, suite
from batchwright.verification.rows import RowShape
from support import wrong_kernels
from support.architectures import build

ABSENT = "datasets pyarrow pandas chardet openpyxl sklearn scipy rouge_score sacrebleu trl deepspeed bitsandbytes"


def shorten(patch):
    """Every part of the command runs, on one built-in model, in one precision and on few tokens."""
    first, shape = suite.built_in_specimens()[0], RowShape(rows=2, prompt=(4, 9), answer=(2, 5))
    effort = replace(sizing.ELSEWHERE, longest=60, memory_length=32, shapes=(shape, replace(shape, prefix=9)))
    patch.setenv("ACCELERATE_USE_CPU", "1")
    patch.setattr(gc, "collect", lambda: 0)
    patch.setattr(suite, "ELSEWHERE", effort)
    patch.setattr(suite, "built_in_specimens", lambda: [first])
    patch.setattr(suite, "timed_specimen", lambda _: first)
    patch.setattr(suite, "precisions_of", lambda *_: ["fp32"])
    patch.setattr(sizing.Sizing, "timed_steps", lambda *_: 2)
    patch.setattr(MemoryBudget, "micro_batch_tokens", lambda *_: 256)


def test_it_passes_with_no_network_and_none_of_the_libraries_for_data(tmp_path):
    program = f"""
import runpy, sys
sys.modules.update(dict.fromkeys({ABSENT.split()}))
def refuse_the_network(event, _):
    assert event not in ("socket.connect", "socket.getaddrinfo")
sys.addaudithook(refuse_the_network)
import pytest
runpy.run_path({__file__!r})["shorten"](pytest.MonkeyPatch())
runpy.run_module("batchwright", run_name="__main__")
"""
    paths = f"import sys; sys.path[:] = {[str(path) for path in sys.path]}\n"
    command = [sys.executable, "-c", paths + program, "verify", "--json"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert found["passed"] is True and found["device"] == "CPU" and "tiles" in found["kernels"]["fp32"]
    assert [len(found[part]) for part in ("gradients", "memory", "speed")] == [12, 2, 2]
    assert list(tmp_path.iterdir()) == []


def test_it_fails_when_a_wrong_kernel_is_put_in(monkeypatch, run_cli):
    shorten(monkeypatch)
    wrong_kernels.put_in(monkeypatch, wrong_kernels.WrongBackwardOnLongRows())
    code, out, _ = run_cli("verify")
    assert code == 1 and "Failed 8 of 16 checks" in out
    assert "qwen2, fp32, full, shared" in out and "differs from the plain model's" in out
    assert "stock padding-free" in out and "MiB" in out


@pytest.mark.parametrize(
    ("model_type", "kernel", "passed"),
    [("llama", wrong_kernels.WrongScale, False), pytest.param("m2m_100", None, True, marks=pytest.mark.slow)],
)
def test_a_named_model_may_be_refused_a_layout_only_if_a_built_in_one_gets_it(
    monkeypatch, run_cli, tmp_path, model_type, kernel, passed
):
    built_in = suite.built_in_specimens
    shorten(monkeypatch)
    monkeypatch.setattr(suite, "built_in_specimens", built_in)
    if kernel:
        wrong_kernels.put_in(monkeypatch, kernel())
    build(model_type).config.save_pretrained(tmp_path)
    code, out, _ = run_cli("verify", tmp_path, "--json")
    found = json.loads(out)
    assert (code, found["passed"], found["model"]) == (int(not passed), passed, str(tmp_path))
    assert any("Using the padded layout" in note for note in found["notes"])
    assert not any("is cut" in note for note in found["notes"])


def test_a_model_that_does_not_exist_is_the_users_mistake(run_cli, tmp_path):
    code, out, error = run_cli("verify", tmp_path)
    assert (code, out) == (2, "") and "Cannot load the model" in error


@pytest.mark.slow
def test_the_whole_of_it_passes_on_the_cpu(monkeypatch, run_cli):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "1")
    code, out, _ = run_cli("verify")
    assert code == 0, out


@pytest.mark.gpu
def test_the_whole_of_it_passes_on_a_card(run_cli):
    code, out, _ = run_cli("verify", "--json")
    found = json.loads(out)
    assert code == 0 and found["passed"], out
    assert found["device"] == torch.cuda.get_device_name()
    assert found["precision"] == ("bf16" if torch.cuda.get_device_capability()[0] >= 8 else "fp16")
    assert found["kernels"][found["precision"]] != ["tiles"]
