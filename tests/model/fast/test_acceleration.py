"""Compiled blocks and replayed graphs over rounded streams give the one-at-a-time gradient."""

import random
from dataclasses import replace

import pytest
import torch

from batchwright.batching.rounding import SIZES_FOR_GRAPHS
from batchwright.example import Example
from batchwright.model.fast.acceleration import Acceleration
from batchwright.model.fast.backend import default_backend
from batchwright.model.fast.compiler import Compiler
from batchwright.model.passes.loss import ModelWithLoss
from batchwright.model.probing.probe import choose_layout
from batchwright.model.weights.loading import Loaded, enable_gradient_checkpointing
from batchwright.model.weights.lora import LoraChoices, add_lora
from support.architectures import ARCHITECTURES, build
from support.cards import an_h100
from support.compiling import counting
from support.heads import HEADS
from support.oracle import gradient, lay_out, one_at_a_time_gradient, relative_error, step_examples

EXHAUSTIVE = [pytest.mark.slow, pytest.mark.exhaustive]


def accelerated(model, objective, *, compiler=None, recorder=None):
    module = ModelWithLoss(model, HEADS[objective])
    module.backend = replace(default_backend(torch.device("cpu")), notify=pytest.fail)
    plan = choose_layout(module, step_examples(objective), "auto", longest=200).plan
    compiler = compiler and Compiler(compiler, pytest.fail)
    module.accelerate(Acceleration(longest=200, compiler=compiler, recorder=recorder, adds_in_place=True))
    return module, replace(plan, sizes_per_doubling=SIZES_FOR_GRAPHS)


def steps_with_their_gradients(model, objective, count=2):
    """The second has the first one's sizes and other tokens, so it is replayed from the first one's graphs."""
    first, rng = step_examples(objective), random.Random(0)
    renamed = [*range(5), *rng.sample(range(5, 96), 91)]
    second = [replace(example, input_ids=[renamed[token] for token in example.input_ids]) for example in first]
    steps = [first, second, step_examples(objective, seed=1)][:count]
    return [(examples, one_at_a_time_gradient(model, examples, objective)) for examples in steps]


def assert_exact(module, plan, steps, budgets=(4096,)):
    for parameter in module.parameters():
        parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
    module(lay_out(steps[0][0], plan, 4096)[0]).backward()  # the first pass runs as usual
    for examples, expected in steps:
        for max_tokens in budgets:
            module.zero_grad(set_to_none=False)
            items = sum(map(plan.head.items, examples))
            for batch in lay_out(examples, plan, max_tokens):
                (module(batch) / items).backward()
            assert relative_error(gradient(module.model), expected) < 1e-5
    assert all(stack.accelerated.is_fixed for stack in module.stacks)


def adapted(model, objective, token_ids=()):
    model = add_lora(Loaded(model, [], ()), HEADS[objective], LoraChoices(4), token_ids=token_ids).model
    for name, parameter in model.named_parameters():
        if "lora_B" in name or "tokens_delta" in name:
            torch.nn.init.normal_(parameter, std=0.05)
    return model


@pytest.mark.parametrize(
    ("model_type", "objective"),
    [
        *[(name, "causal") for name in ("qwen2", "mistral", "gemma3_text", "gemma4_text", "gpt2", "falcon")],
        ("t5", "seq2seq"),
        *[("bert", objective) for objective in ("classify", "masked", "tag")],
        *[(name, "classify") for name in ("roberta", "albert", "distilbert", "modernbert", "llama")],
    ],
)
def test_replayed_graphs_are_exact(model_type, objective):
    model = build(model_type, objective)
    steps = steps_with_their_gradients(model, objective)
    with an_h100() as recorder:
        assert_exact(*accelerated(model, objective, recorder=recorder), steps, budgets=(4096, 70))
    assert recorder.replayed > recorder.recorded > 0


@pytest.mark.parametrize(
    ("model_type", "compiler"),
    [
        ("qwen2", "aot_eager"),
        ("t5", None),
        ("bert", None),
        *(pytest.param(name, "aot_eager", marks=EXHAUSTIVE) for name in ("t5", "bert")),
    ],
)
def test_lora_with_trained_tokens_and_checkpointing_is_exact(model_type, compiler):
    objective = ARCHITECTURES[model_type][0]
    model = adapted(build(model_type), objective, token_ids=(7, 9) if model_type == "qwen2" else ())
    steps = steps_with_their_gradients(model, objective)
    enable_gradient_checkpointing(model)
    with an_h100() as recorder:
        assert_exact(*accelerated(model, objective, compiler=compiler, recorder=recorder), steps)


@pytest.mark.parametrize(
    ("model_type", "lora", "graphs"),
    [("gemma3_text", False, 3), ("bert", False, 1), ("qwen2", True, 2), pytest.param("t5", False, 5, marks=EXHAUSTIVE)],
)
def test_each_kind_of_block_and_the_head_compile_once_for_all_layers_and_sizes(model_type, lora, graphs):
    objective = ARCHITECTURES[model_type][0]
    deeper = {"gemma3_text": {"layer_types": ["sliding_attention", "full_attention"] * 2}, "t5": {"num_layers": 4}}
    model = build(model_type, **({} if model_type == "t5" else {"num_hidden_layers": 4}), **deeper.get(model_type, {}))
    model = adapted(model, objective) if lora else model
    steps = steps_with_their_gradients(model, objective, count=3)
    with an_h100(), counting() as (compiler, compiled):
        assert_exact(*accelerated(model, objective, compiler=compiler), steps, budgets=(4096, 70, 1))
    assert len(compiled) == graphs


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["qwen2", pytest.param("t5", marks=EXHAUSTIVE)])
def test_the_real_compiler_is_exact(model_type):
    objective = ARCHITECTURES[model_type][0]
    model = build(model_type)
    steps = steps_with_their_gradients(model, objective, count=3)
    with an_h100():
        assert_exact(*accelerated(model, objective, compiler="inductor"), steps, budgets=(4096, 70))


@pytest.mark.parametrize("offloads", [False, True])
def test_layers_add_to_their_gradients_themselves_unless_offloading_might_copy_those(offloads):
    model = build("llama")
    steps = steps_with_their_gradients(model, "causal", count=1)
    with an_h100():
        module, plan = accelerated(model, "causal", compiler="eager")
        module.offloads_activations = offloads
        with torch.profiler.profile() as profile:
            assert_exact(module, plan, steps)
    assert any(event.name == "batchwright::add_product_" for event in profile.events()) != offloads


def test_a_pass_that_needs_tiles_runs_as_usual_among_replayed_ones(monkeypatch):
    model = build("llama")
    examples = [Example([5] * 150 + [6 + row, 3], [-100] * 150 + [6 + row, 3]) for row in range(20)]
    steps = [
        *steps_with_their_gradients(model, "causal", 1),
        (examples, one_at_a_time_gradient(model, examples, "causal")),
    ]
    monkeypatch.setattr("batchwright.model.kernels.varlen._MOST_GATHERED_NUMBERS", 1)
    with an_h100() as recorder:
        module, plan = accelerated(model, "causal", recorder=recorder)
        assert_exact(module, plan, steps)
    assert recorder.replayed == 2 and "tiles" in module.backend.kernels_in_use
