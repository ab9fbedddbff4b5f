"""RMS norm and the gated MLP, with fewer passes over memory and less kept for backward."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import ACT2FN

from batchwright.modeling.patching import Patches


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
