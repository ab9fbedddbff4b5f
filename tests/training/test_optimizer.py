from functools import partial

import pytest
import torch
import transformers

from batchwright import BatchwrightError
from batchwright.training.engines.base import Engine
from support import training

STEPS = {"max_steps": 3, "batch_size": 4, "learning_rate": 0.01, "schedule": "constant", "warmup": 0}
RUN = STEPS | {"weight_decay": 0, "max_grad_norm": 0, "eval_fraction": 0}
WIDE = {"hidden_size": 64, "intermediate_size": 128}  # bitsandbytes keeps 32 bits for fewer than 4,096 weights


def adamw(weights, **more):
    return torch.optim.AdamW(weights, 0.01, weight_decay=0, fused=True, **more)


def muon(weights):
    return torch.optim.Muon(weights, 0.01, weight_decay=0, adjust_lr_fn="match_rms_adamw")


def in_8_bits(weights):
    from bitsandbytes.optim import AdamW8bit

    return AdamW8bit(weights, 0.01, betas=(0.5, 0.6), weight_decay=0)


@pytest.mark.parametrize(
    ("options", "for_matrices", "for_the_rest"),
    [
        ({"adam_betas": "0.5,0.6"}, partial(adamw, betas=(0.5, 0.6)), partial(adamw, betas=(0.5, 0.6))),
        ({"optimizer": "muon"}, muon, adamw),
        ({"optimizer": "muon", "precision": "bf16"}, muon, adamw),
        ({"optimizer": "adamw-8bit", "adam_betas": "0.5,0.6"}, in_8_bits, partial(adamw, betas=(0.5, 0.6))),
    ],
)
def test_the_updates_are_those_of_the_libraries_for_the_runs_gradients(
    options, for_matrices, for_the_rest, model, data, out, monkeypatch
):
    """The gradients are replayed, since these optimizers magnify their last bits."""
    base, steps, update = model("llama", **WIDE), [], Engine.update

    def recorded(engine, *arguments):
        steps.append([gradient.clone() for gradient in engine.gradients()])
        return update(engine, *arguments)

    monkeypatch.setattr(Engine, "update", recorded)
    training.train(base, data("llama"), out, **RUN | options)
    plain = transformers.AutoModelForCausalLM.from_pretrained(base)
    matrices = [weight for weight in plain.model.layers.parameters() if weight.ndim == 2]
    optimizers = for_matrices(matrices), for_the_rest(list(set(plain.parameters()) - set(matrices)))
    if "precision" not in options:
        monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    for gradients in steps:
        for weight, gradient in zip(plain.parameters(), gradients, strict=True):
            weight.grad = gradient
        for optimizer in optimizers:
            optimizer.step()
    assert len(steps) == 3
    torch.testing.assert_close(training.weights(out), plain.state_dict(), rtol=0, atol=0)


def test_in_8_bits_a_moment_takes_a_byte_but_for_the_embeddings(model, data, out):
    training.train(model("llama", **WIDE), data("llama"), out, optimizer="adamw-8bit", save_every=3, **RUN)
    (file,) = out.glob("checkpoints/*/tensors-*")
    stored = training.load_file(file)
    assert {stored[f"model.layers.0.mlp.up_proj.weight:state{moment}"].dtype for moment in (1, 2)} == {torch.uint8}
    assert stored["model.embed_tokens.weight:exp_avg_sq"].dtype == torch.float32


@pytest.mark.parametrize("optimizer", ["adamw-8bit", "muon"])
def test_a_resumed_run_ends_on_the_same_bits_on_two_processes(optimizer, cluster, model, data, tmp_path):
    base, options = model("llama", **WIDE), STEPS | {"optimizer": optimizer, "eval_fraction": 0}
    cluster(2).call(training.train, base, data("llama"), tmp_path / "whole", **options)
    cluster(2).call(training.train, base, data("llama"), tmp_path / "parted", stop_after=1, **options)
    cluster(2).call(training.train, base, data("llama"), tmp_path / "parted", resume=True, eval_fraction=0)
    assert training.same_weights(tmp_path / "whole", tmp_path / "parted")


@pytest.mark.parametrize("optimizer", ["adamw-8bit", "muon"])
def test_an_optimizer_that_needs_whole_matrices_is_refused_by_an_engine_that_shards(optimizer, model, data, out):
    with pytest.raises(BatchwrightError, match=f"(?s){optimizer} needs each matrix whole.*--engine ddp"):
        training.train(model("llama"), data("llama"), out, optimizer=optimizer, engine="fsdp")
