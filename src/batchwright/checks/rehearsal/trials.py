"""Two trials on a few rows: steps that must bring the loss down, and a pass within the range of float16."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from batchwright.checks.facts import Basic, LossKind
from batchwright.checks.hooks import Hooks
from batchwright.checks.model_profile import ModelProfile
from batchwright.checks.observations import Observations
from batchwright.checks.rehearsal.events import Descended, RanInHalf, ScheduleFollowed
from batchwright.checks.rehearsal.passes import OuterCall, scores_of
from batchwright.checks.rehearsal.weights import Backup, held_by, measured_step, peak_rate
from batchwright.errors import brief
from batchwright.model import upstream
from batchwright.model.patching import evaluating

TRIAL_ROWS = 4
_STEPS = 5
_MOST_WORK = 1.5e10
"""Weights times tokens, for which all the steps take seconds on a CPU: 128 tokens through BERT."""
_CLASSIFIED_TOKENS = 32


def trimmed(batch: Any, ids: Any, mask: Any, *, per_row: bool) -> Any:
    """Without the columns that hold only padding. A row with one target can lose its end as well."""
    if not (torch.is_tensor(mask) and torch.is_tensor(ids) and mask.shape == ids.shape and mask.ndim == 2):
        return batch
    width = int(mask[:TRIAL_ROWS].any(0).nonzero().max()) + 1
    width = min(width, _CLASSIFIED_TOKENS) if per_row and mask[:, 0].all() else width
    return upstream.map_tensors(lambda one: one[:, :width].contiguous() if one.shape == ids.shape else one, batch)


def replay_of(call: OuterCall, inputs: Mapping[str, Any]) -> tuple[Callable[[], float], int] | None:
    """A loop's first pass, cut to a few rows, and its tokens. `inputs` are those that the transformers model got."""
    ids = inputs["input_ids"]
    own_loss = call.loss is not None and call.loss[1][0].shape[:1] == ids.shape[:1]
    if not (own_loss or "labels" in inputs):
        return None
    targets = call.loss[1][0] if call.loss and own_loss else inputs["labels"]
    given = [[dict(one) if isinstance(one, Mapping) else one for one in call.args], call.kwargs, targets, ids]
    given = trimmed(given, ids, inputs.get("attention_mask"), per_row=targets.numel() == len(ids))
    args, kwargs, targets, few = upstream.map_tensors(
        lambda one: one[:TRIAL_ROWS].detach() if one.shape[:1] == ids.shape[:1] else one, given
    )

    def backward() -> float:
        output = call.module(*args, **kwargs)
        if call.loss and own_loss:
            loss = call.loss[0](scores_of(output), targets, *call.loss[1][1:], **call.loss[2]).mean()
        else:
            loss = output["loss"] if isinstance(output, Mapping) else output[0]
        loss.backward()
        return float(loss.detach())

    return backward, few.numel()


