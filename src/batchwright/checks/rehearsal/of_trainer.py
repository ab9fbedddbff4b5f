"""The rehearsal of a Trainer. Its loop is the library's, so only its optimizer, schedule and step are tried."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import torch

from batchwright.checks.code_lines import written_by_user
from batchwright.checks.facts import LossKind
from batchwright.checks.hooks import changed
from batchwright.checks.observations import Observations
from batchwright.checks.rehearsal import schedule, trials
from batchwright.checks.rehearsal.hyperparameters import rows_in_a_step
from batchwright.checks.rehearsal.weights import can_update, count_weights
from batchwright.checks.scanning.collation import Fetched, collate
from batchwright.checks.watching.trainer_step import Stepper

if TYPE_CHECKING:
    from transformers import Trainer


def rehearse_trainer(seen: Observations, trainer: Any, stepper: Stepper, fetched: Fetched) -> None:
    """To be called after real passes that did not crash."""
    trials.try_half_precision(seen)
    optimizer = _optimizer_of(seen, trainer, stepper)
    if optimizer is None:
        return
    count_weights(seen, stepper.recorder.trace, [optimizer])
    if seen.deepspeed is None:
        _follow_schedule(seen, trainer, optimizer, stepper.scheduler)
    if not (isinstance(fetched.batch, Mapping) and can_update(seen, [optimizer])):
        return
    batch = _few_rows(seen, fetched)
    count = stepper.item_count([batch])
    model = trainer.model

    def backward() -> float:
        loss = float(stepper.step(batch, count))
        if trainer.args.max_grad_norm:
            torch.nn.utils.clip_grad_norm_(model.parameters(), trainer.args.max_grad_norm)
        return loss

    tokens = max((value.numel() for value in batch.values() if torch.is_tensor(value)), default=0)
    trials.descend(seen, model, [optimizer], backward, tokens)


def _optimizer_of(seen: Observations, trainer: Trainer, stepper: Stepper) -> Any:
    if stepper.optimizers:
        return getattr(stepper.optimizers[0], "optimizer", stepper.optimizers[0])
    name = str(getattr(trainer.args.optim, "value", trainer.args.optim))
    plain = name.startswith(("adamw_torch", "adafactor", "sgd", "adagrad", "rmsprop")) and "bit" not in name
    if not plain:
        seen.substituted(f"AdamW stood in for the optimizer {name}.")
    try:
        with (
            changed(trainer, "optimizer", None),
            changed(trainer.args, "optim", trainer.args.optim if plain else "adamw_torch"),
        ):
            trainer.create_optimizer()
            return trainer.optimizer if plain or trainer.model.dtype != torch.float16 else None
    except Exception as error:
        if written_by_user(trainer.create_optimizer):
            seen.other_crashes.append(error)
        seen.not_covered("Real optimizer steps: the optimizer cannot be made here.")
        return None


def _follow_schedule(seen: Observations, trainer: Trainer, optimizer: object, scheduler: object) -> None:
    args = trainer.args
    split = seen.row_facts[0].split
    each_epoch = math.ceil((split.total() or 0) / rows_in_a_step(seen, args))
    steps = args.max_steps if args.max_steps > 0 else math.ceil(each_epoch * args.num_train_epochs)
    if scheduler is None:
        with suppress(Exception), changed(trainer, "lr_scheduler", None):
            scheduler = trainer.create_scheduler(steps, schedule.weightless(optimizer))
    if scheduler is not None and steps:
        schedule.follow(seen, scheduler, [], steps, steps, seen.location(seen.lines.arguments))


def _few_rows(seen: Observations, fetched: Fetched) -> Any:
    facts = seen.row_facts[0]
    batch = fetched.batch
    if len(fetched.rows) > trials.TRIAL_ROWS and not fetched.faults:
        fewer = collate(facts.split, fetched.numbers[: trials.TRIAL_ROWS], fetched.rows[: trials.TRIAL_ROWS], seen)
        batch = batch if fewer.error else fewer.batch
    ids = batch.get("input_ids")
    per_row = facts.kind is LossKind.TEXT_CLASSES
    if not torch.is_tensor(ids) or len(ids) > trials.TRIAL_ROWS:
        return batch
    return trials.trimmed(dict(batch), ids, batch.get("attention_mask"), per_row=per_row)
