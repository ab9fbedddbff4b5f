"""These need CUDA, and the engines need two cards: `pytest -m gpu`."""

import functools

import pytest
import torch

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
