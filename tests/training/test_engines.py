"""Every engine makes the update of one process that takes one example at a time."""

import functools
import itertools
import json

import pytest
import torch

from batchwright import BatchwrightError
from support import oracle, training
from support.training import ENGINES

RUNNING = {
    "ddp": "DDP",
    "fsdp": "FSDP2",
    "zero1": "ZeRO-1 on",
    "zero2": "ZeRO-2 on",
    "zero3": "ZeRO-3 on",
    "zero2-offload": "ZeRO-2 with offload",
    "zero3-offload": "ZeRO-3 with offload",
}
CLIP = 0.01
QUICK = {
    ("ddp", 2, "llama", False, False),
    ("ddp", 3, "bert", True, True),
    ("fsdp", 2, "t5", True, False),
    ("fsdp", 3, "llama", False, True),
    ("zero1", 2, "bert", False, False),
    ("zero2-offload", 2, "llama", True, False),
    ("zero3", 3, "t5", False, True),
    ("zero3", 2, "llama", True, False),
}
SET_UPS = list(itertools.product(ENGINES, (2, 3), training.OBJECTIVE_OF))
SWITCHES = list(itertools.product((False, True), repeat=2))
# In four runs, an engine meets each process count, each model, and each combination of clipping and LoRA.
IN_TURN = {
    (engine, processes, kind, *switches)
    for engine in ENGINES
    for switches, processes, kind in zip(SWITCHES, (2, 3, 3, 2), itertools.cycle(training.OBJECTIVE_OF), strict=False)
}
MAIN_ENGINES = ("ddp", "fsdp", "zero2", "zero3")
SLOW, EXHAUSTIVE = [pytest.mark.slow], [pytest.mark.slow, pytest.mark.exhaustive]
MATRIX = [
    pytest.param(*case, marks=() if case in QUICK else SLOW if case in IN_TURN else EXHAUSTIVE)
    for case in ((*set_up, *switches) for set_up in SET_UPS for switches in SWITCHES)
]

plain_update = functools.cache(training.plain_update)


def every_engine(*quick, slow=MAIN_ENGINES):
    return [pytest.param(name, marks=() if name in quick else SLOW if name in slow else EXHAUSTIVE) for name in ENGINES]


@pytest.mark.parametrize(("engine", "processes", "kind", "clip", "lora"), MATRIX)
def test_a_step_is_the_plain_models(cluster, model, data, out, engine, processes, kind, clip, lora):
    # ZeRO-3 spends its time on one collective for each module.
    depth = {"num_layers" if kind == "t5" else "num_hidden_layers": 1} if engine.startswith("zero3") else {}
    base, rows, limit = model(kind, lora=lora, **depth), data(kind), CLIP * clip
    rate = training.RATE / CLIP if clip else training.RATE
    options = training.ONE_STEP | ENGINES[engine] | {"max_grad_norm": limit, "learning_rate": rate}
    (_, printed), *_ = cluster(processes).call(
        training.train, base, rows, out, batch_size=8, micro_batch_tokens=48, **options
    )

    expected = plain_update(base, rows, kind, batch_size=8, max_grad_norm=limit, rate=rate)
    assert training.update_error(base, out, kind, expected) < 1e-5
    assert RUNNING[engine] in printed and f"on {processes} processes" in printed
    assert ("Layout   shared" if kind == "llama" else "Layout   packed") in printed


@pytest.mark.parametrize("engine", every_engine("ddp", "zero2"))
def test_a_last_step_that_leaves_ranks_empty_and_the_evaluation_are_exact(cluster, model, data, tmp_path, engine):
    base, rows = model("llama", tie_word_embeddings=True), data("llama", 6)
    options = training.PLAIN_SGD | {"learning_rate": 2.0, "max_grad_norm": 0, "batch_size": 5, "epochs": 1}
    options |= {"eval_data": data("llama", 2, seed=1), "micro_batch_tokens": 32}
    alone, _ = training.train(base, rows, tmp_path / "alone", **options)
    results = cluster(3).call(training.train, base, rows, tmp_path / "three", **options | ENGINES[engine])

    expected = plain_update(base, rows, "llama", batch_size=5, steps=2, rate=2.0)
    assert training.update_error(base, tmp_path / "three", "llama", expected) < 1e-5
    for name in ("eval_loss_before", "eval_loss", "train_loss", "tokens"):
        assert [result.metrics[name] for result, _ in results] == [pytest.approx(alone.metrics[name], rel=1e-5)] * 3
    assert training.steps(tmp_path / "three", "grad_norm") == [
        pytest.approx(norm, rel=1e-5) for norm in training.steps(tmp_path / "alone", "grad_norm")
    ]


@pytest.mark.parametrize("engine", every_engine("fsdp"))
def test_a_new_head_and_new_adapters_start_alike_and_checkpointing_changes_nothing(
    cluster, tiny_folder, data, tmp_path, engine
):
    options = training.ONE_STEP | {"lora": 4, "batch_size": 8}
    training.train(tiny_folder("bert"), data("bert"), tmp_path / "alone", **options)
    options |= ENGINES[engine] | {"gradient_checkpointing": True}
    cluster(2).call(training.train, tiny_folder("bert"), data("bert"), tmp_path / "two", **options)
    found, expected = (training.trained_vector(tmp_path / name, "bert") for name in ("two", "alone"))
    assert oracle.relative_error(found, expected) < 1e-5


