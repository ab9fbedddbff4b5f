"""The loop with a GPU's back end, on the CPU."""

import pytest
import torch

from batchwright.dataset.row_sampler import StoredSteps
from batchwright.model.anatomy import HostCopy
from batchwright.model.device import device_memory
from batchwright.training import preparing
from batchwright.training.engines.base import Engine
from support import training
from support.cards import CARDS, train_with_kernels

THREE_STEPS = training.ONE_STEP | {"max_steps": 3, "batch_size": 4, "learning_rate": 1.0}


def test_the_next_step_is_laid_out_before_the_host_waits_and_survives_a_smaller_budget(model, data, out, monkeypatch):
    events, fetch, wait, accumulate = [], StoredSteps.rows, HostCopy.read, Engine.accumulate

    def short_of_memory_in_step_2(engine, batch, *arguments, **options):
        if events.count("wait") == 1 and batch.computed_tokens > 30 and len(batch.labels) > 1:
            raise torch.OutOfMemoryError
        return accumulate(engine, batch, *arguments, **options)

    monkeypatch.setattr(StoredSteps, "rows", lambda steps, step: events.append(step) or fetch(steps, step))
    monkeypatch.setattr(HostCopy, "read", lambda copy: events.append("wait") or wait(copy))
    monkeypatch.setattr(Engine, "accumulate", short_of_memory_in_step_2)
    (_, printed), _ = train_with_kernels("T4", model("llama"), data("llama"), out, **THREE_STEPS)
    assert events[events.index(2) - 1 :][:6] == [1, 2, "wait", 3, "wait", "wait"] and "Out of memory" in printed
    expected = training.plain_update(model("llama"), data("llama"), "llama", batch_size=4, steps=3, rate=1.0)
    assert training.update_error(model("llama"), out, "llama", expected) < 1e-4


def test_a_run_says_when_it_gives_a_kernel_up(model, data, out, monkeypatch):
    monkeypatch.setattr(preparing, "choose_backend", lambda _: CARDS["T4"].backend())  # whose operators are absent here
    _, printed = training.train(model("llama"), data("llama"), out, **THREE_STEPS)
    assert printed.count("Using tiles, not variable-length") == 1 and "Layout   shared" in printed


@pytest.mark.parametrize("engine", ["ddp", "fsdp", *(pytest.param(f"zero{n}", marks=pytest.mark.slow) for n in (2, 3))])
def test_every_engine_is_exact_on_the_variable_length_kernel(cluster, model, data, out, engine):
    options = THREE_STEPS | training.ENGINES[engine] | {"micro_batch_tokens": 48}
    results = cluster(2).call(train_with_kernels, "T4", model("llama"), data("llama"), out, **options)
    assert all(set(calls) == {"efficient"} for _, calls in results) and "Using" not in results[0][0][1]
    expected = training.plain_update(model("llama"), data("llama"), "llama", batch_size=4, steps=3, rate=1.0)
    assert training.update_error(model("llama"), out, "llama", expected) < 1e-4


@pytest.mark.parametrize(("growth", "most"), [(10, 260), (0.1, 5)])
def test_apples_reserve_stays_bounded_however_fast_it_grows(monkeypatch, growth, most):
    reserve = [0]
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 1000)
    monkeypatch.setattr(torch.mps, "current_allocated_memory", lambda: 400)
    monkeypatch.setattr(torch.mps, "driver_allocated_memory", lambda: 400 + reserve[-1])
    monkeypatch.setattr(torch.mps, "empty_cache", lambda: reserve.append(0))
    for _ in range(120):
        reserve[-1] += growth
        device_memory.bound_reserve("mps")
    assert max(reserve) <= most and len(reserve) < 10
