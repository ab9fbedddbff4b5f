"""The training loop. Every rank runs `fit`, whatever the engine."""

import gc
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from batchwright.batching.reference_scores import ReferenceScores
from batchwright.batching.steps import StepSource
from batchwright.errors import BatchwrightError
from batchwright.model.backend import choose_backend
from batchwright.model.device_memory import is_out_of_memory, release_memory
from batchwright.model.probe import choose_layout
from batchwright.objectives.base import Coupled
from batchwright.objectives.metrics import finite
from batchwright.run.checkpoints import TrainingState
from batchwright.run.record import BEFORE
from batchwright.training.coupled_passes import CoupledPasses
from batchwright.training.engines.base import Engine
from batchwright.training.engines.start import running_engine
from batchwright.training.journal import Journal, restore
from batchwright.training.optimizer import LossScale
from batchwright.training.passes import Passes
from batchwright.training.ranks import Ranks
from batchwright.training.run import Observer, Run, Settings, Stopped
from batchwright.training.signals import StopRequest

SECONDS_BETWEEN_CHECKPOINTS = 600


def fit(run: Run, steps: StepSource, ranks: Ranks, observer: Observer, stop: StopRequest) -> Stopped | None:
    """Train, and write the model folder. If asked to stop first, save a checkpoint and say where."""
    settings = run.settings
    with _out_of_memory_explained(settings):
        references = _scores_of_another_model(run, steps, ranks, observer)
    with _out_of_memory_explained(settings), running_engine(run, ranks, observer) as engine:
        passes = probed_passes(engine, steps, observer)
        state = _starting_point(passes, steps, references)
        with Journal(passes, state) as journal, stop.listening(announce=ranks.is_main):
            observer.began(state.step, passes.plan.layout, engine.describe())
            saved_at = time.monotonic()
            done = _is_done(state, settings)
            while not done:
                state.step += 1
                line = passes.train(state.step, steps)
                if _eval_is_due(state.step, run):
                    line |= _evaluate(passes, state)
                journal.add_step(line)
                is_last = observer.stepped(line)

                # Ranks hear signals and clocks at different moments, so they vote.
                votes = [is_last, bool(stop), time.monotonic() - saved_at > SECONDS_BETWEEN_CHECKPOINTS]
                ended, stopping, overdue = map(bool, ranks.sum(votes))
                if ended and run.dataset.eval and "eval_loss" not in line:
                    _evaluate(passes, state)
                done = ended or _is_done(state, settings)
                stopping = stopping and not done
                if stopping or _save_is_due(state, settings, overdue=overdue and not done):
                    journal.save_checkpoint()
                    saved_at = time.monotonic()
                if stopping:
                    return Stopped(state.step, stop.signal)

            if state.best_step not in (None, state.step):
                restore(engine, run.folder.checkpoints.path_of(state.best_step))
            journal.save_model()
    return None


def probed_passes(engine: Engine, steps: StepSource, observer: Observer) -> Passes:
    settings, data = engine.settings, engine.run.dataset
    backend = choose_backend(engine.device)
    # Nobody hears the other ranks' observers, so a kernel that fails on one of those stays a warning.
    engine.module.backend = replace(backend, notify=observer.notice) if engine.ranks.is_main else backend
    with engine.evaluating():
        verdict = choose_layout(
            engine.module,
            steps.examples(1),
            settings.layout,
            longest=max(data.train.longest, data.eval.longest if data.eval else 0),
            call=engine.forward,
            call_in_fp32=engine.forward_in_fp32 if engine.device.type == "cpu" and engine.holds_weights_whole else None,
            agree=engine.ranks.all,
            precision=settings.precision,
            sharded=settings.shards_weights,
        )
    for notice in verdict.notices:
        observer.notice(notice)
    scale = LossScale() if settings.precision == "fp16" else None
    kind = CoupledPasses if isinstance(verdict.plan.objective, Coupled) else Passes
    return kind(engine, verdict.plan, observer, settings.micro_batch_tokens, scale)


def _scores_of_another_model(run: Run, steps: StepSource, ranks: Ranks, observer: Observer) -> ReferenceScores | None:
    """It goes through the same engine, and is gone before the model to be trained is loaded."""
    if run.reference is None or run.checkpoint:
        return None
    with running_engine(replace(run, source=run.reference), ranks, observer) as engine:
        passes = probed_passes(engine, steps, observer)
        assert isinstance(passes, CoupledPasses)
        scores, device = passes.score_as_reference(steps), engine.device.type
    del engine, passes
    gc.collect()
    release_memory(device)
    return scores


def _starting_point(passes: Passes, steps: StepSource, references: ReferenceScores | None) -> TrainingState:
    run = passes.engine.run
    if run.checkpoint:
        passes.create_optimizer_state()
        state = restore(passes.engine, run.checkpoint)
        passes.scale = passes.scale and LossScale.from_json(state.loss_scale)
    else:
        state = TrainingState()
    if isinstance(passes, CoupledPasses) and passes.objective.needs_reference:
        known = ReferenceScores(state.references) or references
        state.references = passes.references = known or passes.score_as_reference(steps)
    if run.checkpoint or not run.dataset.eval:
        return state
    loss, each = _finite_eval_losses(passes)
    if loss is not None:
        passes.observer.notice(f"Eval loss before training: {loss:.4f}")
    return replace(state, eval_loss_before=loss, figures={name + BEFORE: own for name, own in each.items()})


def _is_done(state: TrainingState, settings: Settings) -> bool:
    return state.step >= settings.max_steps or state.evals_since_best == settings.early_stopping


def _eval_is_due(step: int, run: Run) -> bool:
    every = run.settings.eval_every
    return bool(run.dataset.eval) and (step == run.settings.max_steps or (every > 0 and step % every == 0))


def _save_is_due(state: TrainingState, settings: Settings, *, overdue: bool) -> bool:
    if state.best_step == state.step:
        return True
    if settings.save_every is None:
        return overdue
    return settings.save_every > 0 and state.step % settings.save_every == 0


def _evaluate(passes: Passes, state: TrainingState) -> dict[str, float | None]:
    """Unless the user asked to keep the best weights, the held-out rows choose nothing."""
    loss, each = _finite_eval_losses(passes)
    state.eval_loss = loss
    if passes.settings.keep_best:
        state.evals_since_best += 1
        if loss is not None and (state.best_loss is None or loss < state.best_loss):
            state.best_step, state.best_loss, state.evals_since_best = state.step, loss, 0
    if state.best_step in (None, state.step):
        state.figures |= each
    return {"eval_loss": loss, **{f"eval_{name.removeprefix('eval_')}": value for name, value in each.items()}}


def _finite_eval_losses(passes: Passes) -> tuple[float | None, dict[str, float | None]]:
    loss, each = passes.evaluate()
    if not math.isfinite(loss):
        passes.observer.notice(f"The eval loss is {loss}.")
    return finite(loss), {name: finite(own) for name, own in each.items()}


@contextmanager
def _out_of_memory_explained(settings: Settings) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        cures: dict[str, Any] = {
            f"lower --micro-batch-tokens from {settings.micro_batch_tokens}": settings.engine,
            "lower --max-length": True,
            "add --gradient-checkpointing": not settings.gradient_checkpointing,
            "add --lora 16": not settings.lora,
        }
        raise BatchwrightError(
            f"The device ran out of memory: {next(iter(str(error).splitlines()), '')}",
            "To need less, " + ", or ".join(cure for cure, applies in cures.items() if applies) + ".",
        ) from error
