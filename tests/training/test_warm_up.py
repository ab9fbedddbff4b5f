"""`train` in the faster ways, with stand-ins for a card's kernels and graphs."""

from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import count, pairwise
from unittest import mock

import pytest
import torch

from batchwright.model.anatomy import stacks
from batchwright.model.fast import graphs
from batchwright.model.passes.stack import Stack
from batchwright.training import preparing
from batchwright.training.engines.base import Engine
from batchwright.training.group_steps import GroupStepRunner
from batchwright.training.optimizer import LossScale
from batchwright.training.step_runner import StepRunner
from batchwright.training.warm_up import _kinds_of_block, warm_up
from support import coupled, oracle, tiny, training
from support.architectures import build
from support.cards import an_h100, train_on_an_h100
from support.compiling import counting
from support.recording import NoHostReads

THREE_STEPS = training.ONE_STEP | {"max_steps": 3, "batch_size": 4, "learning_rate": 1.0}
DROPOUT = {"hidden_dropout_prob": 0.2, "attention_probs_dropout_prob": 0.2}


def error_of_three_steps(model, data, out, kind="llama", **how):
    expected = training.plain_update(model(kind, **how), data(kind), kind, batch_size=4, steps=3, rate=1.0)
    return training.update_error(model(kind, **how), out, kind, expected)


def before_each_step(action):
    step = StepRunner.train
    return mock.patch.object(StepRunner, "train", lambda *given: action() or step(*given))


@pytest.mark.parametrize(("kind", "lora"), [("llama", True), ("t5", False), ("bert", False)])
def test_replayed_steps_are_exact_and_all_are_recorded_before_the_first(model, data, out, kind, lora):
    recorded = []
    with an_h100(graphs=True) as recorder:
        options = THREE_STEPS | {"micro_batch_tokens": 70, "callbacks": [lambda _: recorded.append(recorder.recorded)]}
        with before_each_step(lambda: recorded.append(recorder.recorded)):
            _, printed = training.train(model(kind, lora=lora), data(kind), out, **options)
    assert "one process, with replayed graphs" in printed and len(set(recorded)) == 1
    assert error_of_three_steps(model, data, out, kind, lora=lora) < 1e-4


def test_nothing_is_compiled_once_the_steps_begin_and_evaluation_agrees(model, data, tmp_path):
    options = THREE_STEPS | {"eval_data": data("llama", 40, seed=1), "eval_every": 1}
    training.train(model("llama"), data("llama"), tmp_path / "plain", **options)
    counts = []
    watched = before_each_step(lambda: counts.append(len(compiled)))
    with counting() as (compiler, compiled), an_h100(compiler=compiler, graphs=True), watched:
        _, printed = training.train(model("llama"), data("llama"), tmp_path / "fast", **options)
    assert "with compiled blocks and replayed graphs" in printed and "uncompiled" not in printed, printed
    assert counts == [len(compiled)] * 3 == [4] * 3, "the block and the head, each for training and for evaluation"
    assert error_of_three_steps(model, data, tmp_path / "fast") < 1e-4
    found, expected = (sum(training.steps(tmp_path / name, "eval_loss"), ()) for name in ("fast", "plain"))
    assert found == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("compiler", [None, "eager"])
def test_warming_up_records_each_size_once_and_the_largest_first(model, data, out, compiler):
    tokens, record = [], graphs.Graphs._record

    def noted(own, call, mode):
        tokens.append(call.inputs[0].shape[1])
        return record(own, call, mode)

    def watched(*arguments):
        with mock.patch.object(graphs.Graphs, "_record", noted):
            warm_up(*arguments)

    with an_h100(compiler=compiler, graphs=True), mock.patch.object(preparing, "warm_up", watched):
        training.train(model("llama"), data("llama", 40), out, **THREE_STEPS | {"batch_size": 36})
    assert len(set(tokens)) > 1 and tokens == sorted(tokens, reverse=True)


def test_a_decoders_graphs_outlast_warming_up_where_a_short_input_has_the_longest_answer(model, out):
    rows = [{"input": "a " * 5, "output": "b " * 150}, {"input": "a " * 150, "output": "b"}]
    recorded = []
    with an_h100(graphs=True) as recorder, before_each_step(lambda: recorded.append(recorder.recorded)):
        training.train(model("t5"), rows, out, max_steps=3, batch_size=1, eval_fraction=0)
    assert recorded[0] and len(set(recorded)) == 1


