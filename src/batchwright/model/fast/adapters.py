"""A LoRA layer as products alone.

PEFT writes the frozen layer's output and the adapter's, scales one and adds them, and autograd does the like with the
input's two gradients. Each is a pass over memory as wide as the layer. Here the scale goes onto the adapter's few inner
numbers, and the frozen product adds itself to the adapter's as it is written.

Shapes: T tokens, I inputs, O outputs, R the rank.
"""

import sys
from collections.abc import Callable, Iterable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from batchwright.model.anatomy import compute_dtype

_OPERATOR = "batchwright::two_products"


def fused_forwards(layers: Iterable[nn.Module]) -> list[tuple[nn.Module, Callable[..., Tensor]]]:
    """Each plain LoRA layer, with a forward for it. The compiler would tell each layer's `partial` from the next."""
    if "peft" not in sys.modules:  # then there is none, and importing it is slow
        return []
    from peft.tuners.lora import Linear

    return [(layer, MethodType(_forward, layer)) for layer in layers if type(layer) is Linear and _is_plain(layer)]


def _is_plain(layer: Any) -> bool:
    """One adapter with no dropout, bias or variant such as DoRA, over a linear layer that nobody has changed."""
    return (
        type(layer.base_layer) is nn.Linear
        and [type(dropout) for dropout in layer.lora_dropout.values()] == [nn.Identity]
        and all(second.bias is None for second in layer.lora_B.values())
        and not layer.lora_variant
        and not any("forward" in vars(part) for part in layer.modules())
    )


def _forward(layer: Any, inputs: Tensor) -> Tensor:
    adapter, *others = layer.lora_A.keys()
    frozen = layer.base_layer
    dtype = compute_dtype(frozen.weight)
    is_on = layer.active_adapters == [adapter] and not (others or layer.disable_adapters or layer.merged)
    is_frozen = not (frozen.weight.requires_grad or (frozen.bias is not None and frozen.bias.requires_grad))
    if not (is_on and is_frozen and compute_dtype(layer.lora_A[adapter].weight) == dtype):
        stock: Tensor = type(layer).forward(layer, inputs)
        return stock
    tensors = inputs.flatten(0, -2), frozen.weight, layer.lora_A[adapter].weight, layer.lora_B[adapter].weight
    bias = None if frozen.bias is None else frozen.bias.to(dtype)
    output: Tensor = _Adapted.apply(*(tensor.to(dtype) for tensor in tensors), bias, layer.scaling[adapter])
    return output.view(*inputs.shape[:-1], -1)


class _Adapted(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, frozen: Tensor, first: Tensor, second: Tensor, bias: Tensor | None, scale: float
    ) -> Any:
        """[T, I], [O, I], [R, I] and [O, R], to [T, O]."""
        inner = rows @ first.T * scale
        ctx.save_for_backward(rows, frozen, first, second, inner)
        ctx.scale = scale
        return torch.ops.batchwright.two_products(inner, second, rows, frozen, bias)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        rows, frozen, first, second, inner = ctx.saved_tensors
        grad_inner = grad_output @ second * ctx.scale
        grad_rows = None
        if ctx.needs_input_grad[0]:
            grad_rows = torch.ops.batchwright.two_products(grad_inner, first.T, grad_output, frozen.T, None)
        return grad_rows, None, grad_inner.T @ rows, grad_output.T @ inner, None, None


def _two_products(inner: Tensor, narrow: Tensor, rows: Tensor, wide: Tensor, bias: Tensor | None) -> Tensor:
    return functional.linear(inner, narrow, bias).addmm_(rows, wide.T)


# An operator, since the compiler would take the sum apart again. `custom_op` would cost more than both launches do.
torch.library.define(_OPERATOR, "(Tensor inner, Tensor narrow, Tensor rows, Tensor wide, Tensor? bias) -> Tensor")
torch.library.impl(_OPERATOR, "default", _two_products)
torch.library.register_fake(_OPERATOR, lambda inner, narrow, *_: inner.new_empty(inner.shape[0], narrow.shape[0]))
