"""RMS norm, rotary positions and MLPs, each replaced whole: fewer passes over memory, and less kept for backward.

A part qualifies by running the very code of Llama's or T5's, so no variant is mistaken for it.
"""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import ACT2FN

from batchwright.model import upstream
from batchwright.model.anatomy import compute_dtype, without_autocast
from batchwright.model.patching import Patches


def fuse_layers(patches: Patches, model: nn.Module) -> None:
    from transformers.models.llama import modeling_llama as llama
    from transformers.models.t5 import modeling_t5 as t5

    norms = (_code(llama.LlamaRMSNorm.forward), _code(t5.T5LayerNorm.forward))
    silu = type(ACT2FN["silu"])
    gated = _code(llama.LlamaMLP.forward)
    plain = _code(t5.T5DenseActDense.forward)
    modules = upstream.all_modules(model)
    for module in modules:
        code = None if "forward" in vars(module) else _code(type(module).forward)
        if code in norms:
            patches.set(module, "forward", partial(_norm, module))
        elif code == gated and type(module.act_fn) is silu:
            patches.set(module, "forward", partial(_gated_mlp, module))
        elif code == plain:
            patches.wrap(module, "forward", partial(_plain_mlp, module))
    for source in {sys.modules.get(type(module).__module__) for module in modules}:
        if _rotation_code(source) == _rotation_code(llama) is not None:
            patches.wrap(source, "apply_rotary_pos_emb", _rotate)


def _code(function: object) -> Any:
    code = getattr(function, "__code__", None)
    return code and (code.co_code, code.co_names, code.co_consts)


def _rotation_code(source: object) -> Any:
    names = vars(source) if source else {}
    rotate = names.get("apply_rotary_pos_emb")
    if isinstance(rotate, nn.Module):  # the kernels package makes a layer of it
        rotate = inspect.getclosurevars(type(rotate).forward).nonlocals.get("func")
    return _code(rotate) and (_code(rotate), _code(names.get("rotate_half")))


def _norm(module: nn.Module, hidden_states: Tensor) -> Any:
    if not {hidden_states.dtype, module.weight.dtype} <= {torch.float32, torch.bfloat16}:
        return type(module).forward(module, hidden_states)
    return _RmsNorm.apply(hidden_states, module.weight, module.variance_epsilon)


def _gated_mlp(module: Any, x: Tensor) -> Any:
    return module.down_proj(_SiluGate.apply(module.gate_proj(x), module.up_proj(x)))


def _plain_mlp(module: Any, stock: Callable[[Tensor], Tensor], hidden_states: Tensor) -> Any:
    """T5's own widens its largest activation to the weights' type, which autocast then undoes."""
    if not torch.is_autocast_enabled("cpu"):
        return stock(hidden_states)
    return module.wo(module.dropout(module.act(module.wi(hidden_states))))


def _rotate(
    stock: Callable[..., object], q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *more: object, **how: object
) -> Any:
    if more or how or not q.is_cpu or cos.requires_grad or not q.shape[-1] == k.shape[-1] == cos.shape[-1]:
        return stock(q, k, cos, sin, *more, **how)
    return tuple(_Rotation.apply(states, *(t.unsqueeze(1).to(states.dtype) for t in (cos, sin))) for states in (q, k))


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        first, second = sin.chunk(2, -1)
        return _mixed(states, cos, -first, second)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        first, second = sin.chunk(2, -1)
        return _mixed(grad_output, cos, second, -first), None, None


def _mixed(states: Tensor, own: Tensor, *of_the_other_half: Tensor) -> Tensor:
    result = states * own
    for half, other, share in zip(result.chunk(2, -1), states.chunk(2, -1)[::-1], of_the_other_half, strict=True):
        half.addcmul_(other, share)
    return result


class _RmsNorm(torch.autograd.Function):
    """The result is in the type of the products that read it, so that none of them makes a copy of its own."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        exact = states.float()
        scale = torch.linalg.vector_norm(exact, dim=-1, keepdim=True).square_().div_(len(weight)).add_(epsilon).rsqrt_()
        ctx.save_for_backward(states, weight, scale)
        return torch.mul(exact, scale).mul_(weight).to(compute_dtype(weight))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor | None, None]:
        states, weight, scale = (tensor.float() for tensor in ctx.saved_tensors)
        normed = states * scale
        grad_output = grad_output.float()
        product = (grad_output * normed).reshape(-1, len(weight))
        with without_autocast(states.device):
            along = (product @ weight).view_as(scale).div_(-len(weight))
        for_states = normed.mul_(along).addcmul_(grad_output, weight).mul_(scale)
        return for_states, product.sum(0) if ctx.needs_input_grad[1] else None, None


class _SiluGate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return functional.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        return torch.ops.aten.silu_backward(grad_output, gate).mul_(up), functional.silu(gate).mul_(grad_output)
