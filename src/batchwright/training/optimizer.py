"""The optimizer, its learning rate at each step, and the loss scale for fp16."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from batchwright.training.run import Settings

ADAM_BETAS = (0.9, 0.999)
ADAM_EPSILON = 1e-8


def build_optimizer(
    parameters: Mapping[str, torch.nn.Parameter], new: Collection[str], decayed: Collection[str], settings: Settings
) -> torch.optim.Optimizer:
    """`new` names a new head's parameters. Each group keeps its rate under "peak"."""
    members: dict[tuple[float, float], list[torch.nn.Parameter]] = {}
    for name, parameter in parameters.items():
        peak = settings.head_learning_rate if name in new else settings.learning_rate
        members.setdefault((peak, settings.weight_decay if name in decayed else 0.0), []).append(parameter)
    groups = [
        {"params": params, "lr": peak, "peak": peak, "weight_decay": decay} for (peak, decay), params in members.items()
    ]
    if settings.optimizer == "sgd":
        return torch.optim.SGD(groups)
    if settings.optimizer == "adafactor":
        from transformers.optimization import Adafactor

        optimizer: torch.optim.Optimizer = Adafactor(
            groups, lr=settings.learning_rate, scale_parameter=False, relative_step=False
        )
        return optimizer
    return torch.optim.AdamW(groups, betas=ADAM_BETAS, eps=ADAM_EPSILON, fused=True)


def rate_factor(step: int, settings: Settings) -> float:
    """The share of the peak rate at `step`, from 1. It is never 0, so no step is wasted."""
    if step <= settings.warmup:
        return step / settings.warmup
    done = (step - 1 - settings.warmup) / (settings.max_steps - settings.warmup)
    return {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[settings.schedule]


@dataclass
class LossScale:
    """Lifts fp16 gradients clear of underflow. A step that overflows is redone at half the scale, never skipped."""

    value: float = 2.0**14
    steady_steps: int = 0

    def lower(self) -> bool:
        """False where the scale is already too low to be the cause."""
        self.value = self.value / 2
        self.steady_steps = 0
        return self.value >= 2.0**-4

    def note_success(self) -> None:
        self.steady_steps += 1
        if self.steady_steps == 1000:
            self.value = self.value * 2
            self.steady_steps = 0

    def to_json(self) -> dict[str, float]:
        return {"value": self.value, "steady_steps": self.steady_steps}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "LossScale":
        return cls(stored["value"], stored["steady_steps"])
