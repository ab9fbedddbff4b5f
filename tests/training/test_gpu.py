"""These need CUDA, and the engines need two cards: `pytest -m gpu`."""

import functools

import pytest
import torch

from batchwright.model.fast.acceleration import Ways
from batchwright.model.fast.backend import default_backend
from batchwright.training.payoff import RunCost
from support import training

train = functools.partial(training.train, on_gpu=True)
pytestmark = pytest.mark.gpu
TOLERANCE = {"fp32": 1e-5, "fp16": 0.05, "bf16": 0.05}


@pytest.mark.parametrize("precision", TOLERANCE)
@pytest.mark.parametrize("kind", training.OBJECTIVE_OF)
def test_a_step_on_one_card_is_the_plain_models(model, data, out, kind, precision):
    if precision == "bf16" and torch.cuda.get_device_capability()[0] < 8:
        pytest.skip("the card has no native bf16")
    train(model(kind), data(kind), out, processes=1, batch_size=8, precision=precision, **training.ONE_STEP)
    expected = training.plain_update(model(kind), data(kind), kind, batch_size=8)
    assert training.update_error(model(kind), out, kind, expected) < TOLERANCE[precision]


@pytest.mark.parametrize("engine", training.ENGINES)
def test_a_step_on_two_cards_is_the_plain_models(model, data, out, engine):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two cards")
    options = (
        training.ONE_STEP | training.ENGINES[engine] | {"processes": 2, "precision": "fp32", "micro_batch_tokens": 48}
    )
    train(model("llama"), data("llama"), out, batch_size=8, **options)
    expected = training.plain_update(model("llama"), data("llama"), "llama", batch_size=8)
    assert training.update_error(model("llama"), out, "llama", expected) < 1e-5


def test_lora_over_4_bit_weights_learns_and_resumes_on_a_card(model, data, out):
    options = {
        "processes": 1,
        "lora": 4,
        "four_bit": True,
        "learning_rate": 1e-2,
        "max_steps": 6,
        "eval_data": data("llama"),
    }
    train(model("llama", hidden_size=64), data("llama"), out, stop_after=3, **options)
    result, _ = train(model("llama", hidden_size=64), data("llama"), out, resume=True, **options)
    assert result.metrics["eval_loss"] < result.metrics["eval_loss_before"]


@pytest.fixture(params=[Ways(replayed=True), Ways(compiled=True, replayed=True)], ids=["graphs", "both"])
def ways(request, monkeypatch):
    """A run of any length takes them."""
    if request.param.compiled and not Ways.of(default_backend(torch.device("cuda"))).compiled:
        pytest.skip("needs Triton and a C compiler")
    monkeypatch.setattr(RunCost, "worthwhile", lambda *_: request.param)
    return f"with {' and '.join(request.param.names)}"


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("kind", training.OBJECTIVE_OF)
def test_three_steps_in_the_faster_ways_are_the_plain_models(model, data, out, kind, lora, ways):
    base, options = model(kind, lora=lora), training.ONE_STEP | {"max_steps": 3, "learning_rate": 1.0}
    _, printed = train(
        base, data(kind), out, processes=1, batch_size=4, micro_batch_tokens=70, precision="fp32", **options
    )
    expected = training.plain_update(base, data(kind), kind, batch_size=4, steps=3, rate=1.0)
    assert ways in printed and training.update_error(base, out, kind, expected) < 1e-4


def test_a_run_with_dropout_resumes_to_the_same_bits_in_the_faster_ways(model, data, tmp_path, ways):
    given = model("bert", hidden_dropout_prob=0.2, attention_probs_dropout_prob=0.2), data("bert")
    options = {"processes": 1, "max_steps": 6, "batch_size": 3, "eval_data": data("bert"), "eval_every": 2}
    _, printed = train(*given, tmp_path / "whole", **options)
    train(*given, tmp_path / "parts", stop_after=3, **options)
    train(*given, tmp_path / "parts", resume=True, **options)
    assert ways in printed and training.same_weights(tmp_path / "whole", tmp_path / "parts")