@pytest.mark.parametrize(("precision", "lora"), [("bf16", True), pytest.param("fp16", False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("engine", every_engine("fsdp", "zero3"))
def test_half_precision_stays_close_and_saves_fp32(cluster, model, data, out, engine, precision, lora):
    base, rows = model("llama", lora=lora), data("llama")
    cluster(2).call(
        training.train, base, rows, out, batch_size=8, precision=precision, **training.ONE_STEP | ENGINES[engine]
    )
    assert training.update_error(base, out, "llama", plain_update(base, rows, "llama", batch_size=8)) < 0.05
    assert {tensor.dtype for tensor in training.weights(out).values()} == {torch.float32}
    assert lora or json.loads((out / "config.json").read_bytes())["dtype"] == "float32"


@pytest.mark.parametrize("engine", every_engine(slow=(*MAIN_ENGINES, "zero2-offload")))
def test_a_stopped_run_resumes_to_the_same_bits_with_dropout_on(cluster, model, data, tmp_path, engine):
    """On three ranks, where shards are uneven and the order of a sum matters."""
    run = functools.partial(cluster(3).call, training.train, model("t5", dropout_rate=0.1), data("t5"))
    options = ENGINES[engine] | {"max_steps": 4, "batch_size": 5, "eval_fraction": 0, "micro_batch_tokens": 48}
    run(tmp_path / "unbroken", **options)
    assert [result for result, _ in run(tmp_path / "broken", stop_after=2, **options)] == [None] * 3
    (_, printed), *_ = run(tmp_path / "broken", resume=True, **options)

    assert "Going on after step 2" in printed
    assert training.same_weights(tmp_path / "broken", tmp_path / "unbroken")
    assert training.steps(tmp_path / "broken", "step", "loss") == training.steps(tmp_path / "unbroken", "step", "loss")


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "lora"), [("bf16", None), pytest.param("fp16", 4, marks=EXHAUSTIVE)])
@pytest.mark.parametrize("engine", MAIN_ENGINES)
def test_half_precision_resumes_to_the_same_bits(cluster, model, data, tmp_path, engine, precision, lora):
    run = functools.partial(cluster(2).call, training.train, model("llama"), data("llama"))
    options = ENGINES[engine] | {"max_steps": 3, "eval_fraction": 0, "precision": precision, "lora": lora}
    run(tmp_path / "unbroken", **options)
    run(tmp_path / "broken", stop_after=1, **options)
    run(tmp_path / "broken", resume=True, **options)
    assert training.same_weights(tmp_path / "broken", tmp_path / "unbroken")


def test_a_run_moves_between_engines_and_process_counts(cluster, model, data, tmp_path):
    base, rows, moved = model("llama"), data("llama"), tmp_path / "moved"
    options = {"max_steps": 6, "batch_size": 5, "eval_fraction": 0, "learning_rate": 1e-2}
    training.train(base, rows, tmp_path / "alone", **options)

    training.train(base, rows, moved, stop_after=1, **options)
    for step, (processes, engine) in enumerate([(2, "zero2"), (3, "fsdp"), (2, "zero3"), (3, "ddp")], 2):
        cluster(processes).call(
            training.train, base, rows, moved, resume=True, stop_after=step, **options | ENGINES[engine]
        )
    training.train(base, rows, moved, resume=True, layout="padded", micro_batch_tokens=40, **options)

    assert training.steps(moved, "step", "tokens") == training.steps(tmp_path / "alone", "step", "tokens")
    assert training.steps(moved, "loss") == [
        pytest.approx(loss, rel=1e-5) for loss in training.steps(tmp_path / "alone", "loss")
    ]
    found, expected = (training.trained_vector(folder, "llama") for folder in (moved, tmp_path / "alone"))
    start = training.trained_vector(base, "llama")
    assert (found - expected).norm() / (expected - start).norm() < 1e-4  # Adam magnifies rounding in tiny gradients


def test_a_mistake_that_the_main_rank_finds_reaches_every_rank(cluster, model, data, out):
    out.mkdir()
    (out / "config.json").write_text("{}")
    with pytest.raises(BatchwrightError, match="already holds config"):
        cluster(2).call(training.train, model("llama"), data("llama"), out)


def test_the_launchers_process_count_cannot_be_contradicted(cluster, model, data, out):
    with pytest.raises(BatchwrightError, match="--processes is 4, but the launcher started 2"):
        cluster(2).call(training.train, model("llama"), data("llama"), out, processes=4)


def test_rows_are_encoded_once_however_many_ranks_there_are(cluster, model, data, out):
    rows = data("llama", seed=77)  # no other test has put these in the cache
    assert cluster(3).call(training.count_encodings, model("llama"), rows, out, max_steps=1) == [1, 0, 0]
