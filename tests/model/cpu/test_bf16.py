"""The kernels in bf16. Any processor can run them, if slowly."""

import copy

import pytest
import torch
from torch.nn import functional

from batchwright.model.cpu import attention
from batchwright.model.cpu.dropout import Dropout
from batchwright.model.passes.loss import ModelWithLoss
from batchwright.model.probing.probe import choose_layout
from support import training
from support.architectures import ARCHITECTURES, build
from support.heads import HEADS
from support.oracle import laid_out_gradient, one_at_a_time_gradient, relative_error, step_examples

in_bf16 = torch.autocast("cpu", torch.bfloat16)


@pytest.fixture(autouse=True)
def _as_if_native(monkeypatch):
    monkeypatch.setenv("BATCHWRIGHT_CPU_BF16", "1")
    monkeypatch.setattr(attention, "_BAND", 24)
    monkeypatch.setattr(attention, "_MOST_KEYS_KEPT", 50)  # so some bands are kept, and some computed again


def probed(model, objective="causal"):
    module, examples = ModelWithLoss(model, HEADS[objective]), step_examples(objective)
    options = {"longest": 200, "precision": "bf16", "call": in_bf16(module.forward), "call_in_fp32": module}
    return module, choose_layout(module, examples, "auto", **options)


@pytest.mark.parametrize("model_type", ["llama", "qwen3", "t5", "bert"])
def test_the_gradient_is_as_near_to_fp32_as_the_plain_models_in_bf16(model_type):
    objective = ARCHITECTURES[model_type][0]
    model, examples = build(model_type), step_examples(objective)
    exact, plain = one_at_a_time_gradient(model, examples, objective), copy.deepcopy(model)
    plain.forward = in_bf16(plain.forward)
    noise = (one_at_a_time_gradient(plain, examples, objective) - exact).norm()
    module, verdict = probed(model, objective)
    assert module.shortcuts.kernels and verdict.plan.layout != "padded" and not verdict.notices
    module.forward = in_bf16(module.forward)
    assert (laid_out_gradient(module, examples, verdict.plan, 100) - exact).norm() < 1.5 * noise


def test_large_scores_are_not_rounded():
    """Keys with a large common part, as Qwen2's have, give scores whose differences bf16 could not hold."""
    torch.manual_seed(0)
    query, key, value = (torch.randn(1, 2, 70, 16).bfloat16() for _ in range(3))
    query[..., 0] = key[..., 0] = 64
    expected = functional.scaled_dot_product_attention(query.double(), key.double(), value.double(), is_causal=True)
    assert relative_error(attention.Attention.apply(query, key, value, None, True, 0.0, 0.25), expected) < 1e-2
    assert torch.backends.mkldnn.matmul.fp32_precision == "none"


def test_dropout_keeps_the_mean():
    torch.manual_seed(0)
    values = torch.rand(4_000_000).add(1).bfloat16()
    assert Dropout.apply(values, 0.1).double().mean() / values.double().mean() == pytest.approx(1, abs=5e-4)


def test_a_leak_that_bf16_would_hide_is_found():
    model = build("llama")
    model.model.layers[0].register_forward_hook(lambda *call: call[2] + 0.004 * functional.pad(call[2], (0, 0, 1, -1)))
    module = ModelWithLoss(model, HEADS["causal"])
    options = {"longest": 200, "precision": "bf16", "call": in_bf16(module.forward)}
    assert choose_layout(module, step_examples("causal"), "auto", **options).plan.layout == "shared"
    assert probed(model)[1].plan.layout == "padded"


def test_a_kernel_that_is_wrong_in_bf16_alone_is_left_off(monkeypatch):
    right = attention.softmax_backward
    monkeypatch.setattr(attention, "softmax_backward", lambda *given: right(*given) * (1 + 9 * (given[0].itemsize < 4)))
    module, verdict = probed(build("llama", initializer_range=0.1))
    assert (module.shortcuts.kernels, module.shortcuts.chunk, verdict.plan.layout) == (False, True, "shared")


def test_each_step_of_a_default_run_uses_the_weights_that_the_last_one_left(tmp_path):
    model, rows = training.save_model(tmp_path / "base", "llama"), training.rows("llama")
    options = training.ONE_STEP | {"max_steps": 3, "batch_size": 12, "learning_rate": 0.5, "micro_batch_tokens": 64}
    result, _ = training.train(model, rows, tmp_path / "out", **options)
    assert result.settings["precision"] == "bf16"
    expected = training.plain_update(model, rows, "llama", batch_size=12, steps=3, rate=0.5)
    assert training.update_error(model, tmp_path / "out", "llama", expected) < 0.03


@pytest.mark.parametrize(("began", "precision"), [("0", "fp32"), ("1", "bf16")])
def test_a_run_resumes_exactly_and_in_its_precision_on_another_processor(tmp_path, monkeypatch, began, precision):
    monkeypatch.setenv("BATCHWRIGHT_CPU_BF16", began)
    model, rows = training.save_model(tmp_path / "base", "t5", dropout_rate=0.1), training.rows("t5")
    options = {"max_steps": 4, "batch_size": 6, "micro_batch_tokens": 64, "eval_fraction": 0}
    training.train(model, rows, tmp_path / "whole", **options)
    training.train(model, rows, tmp_path / "parts", stop_after=2, **options)
    monkeypatch.setenv("BATCHWRIGHT_CPU_BF16", "1")
    result, _ = training.train(model, rows, tmp_path / "parts", resume=True, **options)
    assert result.settings["precision"] == precision and training.same_weights(tmp_path / "whole", tmp_path / "parts")
