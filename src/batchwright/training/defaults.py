"""Derive what the user left out, by rule, from the model's size and the amount of data.

Nothing here depends on the number of devices, so adding some never changes the result.
"""

import math
from dataclasses import dataclass
from typing import Any

from batchwright.errors import BatchwrightError
from batchwright.options.training import TrainingOptions


@dataclass(frozen=True)
class Rules:
    batch_size: int
    rate_at_100m: float
    """AdamW's peak rate for a model of 100 million parameters."""
    wanted_steps: int
    most_epochs: int


# A generator learns from every answer token, and soon memorises. A head learns one label a row, and needs more steps.
GENERATING = Rules(batch_size=16, rate_at_100m=3.75e-4, wanted_steps=250, most_epochs=5)
LABELLING = Rules(batch_size=32, rate_at_100m=6.5e-5, wanted_steps=1000, most_epochs=10)

SGD_RATE = 1e-2
EVAL_SHARE = 0.05


@dataclass(frozen=True, kw_only=True)
class Workload:
    generates: bool
    parameters: int
    rows: int
    tokens: int
    eval_tokens: int
    """0 where nothing is held out."""


def derive(options: TrainingOptions, workload: Workload) -> dict[str, Any]:
    """Every training option but the precision, by name."""
    rules = GENERATING if workload.generates else LABELLING
    batch_size = options.batch_size or min(rules.batch_size, max(4, workload.rows // 8))
    per_epoch = math.ceil(workload.rows / batch_size)
    steps = options.max_steps or _steps(options.epochs, per_epoch, rules)
    rate, head_rate = _rates(options, workload.parameters, rules)
    keep_best = bool(options.keep_best or options.early_stopping)
    eval_every = _or(options.eval_every, _eval_interval(steps, per_epoch, workload, keep_best))
    _refuse_contradictions(options, workload, keep_best, eval_every)
    return {
        "batch_size": batch_size,
        "max_steps": steps,
        "optimizer": options.optimizer or "adamw",
        "learning_rate": rate,
        "head_learning_rate": _or(options.head_learning_rate, head_rate),
        "schedule": options.schedule or "linear",
        "warmup": _warmup_steps(options.warmup, steps),
        "weight_decay": _or(options.weight_decay, 0.01),
        "max_grad_norm": _or(options.max_grad_norm, 1.0),
        "lora": options.lora,
        "four_bit": bool(options.four_bit),
        "eval_every": eval_every,
        "keep_best": keep_best,
        "early_stopping": options.early_stopping,
    }


def _or(given: Any, default: Any) -> Any:
    return default if given is None else given


def _share_of(share: float, whole: int) -> int:
    return math.ceil(round(share * whole, 6))  # 0.07 * 100 is a little over 7


def _steps(epochs: float | None, per_epoch: int, rules: Rules) -> int:
    if epochs == 0:
        raise BatchwrightError("--epochs cannot be 0.", "Give a number above 0, or run `batchwright evaluate`.")
    epochs = epochs or min(rules.most_epochs, math.ceil(rules.wanted_steps / per_epoch))
    return max(1, _share_of(epochs, per_epoch))


def _rates(options: TrainingOptions, parameters: int, rules: Rules) -> tuple[float, float]:
    """For the body and for a new head. The body's falls with size: 3e-4 at 135M parameters, 1.5e-5 at 7B."""
    if options.learning_rate is not None:
        return options.learning_rate, options.learning_rate
    if options.optimizer == "sgd":
        return SGD_RATE, SGD_RATE
    rate = min(5e-4, max(5e-6, rules.rate_at_100m * (1e8 / parameters) ** 0.75))
    if options.lora:
        rate = min(1e-3, max(1e-4, 10 * rate))
    return float(f"{rate:.1e}"), float(f"{min(3e-3, 15 * rate):.1e}")


def _warmup_steps(warmup: float | None, steps: int) -> int:
    if warmup is None:
        return min(200, steps // 10)
    if warmup >= 1 and warmup != int(warmup):
        raise BatchwrightError(f"--warmup cannot be {warmup}.", "Give a whole number of steps, or a share below 1.")
    return _share_of(warmup, steps) if warmup < 1 else int(warmup)


def _eval_interval(steps: int, per_epoch: int, workload: Workload, chooses: bool) -> int:
    """At most ten evaluations, within EVAL_SHARE of the work. A forward pass costs a third of a training pass."""
    if not workload.eval_tokens:
        return 0
    if chooses:
        return min(per_epoch, math.ceil(steps / 10))
    training_cost = 3 * workload.tokens * steps / per_epoch
    affordable = min(10, int(EVAL_SHARE * training_cost / workload.eval_tokens))
    return math.ceil(steps / affordable) if affordable > 1 else 0


def _refuse_contradictions(options: TrainingOptions, workload: Workload, keep_best: bool, eval_every: int) -> None:
    if options.four_bit and not options.lora:
        raise BatchwrightError("Weights held in 4 bits cannot be trained.", "Add --lora 16, or drop --four-bit.")
    if (keep_best or eval_every) and not workload.eval_tokens:
        raise BatchwrightError(
            "--eval-every, --keep-best and --early-stopping need held-out rows, and there are none.",
            "Give --eval-data, or an --eval-fraction above 0.",
        )
    if keep_best and not eval_every:
        raise BatchwrightError("With --eval-every 0 there is no best step to choose.", "Give a number above 0.")
    if options.early_stopping and options.keep_best is False:
        raise BatchwrightError("--early-stopping always keeps the best weights.", "Drop --no-keep-best.")
