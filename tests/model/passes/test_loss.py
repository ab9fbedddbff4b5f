"""The promise: a step's gradient is the plain model's, one example at a time."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from batchwright.batching.grouping import LAYOUTS
from batchwright.batching.layouts import filler
from batchwright.model.passes.loss import ModelWithLoss
from batchwright.model.probing.probe import choose_layout
from batchwright.model.weights.loading import Loaded, enable_gradient_checkpointing
from batchwright.model.weights.lora import LoraChoices, add_lora
from support.architectures import ARCHITECTURES, build
from support.heads import HEADS
from support.oracle import gradient, laid_out_gradient, one_at_a_time_gradient, relative_error, step_examples


def assert_every_layout_is_exact(model, objective, best_layout, examples=None):
    examples = examples or step_examples(objective)
    expected = one_at_a_time_gradient(model, examples, objective)
    module = ModelWithLoss(model, HEADS[objective])
    verdict = choose_layout(module, examples, "auto", longest=200)
    alone = hasattr(model.config, "expert_capacity")
    assert (verdict.plan.layout, verdict.plan.alone_above == 0) == (best_layout, alone), verdict.notices
    for layout in LAYOUTS[LAYOUTS.index(best_layout) :]:
        for max_tokens in (1, 70, 4096):
            found = laid_out_gradient(module, examples, replace(verdict.plan, layout=layout), max_tokens)
            assert relative_error(found, expected) < 1e-5, (layout, max_tokens)
    return module


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_every_architecture_gets_the_one_at_a_time_gradient(model_type):
    objective, layout, _ = ARCHITECTURES[model_type]
    module = assert_every_layout_is_exact(build(model_type), objective, layout)
    assert module.shortcuts.kernels
    assert module.shortcuts.chunk == (objective in ("causal", "seq2seq", "masked"))


@pytest.mark.parametrize(
    ("model_type", "objective", "layout"),
    [
        *[("bert", objective, "packed") for objective in ("masked", "tag", "multilabel", "regress")],
        *[("llama", objective, "shared") for objective in ("classify", "tag", "multilabel", "regress")],
        ("roberta", "masked", "packed"),
        ("modernbert", "masked", "packed"),
        ("gpt2", "classify", "shared"),
        ("bart", "classify", "padded"),
        ("t5", "classify", "padded"),
    ],
)
def test_every_objective_gets_the_one_at_a_time_gradient(model_type, objective, layout):
    assert_every_layout_is_exact(build(model_type, objective), objective, layout)


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "t5", "bert"])
def test_eager_attention_is_exact(model_type):
    assert_every_layout_is_exact(build(model_type, attention="eager"), *ARCHITECTURES[model_type][:2])


@pytest.mark.parametrize("model_type", ["llama", "t5", "bart", "bert", "big_bird"])
def test_gradient_checkpointing_is_exact(model_type):
    model = build(model_type)
    enable_gradient_checkpointing(model)
    assert_every_layout_is_exact(model, *ARCHITECTURES[model_type][:2])


@pytest.mark.parametrize(
    ("model_type", "token_ids"),
    [("llama", ()), ("llama", (7, 9)), ("qwen2", (7, 9)), ("gpt2", ()), ("t5", ()), ("bert", ())],
)
def test_lora_is_exact(model_type, token_ids):
    objective, layout, _ = ARCHITECTURES[model_type]
    model = add_lora(Loaded(build(model_type), [], ()), HEADS[objective], LoraChoices(4), token_ids=token_ids).model
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.05)
    module = assert_every_layout_is_exact(model, objective, layout)
    assert module.shortcuts.chunk == (objective != "classify")


def test_sentence_pairs_keep_their_token_types():
    examples = [
        replace(e, token_type_ids=[int(i >= len(e.input_ids) // 2) for i in range(len(e.input_ids))])
        for e in step_examples("classify")
    ]
    assert_every_layout_is_exact(build("bert"), "classify", "packed", examples)


def test_a_pad_token_inside_the_text_keeps_robertas_own_positions():
    examples = [replace(e, input_ids=[*e.input_ids[:2], 1, *e.input_ids[2:]]) for e in step_examples("classify")]
    assert_every_layout_is_exact(build("roberta"), "classify", "packed", examples)


@pytest.mark.parametrize("model_type", ["llama", "t5", "bert"])
def test_a_filler_reaches_every_weight_and_adds_nothing(model_type):
    objective = ARCHITECTURES[model_type][0]
    module, examples = ModelWithLoss(build(model_type), HEADS[objective]), step_examples(objective)
    module(filler(examples[0], choose_layout(module, examples, "auto", longest=200).plan)).backward()
    assert all(parameter.grad is not None for parameter in module.parameters())
    assert not gradient(module.model).any()


def test_the_docs_name_the_layout_of_every_tested_architecture():
    page = (Path(__file__).parents[3] / "docs" / "architecture.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| `(shared|packed|padded)` \| (`[^|]+) \|[^|]+\|$", page, flags=re.MULTILINE)
    documented = {name: layout for layout, names in rows for name in re.findall("`(.+?)`", names)}
    assert documented == {name: layout for name, (_, layout, _) in ARCHITECTURES.items()}