@pytest.mark.parametrize(("model_type", "kinds"), [("llama", 1), ("bert", 1), ("gemma3_text", 2), ("t5", 2)])
def test_the_cost_of_compiling_counts_each_kind_of_block(model_type, kinds):
    assert _kinds_of_block(Stack(stacks(build(model_type))[0]).core) == kinds


def test_a_short_run_pays_for_neither_way(model, data, out):
    with counting() as (compiler, compiled), an_h100(compiler=compiler, graphs=True, always=False) as recorder:
        training.train(model("llama"), data("llama"), out, **THREE_STEPS)
    assert (compiled, recorder.recorded) == ([], 0)


@pytest.mark.parametrize("compiler", [None, pytest.param("aot_eager", marks=pytest.mark.slow)])
def test_a_resumed_run_ends_with_the_same_bits_dropout_included(model, data, tmp_path, compiler):
    base, options = model("bert", **DROPOUT), {"max_steps": 5, "batch_size": 3, "eval_fraction": 0}
    with an_h100(compiler=compiler, graphs=True):
        _, printed = training.train(base, data("bert"), tmp_path / "whole", **options)
        training.train(base, data("bert"), tmp_path / "parts", stop_after=2, **options)
        training.train(base, data("bert"), tmp_path / "parts", resume=True, **options)
    assert "replayed graphs" in printed and training.same_weights(tmp_path / "whole", tmp_path / "parts")


def test_each_replay_draws_new_dropout(model, data, out):
    options = {"max_steps": 3, "batch_size": 12, "eval_fraction": 0, "learning_rate": 0}
    with an_h100(graphs=True):
        training.train(model("bert", **DROPOUT), data("bert"), out, **options)
    losses = [loss for (loss,) in training.steps(out, "loss")]
    assert min(abs(first - second) for first, second in pairwise(losses)) > 1e-5


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_step_reads_nothing_from_the_device_until_its_update_is_queued(model, data, tmp_path, precision):
    options = {"max_steps": 3, "batch_size": 4, "eval_fraction": 0, "max_grad_norm": 0.1, "learning_rate": 1e-2}
    options |= {"precision": precision}
    update, guard = Engine._update_on_the_device, NoHostReads()

    def watched(engine, scale, meanwhile):
        guard.__enter__()
        return update(engine, scale, lambda: guard.__exit__(None, None, None) or meanwhile())

    with an_h100(), mock.patch.object(Engine, "_update_on_the_device", autospec=True, side_effect=watched) as spy:
        training.train(model("llama"), data("llama"), tmp_path / "card", **options)
    training.train(model("llama"), data("llama"), tmp_path / "host", **options)
    found, expected = (sum(training.steps(tmp_path / name, "loss", "grad_norm"), ()) for name in ("card", "host"))
    assert spy.call_count >= 3 and min(expected[1::2]) > 0.1
    assert found == pytest.approx(expected, rel=1e-4 if precision == "fp32" else 1e-2)


def test_a_step_that_overflows_changes_no_weight_and_is_made_again(model, data, tmp_path):
    options = {"max_steps": 2, "batch_size": 4, "eval_fraction": 0, "precision": "fp16"}
    gradients, spoiled = Engine.gradients, []

    def once_infinite(engine):
        found = gradients(engine)
        if not spoiled:
            spoiled.append(found[0].fill_(torch.inf))
        return found

    with an_h100():
        training.train(model("llama"), data("llama"), tmp_path / "steady", **options)
        with mock.patch.object(Engine, "gradients", once_infinite):
            training.train(model("llama"), data("llama"), tmp_path / "redone", **options)
    steady, redone = (sum(training.steps(tmp_path / name, "loss", "grad_norm"), ()) for name in ("steady", "redone"))
    assert spoiled and redone == pytest.approx(steady, rel=2e-3)


AHEAD = {"max_steps": 6, "batch_size": 4, "micro_batch_tokens": 70, "eval_fraction": 0, "learning_rate": 1e-2}


def train_both_ways(base, rows, folder, trouble=nullcontext, **options):
    """Whether a run that queues each step's passes ahead ends as one that does not, and the order of its work."""
    order, queue = [], StepRunner._queue
    options = AHEAD | {"callbacks": [lambda line: order.append(-line["step"])]} | options
    with an_h100(graphs=True):
        with mock.patch.object(StepRunner, "can_queue_ahead", False), trouble():
            training.train(base, rows, folder / "in turn", **options)
        order.clear()
        noted = mock.patch.object(StepRunner, "_queue", lambda *given: order.append(given[1]) or queue(*given))
        with noted, trouble():
            training.train(base, rows, folder / "ahead", **options)
    found, expected = (training.steps(folder / name, "loss", "grad_norm") for name in ("ahead", "in turn"))
    assert found == expected and training.same_weights(folder / "ahead", folder / "in turn")
    return order