def descend(
    seen: Observations,
    model: Any,
    optimizers: Sequence[Any],
    backward: Callable[[], float],
    tokens: int,
    rates: Sequence[float] = (),
) -> None:
    """One step only, where more would be slow. Weights and optimizers are left as they were.

    `rates` are those that were seen in a loop. A schedule may multiply an optimizer's own rate by anything.
    """
    rates = [*rates, *(rate for event in seen.recorded(ScheduleFollowed) for rate in event.rates)]
    own = max(peak_rate(group) or 0.0 for optimizer in optimizers for group in optimizer.param_groups)
    scale = min(1.0, max(rates) / own) if rates and own else 1.0
    steps = _STEPS if tokens * sum(weight.numel() for weight in model.parameters()) <= _MOST_WORK else 1
    backup = Backup()
    losses = list[float]()
    backup.keep(optimizers)
    with Hooks() as hooks, evaluating(model), torch.enable_grad():
        hooks.callback(backup.restore)
        hooks.set(model, "train", lambda mode=True: model)
        for optimizer in optimizers:
            hooks.set(optimizer, "state", defaultdict(dict))
            groups = []
            for group in optimizer.param_groups:
                peak = peak_rate(group)
                groups.append(group | {"lr": None if peak is None else peak * scale})
            hooks.set(optimizer, "param_groups", groups)
        before = _variety(seen)
        try:
            for number in range(steps + 1):
                for weight in (*model.parameters(), *held_by(optimizers)):
                    weight.grad = None
                losses.append(backward())
                if number == steps or not math.isfinite(losses[-1]):
                    break
                for optimizer in optimizers:
                    measured_step(seen, optimizer, partial(type(optimizer).step, optimizer))
        except Exception as error:
            seen.not_covered(f"Repeated steps on one batch, which fail here ({brief(error)}).")
            return
        after = _variety(seen) if before else None
    variety = (before, after) if before and after is not None else None
    seen.events.append(
        Descended(losses=losses, rate=own * scale, warmed=bool(rates) and rates[0] < max(rates) / 2, variety=variety)
    )
    if steps > 1:
        seen.covered(f"{len(losses) - 1} optimizer steps on one batch, to see the loss fall.")
    else:
        seen.not_covered("Whether repeated steps bring the loss down: that would be slow for this model and batch.")


def _first_inputs(seen: Observations) -> dict[str, Any]:
    facts = seen.row_facts[0]
    inputs = facts.samples[Basic.ROW][0].inputs
    rows = len(inputs["input_ids"])
    assert facts.profile is not None
    device = facts.profile.device
    return {name: one[:2].to(device) for name, one in inputs.items() if getattr(one, "ndim", 0) and len(one) == rows}


def _variety(seen: Observations) -> float | None:
    """Too high a rate leaves an encoder with the same hidden state for every token of every text."""
    profile = seen.profile
    if profile is None or profile.language_kind is not LossKind.MASKED:
        return None
    with suppress(Exception), torch.no_grad():
        if any(map(seen.loaded.get, profile.base.parameters())):
            ids = _first_inputs(seen)["input_ids"][:, :16]
            states = profile.base.base_model(input_ids=ids)[0].flatten(0, 1).float()
            return float((states - states.mean(0)).norm() / states.norm())
    return None


def try_half_precision(seen: Observations) -> None:
    """Autocast on a GPU gives a linear layer's output in float16. Rounding it so is the same on any machine."""
    profile = seen.profile
    asked = seen.asked
    if not (asked.fp16 or asked.fp16_autocast) or profile is None or seen.step_crashes:
        return
    if seen.options.no_weights:
        seen.not_covered("Whether the activations fit in float16: that depends on the real weights.")
        return
    with suppress(Exception):
        inputs = _first_inputs(seen)
        finite, overflow = _in_half(profile, inputs)
        if finite or _is_finite(profile, inputs):
            seen.events.append(RanInHalf(None if finite else overflow))
            seen.covered("A forward pass within the range of float16.")


def _is_finite(profile: ModelProfile, inputs: dict[str, Any]) -> bool:
    with evaluating(profile.model):
        output = profile.model(**inputs, return_dict=True)
    return all(bool(one.isfinite().all()) for one in output.values() if torch.is_tensor(one))


def _in_half(profile: ModelProfile, inputs: dict[str, Any]) -> tuple[bool, tuple[str, float] | None]:
    overflows = []

    def rounded(name: str, layer: object, given: Any, output: torch.Tensor) -> torch.Tensor:
        if (largest := float(output.abs().max())) > torch.finfo(torch.float16).max:
            overflows.append((name, largest))
        return output.half().to(output.dtype)

    with Hooks() as hooks:
        for name, layer in profile.base.named_modules():
            if isinstance(layer, torch.nn.Linear) or type(layer).__name__ == "Conv1D":
                hooks.enter_context(layer.register_forward_hook(partial(rounded, name)))
        return _is_finite(profile, inputs), next(iter(overflows), None)
