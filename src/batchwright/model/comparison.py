"""Whether two ways of running a model gave the same logits or gradients, up to rounding."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from batchwright.model.device.hardware import DTYPES

if TYPE_CHECKING:
    from batchwright.model_types import Model

Gradient = dict[str, Tensor]

GRADIENT_IN_FP32 = 1e-2
"""One ReLU that rounding tips over changes a gradient by far more than it does the logits."""
NOISE_DRAWS = 3
_FP32 = 1e-4
_FP16 = 2e-2
_BF16 = 8e-2
# In 16 bits, two right results lie about one noise apart. A wrong one is off by about its own size.
_NOISES = 3
_MOST_ALLOWED = 0.3
_LEAST_ROUNDINGS = 4
_MOST_IN_A_GRADIENT = 0.9
"""A deep model's worst gradient can be mostly noise in bf16. One that is missing is off by 1."""


def rounding(model: Model, precision: str = "fp32") -> float:
    """The relative step between neighbouring numbers in the model's products; 0 where they have all of fp32's bits."""
    device = next(model.parameters()).device
    stored = {parameter.dtype for parameter in model.parameters()}
    return max(rounding_of(dtype, device) for dtype in (*stored, DTYPES[precision]))


def rounding_of(dtype: torch.dtype, device: torch.device) -> float:
    """The same for products in that type."""
    if dtype in (torch.bfloat16, torch.float16):
        return torch.finfo(dtype).eps
    return torch.finfo(torch.float16).eps if device.type == "cuda" and _uses_tf32() else 0.0


def _uses_tf32() -> bool:
    """torch 2.9 added a second switch for it. Once that one is set, reading the first raises an error."""
    precision = getattr(torch.backends.cuda.matmul, "fp32_precision", None)
    return bool(torch.backends.cuda.matmul.allow_tf32) if precision is None else bool(precision == "tf32")


@dataclass(frozen=True)
class Comparison:
    allowed: float
    least_size: float = 1e-12
    """Smaller logits are measured against this size."""

    @classmethod
    def in_training(cls, model: Model, precision: str = "fp32") -> Comparison:
        """What most models keep to. Where a model's own noise can be measured, `widened_by` says more."""
        step = rounding(model, precision)
        return cls(_BF16 if step > torch.finfo(torch.float16).eps else _FP16 if step else _FP32)

    def widened_by(self, noise: float, most: float = _MOST_ALLOWED) -> Comparison:
        """`noise` is the error between two runs of the plain model that differ by rounding alone."""
        return replace(self, allowed=max(self.allowed, min(_NOISES * noise, most)))

    @classmethod
    def in_use(cls, model: Model) -> Comparison:
        """4-bit kernels change with the batch's size, and a lone row's one score may lie near 0."""
        allowed = cls.in_training(model).allowed
        return cls(max(allowed, _FP16) if getattr(model, "is_quantized", False) else allowed, least_size=1e-2)

    def error(self, found: Tensor, expected: Tensor) -> float:
        """The worst row's error against the typical row's size, so that one leaking position is enough."""
        found, expected = found.float(), expected.float().to(found.device)
        size = expected.square().sum(-1).mean().sqrt().clamp(min=self.least_size)
        return float((found - expected).norm(dim=-1).max() / size)

    def agree(self, found: Tensor, expected: Tensor) -> bool:
        return self.error(found, expected) <= self.allowed


def worst_error(found: Gradient, truth: Gradient) -> float:
    """The error of the worst tensor as a share of it, so that a fault in a small one is not lost among the rest.

    A tensor that is far below the usual, as the gradient of a key's bias is, is measured against a tenth of the usual.
    """
    lengths = torch.stack([tensor.float().norm() for tensor in truth.values()])
    roots = lengths.new_tensor([tensor.numel() ** 0.5 for tensor in truth.values()])
    usual = (lengths / roots)[lengths > 0].median().nan_to_num(1.0)
    errors = torch.stack([(found[name].float() - tensor).norm() for name, tensor in truth.items()])
    return float((errors / lengths.maximum(0.1 * usual * roots)).max())


def gradient_mismatch(
    found: Gradient,
    expected: Gradient,
    noisy: Callable[[], Gradient],
    step: float,
    agree: Callable[[bool], bool] = bool,
) -> str | None:
    """How `found` differs by more than rounding, whose relative `step` is given, or None.

    Each call of `noisy` gives `expected` with other rounding. `agree` gives the AND of all ranks' answers.
    """
    comparison = Comparison(max(GRADIENT_IN_FP32, _LEAST_ROUNDINGS * step))
    error = worst_error(found, expected)
    draws = NOISE_DRAWS if step else 0
    while not agree(error <= comparison.allowed):
        if not draws:
            return f"a gradient differs by {error:.1e} (allowed: {comparison.allowed:.0e})"
        comparison = comparison.widened_by(worst_error(noisy(), expected), most=_MOST_IN_A_GRADIENT)
        draws -= 1
    return None
