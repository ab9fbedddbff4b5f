"""A stack's repeated blocks through one compiled function, with the number of tokens left open.

Only a block's `forward` is compiled, so the hooks by which an engine gathers its weights stay outside. Before a block
first runs compiled, it is run both ways on that pass's inputs, and its parameters' gradients must agree. That trial
adds to no `grad`, so no engine notices it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from batchwright.errors import brief
from batchwright.model import upstream
from batchwright.model.anatomy import compute_dtype, without_autocast
from batchwright.model.comparison import Gradient, gradient_mismatch, rounding_of
from batchwright.model.device.device_memory import is_out_of_memory
from batchwright.model.fast.compiler import Compiled, Compiler
from batchwright.model.fast.linears import on_spare_gradients
from batchwright.model.inspection import jitter
from batchwright.model.patching import apart_from_the_pass, without_dropout

BlockFunction = Callable[..., object]


def plain_forward(block: nn.Module, /, *args: object, **kwargs: object) -> object:
    return type(block).forward(block, *args, **kwargs)


class CompiledBlocks:
    def __init__(self, compiler: Compiler) -> None:
        self._compiler = compiler
        self._compiled = Compiled(plain_forward, compiler)
        self._tried: set[nn.Module] = set()

    def function_for(self, block: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> BlockFunction:
        """The block's forward for this call, and for its repeat under gradient checkpointing."""
        if block not in self._tried and torch.is_grad_enabled() and self._compiler.failure is None:
            self._tried.add(block)
            if reason := self._mismatch(block, args, kwargs):
                self._compiler.give_up(reason)
        is_granted = block in self._tried and self._compiler.failure is None
        return partial(self._run if is_granted else plain_forward, block)

    def _run(self, block: nn.Module, /, *args: Any, **kwargs: Any) -> object:
        states, *rest = args
        if torch.is_grad_enabled() and not states.requires_grad:
            # Over frozen embeddings, the first block would be a variant of its own.
            states = states.detach().requires_grad_()
        for tensor in upstream.tensors_in((states, rest, kwargs)):
            upstream.leave_open(tensor, range(tensor.ndim))
        return self._compiled(block, states, *rest, **kwargs)

    def _mismatch(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, object]) -> str | None:
        gradient = partial(_gradient, block, args, kwargs)
        try:
            step = rounding_of(compute_dtype(args[0]), args[0].device)
            with apart_from_the_pass(), without_dropout(block):
                disturb = partial(jitter, size=step / 2, generator=torch.Generator().manual_seed(0))
                noisy = partial(gradient, plain_forward, disturb)
                return gradient_mismatch(gradient(self._run), gradient(plain_forward), noisy, step)
        except Exception as error:  # an architecture that nobody foresaw can fail in any way
            if is_out_of_memory(error):
                self._tried.remove(block)
                raise
            return f"a block failed ({brief(error)})"


def _gradient(
    block: nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    forward: BlockFunction,
    disturb: Callable[[Tensor], Tensor] = Tensor.clone,
) -> Gradient:
    """The block's output, and its inputs' and parameters' gradients for a fixed direction of that output."""
    (states, *rest), kwargs = upstream.map_tensors(_cut_off, (args, kwargs))
    states = disturb(states.detach()).requires_grad_()
    leaves = {"input": states} | {name: weight for name, weight in block.named_parameters() if weight.requires_grad}
    with on_spare_gradients(leaves.values()):
        output = upstream.tensors_in(forward(block, states, *rest, **kwargs))[0]
        direction = torch.arange(output.numel(), device=output.device).remainder(1021).square().cos().view(output.shape)
        with without_autocast(output.device):
            found = torch.autograd.grad(output, [*leaves.values()], direction.to(output.dtype), materialize_grads=True)
        pairs = zip(leaves.items(), found, strict=True)
        whole = {name: part if leaf.grad is None else part + leaf.grad for (name, leaf), part in pairs}
    return {"output": output.detach(), **whole}


def _cut_off(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_() if tensor.requires_grad else tensor
