"""Send a model's calls to the CPU kernels here, without knowing its architecture."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from batchwright.modeling.cpu.attention import Attention
from batchwright.modeling.cpu.dropout import Dropout
from batchwright.modeling.cpu.layers import fuse_layers
from batchwright.modeling.cpu.products import Linear, prefers_onednn, suits_onednn
from batchwright.modeling.patching import Patches

# With fewer queries than this, torch's fused kernel wins wherever it applies.
_FEWEST_QUERIES = 320


def use_cpu_kernels(patches: Patches, model: torch.nn.Module, device: torch.device) -> None:
    if device.type == "cpu" and not torch.is_autocast_enabled("cpu"):
        fuse_layers(patches, model)
        patches.enter(_Kernels)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    return Linear.apply(input, weight, bias) if suits_onednn(input, weight) else functional.linear(input, weight, bias)


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    if training and 0 < p < 1 and not inplace and input.is_cpu:
        return Dropout.apply(input, p)
    return functional.dropout(input, p, training, inplace)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    unfused = dropout_p > 0 or (attn_mask is not None and attn_mask.requires_grad)
    faster = unfused or (prefers_onednn() and query.shape[-2] >= _FEWEST_QUERIES)
    ordinary = query.ndim == 4 and len(query) == len(key) and (attn_mask is None or attn_mask.ndim == 4)
    square = not is_causal or query.shape[-2] == key.shape[-2]
    if not (faster and ordinary and square and query.is_cpu and query.dtype == torch.float32 and dropout_p < 1):
        return functional.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, torch.finfo(query.dtype).min)
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    return Attention.apply(query, key, value, attn_mask, is_causal, dropout_p, scale)


_REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    functional.linear: _linear,
    functional.dropout: _dropout,
    functional.scaled_dot_product_attention: _attention,
}


class _Kernels(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return _REPLACEMENTS.get(func, func)(*args, **kwargs or {})
