"""CUDA's variable-length kernels, on the CPU's versions of their operators."""

from dataclasses import replace

import pytest
import torch

from batchwright.batching.layouts import micro_batch
from batchwright.example import Example
from batchwright.model.kernels import varlen
from batchwright.model.passes.loss import ModelWithLoss
from batchwright.model.probing.probe import choose_layout
from batchwright.model.weights.loading import enable_gradient_checkpointing
from support.architectures import ARCHITECTURES, build
from support.cards import CARDS, STATISTIC, operators_of
from support.heads import HEADS
from support.oracle import laid_out_gradient, one_at_a_time_gradient, relative_error, step_examples

FLASH, EFFICIENT = varlen.FlashVarlen.name, varlen.EfficientVarlen.name


def on_card(card, model_type, **overrides):
    objective = ARCHITECTURES[model_type][0]
    module = ModelWithLoss(build(model_type, **overrides), HEADS[objective])
    module.backend = CARDS[card].backend()
    return module, step_examples(objective), objective


@pytest.mark.parametrize(
    ("card", "model_type", "overrides", "kernels"),
    [
        ("H100", "qwen2", {}, [FLASH]),
        ("H100", "mistral", {}, [FLASH]),
        ("H100", "modernbert", {}, [FLASH]),
        ("H100", "bart", {}, [FLASH]),
        ("H100", "granite", {"head_dim": 12}, [FLASH]),
        ("H100", "gemma2", {}, ["tiles"]),
        ("H100", "t5", {}, [FLASH, "tiles"]),
        ("T4", "qwen2", {}, [EFFICIENT]),
        ("T4", "bart", {}, [EFFICIENT]),
        ("T4", "granite", {"head_dim": 12}, [EFFICIENT]),
        ("T4", "gemma3_text", {}, [EFFICIENT, "tiles"]),
    ],
)
def test_each_kernel_gives_the_one_at_a_time_gradient(monkeypatch, card, model_type, overrides, kernels):
    monkeypatch.setattr(varlen, "HALF", (torch.float32,))
    module, examples, objective = on_card(card, model_type, **overrides)
    expected = one_at_a_time_gradient(module.model, examples, objective)
    with operators_of(CARDS[card], any_type=True):
        plan = choose_layout(module, examples, "auto", longest=200).plan
        assert plan.layout == ARCHITECTURES[model_type][1]
        for max_tokens in (70, 4096):
            assert relative_error(laid_out_gradient(module, examples, plan, max_tokens), expected) < 1e-5
    assert module.backend.kernels_in_use == kernels


@pytest.mark.parametrize(("card", "kernel"), list(zip(CARDS, ("efficient", "efficient", "flash"), strict=True)))
def test_under_autocast_a_layer_makes_one_call_and_checkpointing_repeats_it(card, kernel):
    module, examples, objective = on_card(card, "llama")
    expected = one_at_a_time_gradient(module.model, examples, objective)
    enable_gradient_checkpointing(module.model)
    dtype = CARDS[card].dtype
    module.forward = torch.autocast("cpu", dtype)(module.forward)
    with operators_of(CARDS[card]) as calls:
        plan = choose_layout(
            module, examples, "auto", longest=200, precision=f"{'fp' if card == 'T4' else 'bf'}16"
        ).plan
        calls.clear()
        assert relative_error(laid_out_gradient(module, examples, plan, 4096), expected) < 8 * torch.finfo(dtype).eps
    assert calls == [kernel] * 2 * module.model.config.num_hidden_layers


@pytest.mark.parametrize(("card", "expected"), [("H100", ["flash"] * 2), ("T4", [])])
def test_only_flash_is_given_dropout(card, expected):
    module, examples, _ = on_card(card, "llama")
    for layer in module.model.to(CARDS[card].dtype).model.layers:
        layer.self_attn.attention_dropout = 0.1
    with operators_of(CARDS[card]) as calls:
        plan = choose_layout(module, examples, "auto", longest=200).plan
        calls.clear()
        laid_out_gradient(module, examples, plan, 4096)
    assert calls == expected


def test_a_layer_keeps_no_copies_of_a_prefix_and_too_many_go_to_tiles(monkeypatch):
    module, examples, _ = on_card("T4", "llama")
    rows = [[5] * 200 + [6 + row, 3, 4] for row in range(20)]
    saved = []
    with operators_of(CARDS["T4"]) as calls:
        plan = choose_layout(module, examples, "auto", longest=203).plan
        module.shortcuts = replace(module.shortcuts, select=True, chunk=True)
        batch = micro_batch([Example(ids, [-100] * 201 + ids[-2:]) for ids in rows], plan)
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor), print):
            module(batch)
        sizes = [tensor.numel() for tensor in saved if not (tensor == STATISTIC).all()]
        assert max(sizes) <= len(batch.stream) * module.model.config.intermediate_size
        monkeypatch.setattr(varlen, "_MOST_GATHERED_NUMBERS", 1)
        calls.clear()
        module(batch)
    assert not calls
