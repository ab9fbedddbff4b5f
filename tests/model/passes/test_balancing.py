"""The experts' balancing loss is transformers' own with the step in one batch, however the step is cut."""

import functools

import pytest
import torch
import transformers

import batchwright
from batchwright import BatchwrightError
from batchwright.model.passes.balancing import Balancing
from support import architectures, oracle, tiny, training

ASKS = {"output_router_logits": True, "router_aux_loss_coef": 0.5, "vocab_size": tiny.VOCABULARY_SIZE}
STEP = training.ONE_STEP | {"batch_size": 12}


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    @functools.cache
    def folder(model_type, **changes):
        saved = tmp_path_factory.mktemp(model_type)
        if model_type == "jetmoe":
            sizes = {"hidden_size": 32, "kv_channels": 8, "num_key_value_heads": 2, "intermediate_size": 48}
            config = transformers.JetMoeConfig(num_hidden_layers=2, aux_loss_coef=0.5, **sizes, **ASKS)
            model = transformers.JetMoeForCausalLM(config)
        else:
            model = architectures.build(model_type, **ASKS | changes)
        model.save_pretrained(saved)
        tiny.tokenizer("llama").save_pretrained(saved)
        return str(saved)

    return folder


def one_batch_update(base, data):
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    output = model(**batchwright.Collator(tiny.tokenizer("bert"))(list(batchwright.prepare(base, data))))
    output.loss.backward()
    return -training.RATE * oracle.gradient(model), output.loss.item()


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("mixtral", {}),
        ("mixtral", {"micro_batch_tokens": 64, "gradient_checkpointing": True}),
        ("mixtral", {"micro_batch_tokens": 128, "layout": "padded"}),
        ("gpt_oss", {"micro_batch_tokens": 64, "layout": "packed"}),
        ("jetmoe", {"micro_batch_tokens": 128}),
    ],
)
def test_a_step_is_that_of_one_batch(mixture, data, out, model_type, options):
    base = mixture(model_type)
    training.train(base, data("llama"), out, **STEP, **options)
    expected, loss = one_batch_update(base, data("llama"))
    assert training.update_error(base, out, "llama", expected) < 1e-5
    assert training.steps(out)[0]["loss"] == pytest.approx(loss, rel=1e-5)


@pytest.mark.parametrize("engine", ["fsdp", *(pytest.param(name, marks=pytest.mark.slow) for name in ("ddp", "zero3"))])
def test_the_step_is_that_of_all_ranks(cluster, mixture, data, out, engine):
    base = mixture("mixtral")
    cluster(2).call(training.train, base, data("llama"), out, micro_batch_tokens=64, **STEP, **training.ENGINES[engine])
    assert training.update_error(base, out, "llama", one_batch_update(base, data("llama"))[0]) < 1e-5


def test_a_config_that_does_not_ask_for_it_gets_none(mixture, data, out):
    base = mixture("mixtral", output_router_logits=False)
    training.train(base, data("llama"), out, **STEP)
    assert training.update_error(base, out, "llama", one_batch_update(base, data("llama"))[0]) < 1e-5
    assert training.update_error(base, out, "llama", one_batch_update(mixture("mixtral"), data("llama"))[0]) > 1e-3


def test_a_loss_of_another_kind_is_refused():
    with torch.device("meta"):
        model = architectures.build("nllb-moe", output_router_logits=True)
    with pytest.raises(BatchwrightError, match='set "output_router_logits" to false'):
        Balancing.of(model)