def test_passes_are_queued_before_the_last_step_is_read_and_nothing_comes_out_otherwise(model, data, tmp_path):
    options = {"eval_data": data("bert", seed=1), "eval_every": 2, "select_by": "accuracy", "metric_rows": 12}
    order = train_both_ways(model("bert", **DROPOUT), data("bert"), tmp_path, **options)
    assert order[:7] == [1, 2, -1, 3, -2, 4, -3]


def test_passes_that_were_queued_for_a_step_that_never_comes_change_nothing(model, data, tmp_path):
    ends_early = [lambda line: line["step"] == 2]
    assert train_both_ways(model("llama"), data("llama"), tmp_path, callbacks=ends_early) == [1, 2, 3]


@contextmanager
def on_call(owner, name, number, then):
    plain, calls = getattr(owner, name), count(1)

    def changed(own, *arguments, **options):
        result = plain(own, *arguments, **options)
        if next(calls) == number:
            then(own, result)
        return result

    with mock.patch.object(owner, name, changed):
        yield


@pytest.mark.parametrize(
    ("trouble", "again"),
    [
        (partial(on_call, StepRunner, "_queue", 2, lambda own, _: own.engine.gradients()[0].fill_(torch.inf)), 2),
        (partial(on_call, LossScale, "note_success", 2, lambda own, _: setattr(own, "value", own.value / 4)), 3),
    ],
    ids=["an overflow", "another loss scale"],
)
def test_passes_that_were_queued_on_false_grounds_are_made_again(model, data, tmp_path, trouble, again):
    assert train_both_ways(model("llama"), data("llama"), tmp_path, trouble, precision="fp16").count(again) == 2


def test_a_failure_in_passes_that_are_queued_ahead_costs_no_step(model, data, tmp_path):
    def fail(runner, _):
        if runner.can_queue_ahead:
            raise torch.OutOfMemoryError

    trouble = partial(on_call, StepRunner, "_backward", 3, fail)
    assert train_both_ways(model("llama"), data("llama"), tmp_path, trouble)[:6] == [1, 2, -1, 3, -2, 3]


def test_a_callback_that_can_reach_the_model_sees_no_gradient_of_the_next_step(data, out):
    loaded, norms = tiny.model("llama"), []
    callbacks = [lambda _: norms.append(float(loaded.lm_head.weight.grad.norm()))]
    with an_h100(graphs=True) as recorder:
        training.train(loaded, data("llama"), out, tokenizer=tiny.tokenizer("llama"), callbacks=callbacks, **AHEAD)
    assert recorder.replayed and norms == [0] * 6


def halves_a_gradient(graph, _inputs):
    def run(*inputs):
        halved = [(each + each.detach()) / 2 if isinstance(each, torch.nn.Parameter) else each for each in inputs]
        return graph(*halved)

    return run


def cannot_compile(*_):
    raise OSError("no C compiler")


@pytest.mark.parametrize(
    ("compiler", "notice"), [(halves_a_gradient, "a gradient differs"), (cannot_compile, "the compiler failed")]
)
def test_a_compiler_that_is_wrong_or_fails_gives_way_and_graphs_go_on(model, data, out, compiler, notice):
    with an_h100(compiler=compiler, graphs=True):
        _, printed = training.train(model("llama"), data("llama"), out, **THREE_STEPS)
    assert f"blocks run uncompiled: {notice}" in printed and "one process, with replayed graphs" in printed
    assert error_of_three_steps(model, data, out) < 1e-4


def test_a_graph_that_gives_another_gradient_is_refused(model, data, out, monkeypatch):
    backward = graphs._FixedCall.backward
    monkeypatch.setattr(graphs._FixedCall, "backward", lambda call: (call.grad_output.mul_(0.9), backward(call)))
    with an_h100(graphs=True):
        _, printed = training.train(model("llama"), data("llama"), out, **THREE_STEPS)
    assert "not replayed as graphs: a gradient differs" in printed and error_of_three_steps(model, data, out) < 1e-4


def test_a_model_that_reads_from_the_device_is_never_recorded(data, tmp_path, out):
    dynamic = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    base = training.save_model(tmp_path / "base", "llama", rope_parameters=dynamic)
    with an_h100(graphs=True) as recorder:
        _, printed = training.train(base, data("llama"), out, **THREE_STEPS)
    assert "not replayed as graphs: a pass failed (HostReadError" in printed and recorder.recorded == 0


