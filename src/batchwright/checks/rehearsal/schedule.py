"""Follow a learning-rate schedule to the end of the run, on a copy."""

import ast
import copy
import warnings
from collections.abc import Sequence
from contextlib import suppress
from types import FrameType
from typing import Any

import torch

from batchwright.checks.findings import first_line
from batchwright.checks.observations import Observations
from batchwright.checks.rehearsal.events import ScheduleFollowed

_LONGEST_RUN = 200_000
_COUNTING = ("range", "trange")
_WRAPPING = ("tqdm", "enumerate", "track", "list")


def turns_of(loop: ast.For | ast.While, frame: FrameType) -> int | None:
    """How often a loop runs, where its range says so. No function of the user's is called."""
    counted = loop.iter if isinstance(loop, ast.For) else None
    names = frame.f_globals | dict(frame.f_locals)
    while isinstance(counted, ast.Call) and _called(counted) in _WRAPPING and counted.args:
        counted = counted.args[0]
    if isinstance(counted, ast.Name):
        value = getattr(names.get(counted.id), "iterable", names.get(counted.id))
        return len(value) if isinstance(value, range) else None
    if not (isinstance(counted, ast.Call) and _called(counted) in _COUNTING):
        return None
    calls = [node for bound in counted.args for node in ast.walk(bound) if isinstance(node, ast.Call)]
    with suppress(Exception):
        if all(_called(call) in ("int", "len") for call in calls):
            return len(range(*(eval(ast.unparse(bound), names) for bound in counted.args)))
    return None


def _called(call: ast.Call) -> str:
    return str(getattr(call.func, "id", getattr(call.func, "attr", "")))


def can_stop_early(loop: ast.AST) -> bool:
    return any(isinstance(node, ast.Break | ast.Return) for node in ast.walk(loop))


def weightless(optimizer: Any) -> Any:
    """An optimizer with the same settings, for a scheduler to change."""
    groups = [group | {"params": [torch.zeros(1)]} for group in optimizer.param_groups]
    stand_in = torch.optim.SGD([{"params": group["params"]} for group in groups], lr=0.0)
    stand_in.param_groups, stand_in.defaults = groups, optimizer.defaults
    return stand_in


def follow(
    seen: Observations, scheduler: Any, rates: Sequence[float], steps: int, advances: int, location: str
) -> None:
    """The run has `steps` optimizer steps, of which `rates` were seen, and advances the scheduler evenly."""
    plain = getattr(type(scheduler), "step", None) is torch.optim.lr_scheduler.LRScheduler.step
    if not plain or not 0 < max(steps, advances) <= _LONGEST_RUN:
        seen.not_covered(f"The schedule of the learning rate ({type(scheduler).__name__}, {steps:,} steps).")
        return
    scheduler, rates, error = copy.copy(scheduler), list(rates), None
    scheduler.optimizer = weightless(scheduler.optimizer)
    with warnings.catch_warnings(action="ignore"):
        try:
            for step in range(len(rates), steps):
                while scheduler.last_epoch < step * advances // steps:
                    scheduler.step()
                rates.append(max(float(group["lr"] or 0) for group in scheduler.optimizer.param_groups))
        except ValueError as refusal:
            error = first_line(refusal)
    settings = getattr(getattr(scheduler, "lr_lambdas", [None])[0], "keywords", {})
    planned = settings.get("num_training_steps", getattr(scheduler, "total_steps", getattr(scheduler, "T_max", None)))
    warmup = settings.get("num_warmup_steps")
    seen.events.append(
        ScheduleFollowed(rates=rates, advances=advances, planned=planned, warmup=warmup, error=error, location=location)
    )
    seen.covered(f"The learning rate at all {steps:,} steps of the run.")
