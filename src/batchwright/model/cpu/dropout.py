"""Dropout with masks drawn in bulk. torch draws them one value at a time, on one thread.

Each mask is seeded from torch's generator, so seeding, checkpoints and recomputation treat it like torch's own.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor


def keep_mask(shape: torch.Size, probability: float) -> Tensor:
    """uint8: 0 with that probability, else 1."""
    count = math.prod(shape)
    bits = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw((count + 1) // 2).view(np.uint32)[:count]
    return torch.from_numpy((bits >= np.uint32(probability * 2**32)).view(np.uint8)).view(shape)


class Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, probability: float) -> Tensor:
        keep = keep_mask(values.shape, probability)
        ctx.save_for_backward(keep)
        ctx.scale = 1 / (1 - probability)
        return keep.to(values.dtype).mul_(ctx.scale).mul_(values)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        (keep,) = ctx.saved_tensors
        return keep.to(upstream.dtype).mul_(ctx.scale).mul_(upstream), None