@pytest.mark.parametrize(
    ("error", "notices"),
    [
        (RuntimeError("no kernel image"), ["not replayed as graphs: a pass failed", "Using tiles, not variable"]),
        (torch.OutOfMemoryError(), ["Out of memory: going on"]),
    ],
)
def test_a_failure_in_mid_run_costs_no_step(model, data, out, error, notices):
    failures, accumulate, step = [], Engine.accumulate, StepRunner.train

    def failing(engine, *arguments, **options):
        loss = accumulate(engine, *arguments, **options)
        if failures:
            raise failures.pop()
        return loss

    def second_fails(passes, number, steps):
        failures.extend([error] * len(notices) * (number == 2))
        return step(passes, number, steps)

    with (
        an_h100(graphs=True),
        mock.patch.object(Engine, "accumulate", failing),
        mock.patch.object(StepRunner, "train", second_fails),
    ):
        _, printed = training.train(model("llama"), data("llama"), out, **THREE_STEPS)
    assert all(notice in printed for notice in notices) and error_of_three_steps(model, data, out) < 1e-4


def test_a_hook_keeps_being_called(data, out):
    loaded, calls = tiny.model("llama"), []
    loaded.model.layers[1].mlp.register_forward_hook(lambda *_: calls.append(1))
    options = THREE_STEPS | {"tokenizer": tiny.tokenizer("llama"), "callbacks": [lambda _: calls.append("step")]}
    with an_h100(compiler="aot_eager", graphs=True):
        _, printed = training.train(loaded, data("llama"), out, **options)
    assert printed.count("it has hooks") == 2 and calls[-4:] == [1, "step", 1, "step"]


def test_checkpointed_dropout_is_not_replayed(model, data, out):
    with an_h100(graphs=True) as recorder:
        _, printed = training.train(
            model("bert", **DROPOUT), data("bert"), out, max_steps=1, gradient_checkpointing=True
        )
    assert "cannot draw a checkpointed block's dropout" in printed and recorder.recorded == 0


@pytest.mark.parametrize("engine", ["ddp", "fsdp"])
def test_compiled_blocks_are_exact_on_two_processes(cluster, model, data, out, engine):
    options = THREE_STEPS | training.ENGINES[engine] | {"micro_batch_tokens": 48}
    ways = {"compiler": "aot_eager", "graphs": True}
    (_, printed), _ = cluster(2).call(train_on_an_h100, ways, model("llama"), data("llama"), out, **options)
    assert "processes, with compiled blocks\n" in printed and "uncompiled" not in printed, printed
    assert error_of_three_steps(model, data, out) < 1e-4


@pytest.mark.parametrize(("loss", "tokens"), [("dpo", 4096), ("kto", 64)])
def test_a_replayed_preference_step_is_the_formulas(model, reference, out, loss, tokens):
    base, options = model("llama"), coupled.preference_options(loss, reference)
    with an_h100(graphs=True) as recorder:
        training.train(base, coupled.preference_rows(loss), out, micro_batch_tokens=tokens, **options)
    expected, _ = coupled.preference_update(loss, base, reference)
    assert recorder.replayed and training.update_error(base, out, "llama", expected) < 1e-5


def test_a_replayed_embedding_step_is_the_formulas(tiny_folder, out):
    base, options = tiny_folder("bert"), training.ONE_STEP | {"batch_size": 7, "micro_batch_tokens": 40}
    with an_h100(graphs=True) as recorder:
        training.train(base, coupled.matches(), out, **options)
    found = coupled.encoder_vector(out) - coupled.encoder_vector(base)
    assert recorder.replayed and oracle.relative_error(found, coupled.embedding_update(base, coupled.matches())) < 1e-5


def test_both_passes_of_an_embedding_step_are_one_program_with_the_same_dropout(model, out):
    options = training.ONE_STEP | {"batch_size": 7, "micro_batch_tokens": 40, "task": "embed"}
    replay, outputs = graphs.Graphs.replay_forward, []

    def noted(own, recording, tensors):
        outputs.append((recording, replay(own, recording, tensors)))
        return outputs[-1][1]

    def step(passes, *arguments, plain=GroupStepRunner.train):
        with mock.patch.object(graphs.Graphs, "replay_forward", noted):
            return plain(passes, *arguments)

    with an_h100(graphs=True), mock.patch.object(GroupStepRunner, "train", step):
        training.train(model("bert", **DROPOUT), coupled.matches(), out, **options)
    half = len(outputs) // 2
    assert half > 1 and all(
        a is b and x.equal(y) for (a, x), (b, y) in zip(outputs[:half], outputs[half:], strict=True)
    )
