"""What an attention kernel is asked, and how one whose backward fails gives way.

Shapes: H query heads, T tokens, D head size. Keys and values may have fewer heads than queries.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from batchwright.model.anatomy import compute_dtype
from batchwright.model.masks import Reach, StreamMask


@dataclass(frozen=True)
class AttentionCall:
    """All that one layer gives its attention, but for the queries, keys and values."""

    module: Any
    mask: StreamMask
    causal: bool
    by_distance: Tensor | None
    """A relative bias [1, H, 1, 2 * longest - 1]."""
    options: dict[str, Any]
    """The keywords of transformers' attention interface."""

    @property
    def dropout(self) -> float:
        return self.options.get("dropout") or 0.0

    @property
    def reach(self) -> Reach | None:
        """None where the model's rule is no band around the query."""
        return Reach(None, 0 if self.causal else None) if self.mask.plain else self.mask.window

    def scale(self, query: Tensor) -> float:
        scaling = self.options.get("scaling")
        return float(query.shape[-1] ** -0.5 if scaling is None else scaling)


class AttentionKernel:
    name: str

    def serves(self, call: AttentionCall, query: Tensor, key: Tensor, value: Tensor) -> bool:
        """Whether the call meets the kernel's conditions. If not, it goes to the back end's next kernel."""
        return True

    def attend(self, call: AttentionCall, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """[1, H, T, D] each, to [1, T, H, D]."""
        raise NotImplementedError


class GuardedKernel(AttentionKernel):
    """Has a backward of its own. If that fails, the safe kernel gives the gradient, and no rank repeats its step."""

    def attend(self, call: AttentionCall, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return torch.as_tensor(_Guarded.apply(self, call, query, key, value))

    def forward(self, call: AttentionCall, states: Sequence[Tensor]) -> tuple[Tensor, Sequence[Tensor]]:
        """The result, and what to keep for `backward` beside `states`, which are the query, key and value."""
        raise NotImplementedError

    def backward(
        self, call: AttentionCall, states: Sequence[Tensor], kept: Sequence[Tensor], for_output: Tensor
    ) -> Sequence[Tensor]:
        raise NotImplementedError


class _Guarded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: GuardedKernel, call: AttentionCall, *states: Tensor) -> Tensor:
        dtype = compute_dtype(states[2])  # under autocast, RoPE leaves queries and keys in fp32
        states = tuple(tensor.to(dtype) for tensor in states)
        output, kept = kernel.forward(call, states)
        ctx.kernel, ctx.call = kernel, call
        ctx.save_for_backward(*states, *kept)
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        saved, backend = ctx.saved_tensors, ctx.call.mask.scope.backend
        if backend.trusts(ctx.kernel):
            with backend.giving_up_on_failure(ctx.kernel, "backward"):
                return None, None, *ctx.kernel.backward(ctx.call, saved[:3], saved[3:], upstream)
        leaves = [tensor.detach().requires_grad_() for tensor in saved[:3]]
        with torch.enable_grad(), backend.running():
            return None, None, *torch.autograd.grad(backend.safe_kernel.attend(ctx.call, *leaves), leaves, upstream)
