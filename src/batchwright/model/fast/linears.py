"""A linear layer that adds its weight's gradient straight to `grad`, in the product that computes it.

Autograd would write that gradient in 16 bits, widen it, and add it: three passes over memory for each weight, which
take no less time for a short pass than for a long one. No hook on the weight sees such a gradient, nor does an engine.

Shapes: T tokens, I inputs, O outputs.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from batchwright.model import upstream
from batchwright.model.anatomy import compute_dtype

_OPERATOR = "batchwright::add_product_"


def takes_gradient_in_place(weight: Tensor) -> bool:
    """A hook on the weight, such as one that freezes some rows, must see all of its gradient."""
    return weight.is_leaf and weight.requires_grad and weight.dtype == torch.float32 and not upstream.has_hooks(weight)


def accumulating_forwards(layers: Iterable[nn.Module]) -> list[tuple[nn.Module, Callable[..., Tensor]]]:
    """Each plain linear layer that trains, with a forward for it."""
    plain = (layer for layer in layers if type(layer) is nn.Linear and "forward" not in vars(layer))
    return [(layer, MethodType(_forward, layer)) for layer in plain if takes_gradient_in_place(layer.weight)]


@contextmanager
def on_spare_gradients(weights: Iterable[Tensor]) -> Iterator[None]:
    """For a trial. Each `grad` that exists is set aside, and zeros take its place."""
    own = {weight: weight.grad for weight in weights if weight.grad is not None}
    try:
        for weight, gradient in own.items():
            weight.grad = torch.zeros_like(gradient)
        yield
    finally:
        for weight, gradient in own.items():
            weight.grad = gradient


def _forward(layer: nn.Linear, inputs: Tensor) -> Tensor:
    if not torch.is_grad_enabled() or layer.weight.grad is None:
        return functional.linear(inputs, layer.weight, layer.bias)
    dtype = compute_dtype(layer.weight)
    bias = None if layer.bias is None else layer.bias.to(dtype)
    output: Tensor = _Accumulating.apply(inputs.flatten(0, -2).to(dtype), layer.weight, bias, layer.weight.grad)
    return output.view(*inputs.shape[:-1], -1)


class _Accumulating(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None, total: Tensor) -> Tensor:
        """[T, I] and [O, I], to [T, O]."""
        working = weight.to(rows.dtype)
        ctx.save_for_backward(rows, working)
        ctx.total = total  # not saved, since a layer that runs twice changes it in between
        return functional.linear(rows, working, bias)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        rows, working = ctx.saved_tensors
        torch.ops.batchwright.add_product_(ctx.total, grad_output.T, rows)
        grad_rows = grad_output @ working if ctx.needs_input_grad[0] else None
        return grad_rows, None, grad_output.sum(0) if ctx.needs_input_grad[2] else None, None


def _add_product_(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total += left @ right`"""
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    elif _widens_as_it_adds(left.device, left.dtype):
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total.add_(left @ right)


@cache
def _widens_as_it_adds(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether a 16-bit product can be added to fp32 as it is written. CUDA can, though not in the oldest torch."""
    narrow = torch.zeros(8, 8, dtype=dtype, device=device)
    total = narrow.float()
    try:
        torch.addmm(total, narrow, narrow, out_dtype=total.dtype, out=total)
    except RuntimeError:
        return False
    return True


torch.library.define(_OPERATOR, "(Tensor(a!) total, Tensor left, Tensor right) -> ()")
torch.library.impl(_OPERATOR, "default", _add_product_)
torch.library.register_fake(_OPERATOR, lambda *_: None)
