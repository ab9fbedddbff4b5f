import pytest
import torch

from batchwright.model.device import hardware
from batchwright.training.engines.base import Engine
from batchwright.verification import speed, stock
from batchwright.verification.rows import RowShape, awkward_step, random_steps
from batchwright.verification.specimens import built_in_specimens
from support.cards import an_h100
from support.oracle import gradient, one_at_a_time_gradient, relative_error

QWEN, *_, BERT = built_in_specimens()
SHAPE = RowShape(rows=4, prefix=6, prompt=(2, 6), answer=(2, 6))


def check(specimen=QWEN, precision="fp32"):
    return speed.check_speed(specimen, SHAPE, hardware.detect(distributed=False), precision, warm_up=1, timed=2)


@pytest.mark.parametrize("collate", [stock.padded, stock.padding_free])
def test_a_stock_step_does_the_same_work_as_ours(collate):
    model, examples = QWEN.build("cpu"), awkward_step(QWEN, 40)
    items = sum(map(QWEN.head.items, examples))
    (stock.summed_loss(model, QWEN.head, examples, collate) / items).backward()
    assert relative_error(gradient(model), one_at_a_time_gradient(model, examples, "causal")) < 1e-5


def test_the_clock_runs_between_two_waits_for_the_device_and_leaves_the_warm_up_out(monkeypatch):
    events, step = [], torch.optim.AdamW.step
    monkeypatch.setattr(speed, "synchronize", lambda _: events.append("wait"))
    monkeypatch.setattr(speed, "perf_counter", lambda: events.append("clock") or events.count("step"))
    monkeypatch.setattr(
        torch.optim.AdamW, "step", lambda *given, **named: events.append("step") or step(*given, **named)
    )
    found = check()
    assert events == ["step", "wait", "clock", "step", "step", "wait", "clock"] * speed.RUNS
    tokens = sum(len(example.input_ids) for rows in random_steps(QWEN, SHAPE, 3)[1:] for example in rows)
    assert found.tokens_per_second == dict.fromkeys(["batchwright", "stock padded", "stock padding-free"], tokens / 2)
    assert (found.layout, found.speed_up, found.failure) == ("shared", 1, None)


def test_passes_that_are_queued_ahead_do_not_escape_the_clock(monkeypatch):
    computed, accumulate = [], Engine.accumulate

    def counted(engine, batch, *given, **named):
        computed.append(batch.inputs["attention_mask"].sum())
        return accumulate(engine, batch, *given, **named)

    monkeypatch.setattr(Engine, "accumulate", counted)
    monkeypatch.setattr(speed, "perf_counter", lambda: sum(computed))
    monkeypatch.setattr(speed._Race, "theirs", lambda *_: None)
    with an_h100(graphs=True):
        found = check()
    assert (found.ways, found.tokens_per_second) == (("replayed graphs",), {"batchwright": 1})


def test_a_stock_step_that_runs_out_of_memory_takes_fewer_rows_at_a_time(monkeypatch):
    def small_device(model, objective, examples):
        sizes.append(len(examples))
        if len(examples) > 2:
            raise torch.OutOfMemoryError
        return padded(model, objective, examples)

    sizes, padded = [], stock.padded
    monkeypatch.setattr(stock, "padded", small_device)
    assert list(check(BERT, "fp16").tokens_per_second) == ["batchwright", "stock padded"]
    assert sizes == [4] + [2] * 6
