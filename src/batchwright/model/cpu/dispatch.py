"""Send a model's calls to the CPU kernels, without knowing its architecture."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from batchwright.model.anatomy import compute_dtype
from batchwright.model.cpu.attention import Attention
from batchwright.model.cpu.dropout import Dropout
from batchwright.model.cpu.layers import fuse_layers
from batchwright.model.cpu.products import Linear, prefers_onednn, suits_onednn
from batchwright.model.device.hardware import cpu_has_bf16
from batchwright.model.patching import Patches

_Stock = Callable[..., Tensor]

# In fp32, with fewer queries than this, torch's fused kernel wins wherever it applies.
_FEWEST_QUERIES = 320


def use_cpu_kernels(patches: Patches, model: torch.nn.Module, device: torch.device) -> None:
    if device.type == "cpu":
        fuse_layers(patches, model)
        patches.wrap(functional, "linear", _linear_call)
        patches.wrap(functional, "dropout", _dropout_call)
        patches.wrap(functional, "scaled_dot_product_attention", _attention_call)


def _linear_call(stock: _Stock, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return Linear.apply(input, weight, bias) if suits_onednn(input, weight) else stock(input, weight, bias)


def _dropout_call(stock: _Stock, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> object:
    if training and 0 < p < 1 and not inplace and input.is_cpu:
        return Dropout.apply(input, p)
    return stock(input, p, training, inplace)


def _attention_call(
    stock: _Stock,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> object:
    unfused = dropout_p > 0 or (attn_mask is not None and attn_mask.requires_grad)
    dtype = compute_dtype(value)
    if dtype == torch.bfloat16:  # the fused kernel's forward is fast, and its backward is not
        faster = unfused or (cpu_has_bf16() and torch.is_grad_enabled() and query.requires_grad)
    else:
        faster = dtype == torch.float32 and (unfused or (prefers_onednn() and query.shape[-2] >= _FEWEST_QUERIES))
    ordinary = query.ndim == 4 and len(query) == len(key) and (attn_mask is None or attn_mask.ndim == 4)
    square = not is_causal or query.shape[-2] == key.shape[-2]
    if not (faster and ordinary and square and query.is_cpu and dropout_p < 1):
        return stock(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, torch.finfo(torch.float32).min)
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    return Attention.apply(query, key, value.to(dtype), attn_mask, is_causal, dropout_p, scale)
