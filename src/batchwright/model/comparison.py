"""Whether two ways of running a model gave the same logits, up to rounding."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

_FP32, _FP16, _BF16 = 1e-4, 2e-2, 8e-2
# In 16 bits, two right results lie about one noise apart. A wrong one is off by about its own size.
_NOISES, _MOST_ALLOWED = 3, 0.3


def rounding(model: Any, precision: str = "fp32") -> float:
    """The relative step between neighbouring numbers in the model's products; 0 where they have all of fp32's bits."""
    stored = {parameter.dtype for parameter in model.parameters()}
    if precision == "bf16" or torch.bfloat16 in stored:
        return torch.finfo(torch.bfloat16).eps
    tf32 = next(model.parameters()).is_cuda and torch.get_float32_matmul_precision() != "highest"
    return torch.finfo(torch.float16).eps if precision == "fp16" or torch.float16 in stored or tf32 else 0.0


@dataclass(frozen=True)
class Comparison:
    allowed: float
    least_size: float = 1e-12
    """Smaller logits are measured against this size."""

    @classmethod
    def in_training(cls, model: Any, precision: str = "fp32") -> "Comparison":
        """What most models keep to. Where a model's own noise can be measured, `widened_by` says more."""
        step = rounding(model, precision)
        return cls(_BF16 if step > torch.finfo(torch.float16).eps else _FP16 if step else _FP32)

    def widened_by(self, noise: float, most: float = _MOST_ALLOWED) -> "Comparison":
        """`noise` is the error between two runs of the plain model that differ by rounding alone."""
        return replace(self, allowed=max(self.allowed, min(_NOISES * noise, most)))

    @classmethod
    def in_use(cls, model: Any) -> "Comparison":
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
