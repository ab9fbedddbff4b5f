"""The training loop. Every rank runs `fit`, whatever the engine."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from batchwright.batching.steps import Steps
from batchwright.errors import BatchwrightError
from batchwright.modeling.probe import choose_layout
from batchwright.training import checkpoints, state
from batchwright.training.checkpoints import Progress
from batchwright.training.engines.base import Engine
from batchwright.training.engines.start import running_engine
from batchwright.training.job import Job, Observer, Stopped
from batchwright.training.journal import Journal
from batchwright.training.optimizer import LossScale
from batchwright.training.passes import Passes, is_out_of_memory
from batchwright.training.ranks import Ranks
from batchwright.training.settings import Settings
from batchwright.training.signals import StopRequest

SECONDS_BETWEEN_CHECKPOINTS = 600


def fit(job: Job, ranks: Ranks, observer: Observer, stop: StopRequest) -> Stopped | None:
    """Train, and write the model folder. If asked to stop first, save a checkpoint and say where."""
    settings = job.settings
    steps = Steps(len(job.data.train), settings.batch_size, settings.seed)
    with _out_of_memory_explained(settings), running_engine(job, ranks, observer) as engine:
        passes = _probed_passes(engine, steps, observer)
        progress = _starting_point(passes)
        with Journal(passes, progress) as journal, stop.listening(announce=ranks.is_main):
            observer.began(progress.step, passes.plan.layout, engine.describe())
            saved_at = time.monotonic()
            while not _is_done(progress, settings):
                progress.step += 1
                line = passes.train(progress.step, steps.rows_of(progress.step))
                if _eval_is_due(progress.step, job):
                    line["eval_loss"] = _evaluate(passes, progress)
                journal.add_step(line)
                observer.stepped(line)

                # Ranks hear signals and clocks at different moments, so they vote.
                stopping, overdue = ranks.sum([bool(stop), time.monotonic() - saved_at > SECONDS_BETWEEN_CHECKPOINTS])
                stopping = stopping and not _is_done(progress, settings)
                if stopping or _save_is_due(progress, settings, overdue=bool(overdue)):
                    journal.save_checkpoint()
                    saved_at = time.monotonic()
                if stopping:
                    return Stopped(progress.step, stop.signal)

            if progress.best_step not in (None, progress.step):
                state.restore(engine, checkpoints.path_of(job.folder, progress.best_step))
            journal.save_model()
    return None


def _probed_passes(engine: Engine, steps: Steps, observer: Observer) -> Passes:
    settings, data = engine.settings, engine.job.data
    with engine.evaluating():
        verdict = choose_layout(
            engine.module,
            data.train.examples(steps.rows_of(1)),
            settings.layout,
            longest=max(data.train.longest, data.eval.longest if data.eval else 0),
            call=engine.forward,
            agree=engine.ranks.all,
            precision=settings.precision,
        )
    for notice in verdict.notices:
        observer.notice(notice)
    scale = LossScale() if settings.precision == "fp16" else None
    return Passes(engine, verdict.plan, observer, settings.micro_batch_tokens, scale)


def _starting_point(passes: Passes) -> Progress:
    job = passes.engine.job
    if job.checkpoint:
        passes.create_optimizer_state()
        progress = state.restore(passes.engine, job.checkpoint)
        passes.scale = passes.scale and LossScale(**progress.loss_scale)
        return progress
    if not job.data.eval:
        return Progress()
    loss = _finite_eval_loss(passes)
    if loss is not None:
        passes.observer.notice(f"Eval loss before training: {loss:.4f}")
    return Progress(eval_loss_before=loss)


def _is_done(progress: Progress, settings: Settings) -> bool:
    return progress.step >= settings.max_steps or progress.evals_since_best == settings.early_stopping


def _eval_is_due(step: int, job: Job) -> bool:
    every = job.settings.eval_every
    return bool(job.data.eval) and (step == job.settings.max_steps or (every > 0 and step % every == 0))


def _save_is_due(progress: Progress, settings: Settings, *, overdue: bool) -> bool:
    if progress.best_step == progress.step:
        return True
    if settings.save_every is None:
        return overdue and not _is_done(progress, settings)
    return settings.save_every > 0 and progress.step % settings.save_every == 0


def _evaluate(passes: Passes, progress: Progress) -> float | None:
    """Unless the user asked to keep the best weights, the held-out rows choose nothing."""
    loss = progress.eval_loss = _finite_eval_loss(passes)
    if passes.settings.keep_best:
        progress.evals_since_best += 1
        if loss is not None and (progress.best_loss is None or loss < progress.best_loss):
            progress.best_step, progress.best_loss, progress.evals_since_best = progress.step, loss, 0
    return loss


def _finite_eval_loss(passes: Passes) -> float | None:
    loss = passes.evaluate()
    if math.isfinite(loss):
        return loss
    passes.observer.notice(f"The eval loss is {loss}.")
    return None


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
