"""The loss that keeps a mixture's experts evenly used, over a whole step.

It is the number of experts times the sum, over experts, of the share of choices that fell on one times its mean
probability. The shares have no gradient. So once they are known for the step, each pass adds its own tokens' part.

Shapes: E experts; N positions that a pass computes.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from batchwright.batching.layouts import MicroBatch
from batchwright.errors import BatchwrightError
from batchwright.model.anatomy import on_device, without_adapter

if TYPE_CHECKING:
    from batchwright.model_types import Model

ROUTER_LOGITS = "output_router_logits"
_COEFFICIENTS = ("router_aux_loss_coef", "aux_loss_coef")


@dataclass(frozen=True)
class Balancing:
    coefficient: float
    experts_per_token: int

    @classmethod
    def of(cls, model: Model) -> Balancing | None:
        """None unless transformers would add such a loss, which it does where the config asks for router logits."""
        model = without_adapter(model)
        config = model.config.get_text_config()

        def setting(*names: str) -> Any:
            return next((value for owner in (model, config) for name in names if (value := getattr(owner, name, 0))), 0)

        if not (getattr(config, ROUTER_LOGITS, False) and setting(*_COEFFICIENTS)):
            return None
        balancing = cls(setting(*_COEFFICIENTS), setting("num_experts_per_tok"))
        own = getattr(sys.modules[type(model).__module__], "load_balancing_loss_func", None)
        if own is None or not balancing.experts_per_token or not balancing.matches(own):
            raise BatchwrightError(
                f"The config of this {config.model_type} model asks for a balancing loss of an unknown kind.",
                f'To train without it, set "{ROUTER_LOGITS}" to false in the model\'s config.json.',
            )
        return balancing

    def usage(self, router_logits: Sequence[Tensor], holders: Tensor) -> tuple[Tensor, Tensor]:
        """[E] each, as a mean over the layers: how often each expert was chosen, and its summed probability.

        `router_logits` has [N, E] for each layer. `holders` [N] counts the examples that hold each position.
        """
        probabilities = torch.stack([logits.view(len(holders), -1) for logits in router_logits]).softmax(-1).float()
        chosen = probabilities.topk(self.experts_per_token).indices
        choices = torch.zeros_like(probabilities).scatter_(-1, chosen, 1.0)
        return (choices * holders[:, None]).sum(1).mean(0), (probabilities * holders[:, None]).sum(1).mean(0)

    def loss(self, choices: Tensor, probabilities: Tensor, tokens: int) -> Tensor:
        """The part of `probabilities` in a step that has these `choices` and so many tokens."""
        return self.coefficient * len(choices) * ((choices / tokens) * (probabilities / tokens)).sum()

    def matches(self, own: Callable[..., Tensor]) -> bool:
        """Whether the model's own function gives this loss."""
        experts = self.experts_per_token + 3
        logits = torch.randn(2, 7, experts, generator=torch.Generator().manual_seed(0), device="cpu")
        with suppress(Exception):  # another kind of loss may take other arguments
            expected = self.coefficient * own(tuple(logits), experts, self.experts_per_token)
            return bool(torch.isclose(self.loss(*self.usage(list(logits), logits.new_ones(7)), 7), expected))
        return False


def holders(batch: MicroBatch, device: torch.device) -> Tensor:
    """[N] For each position that the pass computes, the number of examples that hold it."""
    if batch.stream is None:
        return on_device(batch.inputs["attention_mask"].ravel(), device)
    slots = batch.stream.slots
    return on_device(np.bincount(slots[slots >= 0], minlength=len(batch.stream)), device)
