"""Dropout with masks drawn in bulk. torch draws them one value at a time, on one thread.

Each mask is seeded from torch's generator, so seeding, checkpoints and recomputation treat it like torch's own.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor


def keep_mask(values: Tensor, probability: float) -> Tensor:
    """uint8: 0 with that probability, else 1. For 16-bit values 16 random bits are fine enough, and twice as fast."""
    count = values.numel()
    size = min(4, values.itemsize)
    drawn = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw(-(-count * size // 8)).view(f"u{size}")[:count]
    return torch.from_numpy((drawn >= int(probability * 256**size)).view(np.uint8)).view(values.shape)


class Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, probability: float) -> Tensor:
        keep = keep_mask(values, probability)
        ctx.save_for_backward(keep)
        ctx.scale = 1 / (1 - probability)
        return _kept(values, keep, ctx.scale)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        (keep,) = ctx.saved_tensors
        return _kept(grad_output, keep, ctx.scale), None


def _kept(values: Tensor, keep: Tensor, scale: float) -> Tensor:
    """The scale goes in last: rounded to 16 bits by itself, it would bias every value alike."""
    kept = keep.to(values.dtype)
    return torch.addcmul(values.new_zeros(()), kept, values, value=scale, out=kept)
