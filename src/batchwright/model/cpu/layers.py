"""Send a model's calls to the CPU kernels, without knowing its architecture.

RMS norm and the gated MLP are replaced whole, for fewer passes over memory and less kept for backward.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers.activations import ACT2FN

from batchwright.model.cpu.attention import Attention
from batchwright.model.cpu.dropout import Dropout
from batchwright.model.cpu.products import Linear, prefers_onednn, suits_onednn
from batchwright.model.patching import Patches

# With fewer queries than this, torch's fused kernel wins wherever it applies.
_FEWEST_QUERIES = 320


def use_cpu_kernels(patches: Patches, model: torch.nn.Module, device: torch.device) -> None:
    if device.type == "cpu" and not torch.is_autocast_enabled("cpu"):
        fuse_layers(patches, model)
        patches.enter(_CpuKernels)


def _linear_call(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    return Linear.apply(input, weight, bias) if suits_onednn(input, weight) else functional.linear(input, weight, bias)


def _dropout_call(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    if training and 0 < p < 1 and not inplace and input.is_cpu:
        return Dropout.apply(input, p)
    return functional.dropout(input, p, training, inplace)


def _attention_call(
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
    functional.linear: _linear_call,
    functional.dropout: _dropout_call,
    functional.scaled_dot_product_attention: _attention_call,
}


class _CpuKernels(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return _REPLACEMENTS.get(func, func)(*args, **kwargs or {})


def fuse_layers(patches: Patches, model: nn.Module) -> None:
    """A layer qualifies by running the very code of Llama's or T5's, so no variant is mistaken for it."""
    from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm
    from transformers.models.t5.modeling_t5 import T5LayerNorm

    norms, mlp, silu = (_code(LlamaRMSNorm), _code(T5LayerNorm)), _code(LlamaMLP), type(ACT2FN["silu"])
    for module in model.modules():
        code = None if "forward" in vars(module) else _code(type(module))
        if code in norms:
            patches.set(module, "forward", partial(_norm, module))
        elif code == mlp and type(module.act_fn) is silu:
            patches.set(module, "forward", partial(_gated_mlp, module))


def _code(layer: Any) -> Any:
    code = layer.forward.__code__
    return code.co_code, code.co_names, code.co_consts


def _norm(module: Any, hidden_states: Tensor) -> Any:
    if not hidden_states.dtype == module.weight.dtype == torch.float32:
        return type(module).forward(module, hidden_states)
    return _RmsNorm.apply(hidden_states, module.weight, module.variance_epsilon)


def _gated_mlp(module: Any, x: Tensor) -> Any:
    return module.down_proj(_SiluGate.apply(module.gate_proj(x), module.up_proj(x)))


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        scale = states.square().mean(-1, keepdim=True).add_(epsilon).rsqrt_()
        ctx.save_for_backward(states, weight, scale)
        return (states * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor | None, None]:
        states, weight, scale = ctx.saved_tensors
        normed = states * scale
        product = (upstream * normed).reshape(-1, len(weight))
        along = (product @ weight).view_as(scale).div_(-len(weight))
        for_states = normed.mul_(along).addcmul_(upstream, weight).mul_(scale)
        return for_states, product.sum(0) if ctx.needs_input_grad[1] else None, None


class _SiluGate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return functional.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        return torch.ops.aten.silu_backward(upstream, gate).mul_(up), functional.silu(gate).mul_(upstream)
