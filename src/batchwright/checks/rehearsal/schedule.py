"""Follow a learning-rate schedule to the end of the run, on a copy."""

import copy
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from batchwright.checks.observations import Observations
from batchwright.checks.rehearsal.events import ScheduleFollowed
from batchwright.errors import brief

_LONGEST_RUN = 200_000


def weightless(optimizer: Any) -> object:
    """An optimizer with the same settings, for a scheduler to change."""
    groups = [group | {"params": [torch.zeros(1)]} for group in optimizer.param_groups]
    stand_in = torch.optim.SGD([{"params": group["params"]} for group in groups], lr=0.0)
    stand_in.param_groups = groups
    stand_in.defaults = optimizer.defaults
    return stand_in


def follow(
    seen: Observations, scheduler: Any, rates: Sequence[float], steps: int, advances: int, location: str
) -> None:
    """The run has `steps` optimizer steps, of which `rates` were seen, and advances the scheduler evenly."""
    plain = getattr(type(scheduler), "step", None) is torch.optim.lr_scheduler.LRScheduler.step
    if not plain or not 0 < max(steps, advances) <= _LONGEST_RUN:
        seen.not_covered(f"The schedule of the learning rate ({type(scheduler).__name__}, {steps:,} steps).")
        return
    scheduler = copy.copy(scheduler)
    rates = list(rates)
    error = None
    scheduler.optimizer = weightless(scheduler.optimizer)
    with warnings.catch_warnings(action="ignore"):
        try:
            for step in range(len(rates), steps):
                while scheduler.last_epoch < step * advances // steps:
                    scheduler.step()
                rates.append(max(float(group["lr"] or 0) for group in scheduler.optimizer.param_groups))
        except ValueError as refusal:
            error = brief(refusal)
    settings = getattr(getattr(scheduler, "lr_lambdas", [None])[0], "keywords", {})
    planned = settings.get("num_training_steps", getattr(scheduler, "total_steps", getattr(scheduler, "T_max", None)))
    warmup = settings.get("num_warmup_steps")
    seen.events.append(
        ScheduleFollowed(rates=rates, advances=advances, planned=planned, warmup=warmup, error=error, location=location)
    )
    seen.covered(f"The learning rate at all {steps:,} steps of the run.")
