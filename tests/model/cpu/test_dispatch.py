import math

import pytest
import torch
from torch.nn import functional

from batchwright.model.cpu import attention, products
from batchwright.model.cpu.dispatch import use_cpu_kernels
from batchwright.model.passes.loss import ModelWithLoss
from batchwright.model.patching import Patches
from batchwright.model.probing.probe import choose_layout
from batchwright.model.weights.loading import enable_gradient_checkpointing
from support.architectures import ARCHITECTURES, build
from support.heads import HEADS
from support.oracle import laid_out_gradient, one_at_a_time_gradient, relative_error, step_examples


@pytest.fixture(autouse=True, params=["0", "1"], ids=["stock products", "oneDNN"])
def _either_library_at_any_size(request, monkeypatch):
    monkeypatch.setenv("BATCHWRIGHT_ONEDNN", request.param)
    monkeypatch.setattr(products, "_WORTHWHILE", 1)
    monkeypatch.setattr(attention, "_BAND", 24)
    products.prefers_onednn.cache_clear()
    yield
    products.prefers_onednn.cache_clear()


def kernels():
    patches = Patches(torch.nn.Identity())
    use_cpu_kernels(patches, torch.nn.Identity(), torch.device("cpu"))
    return patches.applied()


@pytest.mark.parametrize("model_type", ["qwen2", "t5", "bert"])
def test_the_kernels_keep_the_one_at_a_time_gradient(model_type):
    objective = ARCHITECTURES[model_type][0]
    module, examples = ModelWithLoss(build(model_type), HEADS[objective]), step_examples(objective)
    for name, parameter in module.named_parameters():
        if "norm" in name.lower():
            torch.nn.init.normal_(parameter, 1, 0.2)
    plan = choose_layout(module, examples, "auto", longest=200).plan
    expected = one_at_a_time_gradient(module.model, examples, objective)
    assert module.shortcuts.kernels
    assert relative_error(laid_out_gradient(module, examples, plan, 4096), expected) < 1e-5


@pytest.mark.parametrize("causal", [False, True])
def test_attention_with_dropout_has_the_gradient_of_the_mask_it_drew(causal):
    torch.manual_seed(0)
    query, key = torch.randn(2, 4, 70, 8, requires_grad=True), torch.randn(2, 2, 70, 8, requires_grad=True)
    value = torch.eye(70).repeat(2, 2, 1, 1).requires_grad_()  # so the output shows the weights that were kept
    bias = None if causal else torch.randn(1, 4, 70, 70, requires_grad=True)
    with kernels():
        found = functional.scaled_dot_product_attention(query, key, value, bias, 0.25, causal, enable_gqa=True)
    added = torch.full((70, 70), -math.inf).triu(1) if causal else bias
    weights = (query @ key.repeat_interleave(2, 1).mT / math.sqrt(8) + added).softmax(-1)
    expected = (weights * (found != 0) / 0.75) @ value.repeat_interleave(2, 1)
    assert (found != 0).sum() / (weights != 0).sum() == pytest.approx(0.75, abs=0.01)
    leaves, upstream = [t for t in (query, key, value, bias) if t is not None], torch.randn_like(found)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        torch.autograd.grad(found, leaves, upstream), torch.autograd.grad(expected, leaves, upstream)
    )


def test_dropout_has_the_right_rate_scale_and_gradient_and_follows_the_seed():
    ones = torch.ones(301, 331, requires_grad=True)
    torch.manual_seed(1)
    with kernels():
        first, second = functional.dropout(ones, 0.1), functional.dropout(ones, 0.1)
        torch.manual_seed(1)
        assert torch.equal(first, functional.dropout(ones, 0.1))
        assert torch.equal(ones, functional.dropout(ones, 0.1, training=False))
    assert not torch.equal(first, second)
    assert (first == 0).float().mean().item() == pytest.approx(0.1, abs=0.004)
    assert first.unique().tolist() == pytest.approx([0, 1 / 0.9])
    assert torch.equal(torch.autograd.grad(first.sum(), ones)[0], first)


def test_gradient_checkpointing_draws_the_same_dropout_masks_again():
    model, examples = build("t5"), step_examples("seq2seq")
    for layer in model.modules():
        if isinstance(layer, torch.nn.Dropout):
            layer.p = 0.2
        elif isinstance(getattr(layer, "dropout", None), float):
            layer.dropout = 0.2
    module = ModelWithLoss(model, HEADS["seq2seq"])
    plan = choose_layout(module, examples, "auto", longest=200).plan
    torch.manual_seed(0)
    expected = laid_out_gradient(module, examples, plan, 4096)
    enable_gradient_checkpointing(model)
    torch.manual_seed(0)
    assert relative_error(laid_out_gradient(module, examples, plan, 4096), expected) < 1e-5
