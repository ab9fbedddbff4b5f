"""Keep `scaled_dot_product_attention` on CUDA's flash and memory-efficient kernels, whoever calls it.

Left alone, torch takes the math kernel, whose memory is quadratic, for grouped keys where flash is absent and for odd
head sizes. On Hopper and later it prefers cuDNN, which builds a plan for every new shape.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from batchwright.model.anatomy import compute_dtype
from batchwright.model.patching import swapped

ALIGNMENT = 8
"""The fused kernels read heads and rows of a mask in blocks of this many numbers."""
HALF = (torch.float16, torch.bfloat16)
ANY_FLASH_HEAD = 192
"""Flash takes heads up to this size on every card that has it."""

stock_attention = functional.scaled_dot_product_attention


@contextmanager
def fused_only(*, has_flash: bool) -> Iterator[None]:
    """Backward follows the kernel that forward took, so this need only surround forward and any repeat of it."""
    cudnn = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        with swapped(functional, "scaled_dot_product_attention", partial(_fitted, has_flash)):
            yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(cudnn)


def aligned(states: Tensor) -> Tensor:
    """Zeros at the end of each head change no score."""
    if spare := -states.shape[-1] % ALIGNMENT:
        return functional.pad(states, (0, spare))
    return states if states.stride(-1) == 1 else states.contiguous()


def _fitted(
    has_flash: bool,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    size = value.shape[-1]
    flash = has_flash and attn_mask is None and compute_dtype(value) in HALF
    if enable_gqa and not (flash and query.shape[-1] == size <= ANY_FLASH_HEAD):
        key, value = (states.repeat_interleave(query.shape[-3] // states.shape[-3], -3) for states in (key, value))
        enable_gqa = False
    if attn_mask is not None and attn_mask.stride(-1) != 1:
        attn_mask = attn_mask.clone(memory_format=torch.contiguous_format)
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    states = aligned(query), aligned(key), aligned(value)
    output = stock_attention(*states, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    return output if output.shape[-1] == size else output[..., :size]
