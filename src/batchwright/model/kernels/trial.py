"""Try a kernel against the safe one, forward and backward, before it gets a new kind of call.

The heads, precision and scale are the call's own. The stream is made up: long enough to span several of a kernel's
blocks, with prefixes, a duplicate and a lone token. No weight takes part, so no engine notices.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from batchwright.batching.stream import build_stream
from batchwright.model.anatomy import compute_dtype, without_autocast
from batchwright.model.kernels.base import AttentionCall, AttentionKernel
from batchwright.model.masks import StreamMask, window_rule

_LENGTHS, _SHARED = (300, 150, 300, 141, 37), (300, 140, 300, 140, 0)
_WINDOW = 45
_LEAST_ALLOWED, _ROUNDINGS = 2e-3, 4


def kind_of(call: AttentionCall, query: Tensor, key: Tensor, value: Tensor) -> tuple[Any, ...]:
    heads = query.shape[1], key.shape[1], query.shape[3], value.shape[3]
    return compute_dtype(value), heads, call.causal, call.mask.plain, call.mask.cross


def disagreement(kernel: AttentionKernel, call: AttentionCall, states: tuple[Tensor, ...]) -> str | None:
    """How `kernel` differs from the back end's safe kernel in fp32, or None."""
    dtype, device = compute_dtype(states[2]), states[2].device
    # Gradient checkpointing must not count what is saved here.
    unobserved = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)
    with torch.inference_mode(False), torch.enable_grad(), without_autocast(device), unobserved:
        made_up = replace(call, mask=_made_up_mask(call), options=call.options | {"dropout": 0.0})
        generator = torch.Generator().manual_seed(0)

        def draw(like: Tensor, tokens: int, size: float = 1.0) -> Tensor:
            drawn = torch.randn(1, tokens, like.shape[1], like.shape[3], generator=generator, device="cpu")
            return (drawn * size).to(device, dtype)

        queries, keys = len(made_up.mask.queries), len(made_up.mask.keys)
        query = draw(states[0], queries, states[0].shape[3] ** -0.5 / call.scale(states[0]))
        drawn = [each.transpose(1, 2) for each in (query, draw(states[1], keys), draw(states[2], keys))]
        for_output = draw(states[0][..., :1].expand(-1, -1, -1, states[2].shape[3]), queries)

        def results(kernel: AttentionKernel, dtype: torch.dtype) -> list[Tensor]:
            leaves = [each.to(dtype).detach().requires_grad_() for each in drawn]
            output = kernel.attend(made_up, *leaves)
            return [output.detach(), *torch.autograd.grad(output, leaves, for_output.to(dtype))]

        pairs = zip(results(kernel, dtype), results(call.mask.scope.backend.safe_kernel, torch.float32), strict=True)
        errors = [float((found - expected).norm() / expected.norm()) for found, expected in pairs]
    allowed = max(_LEAST_ALLOWED, _ROUNDINGS * torch.finfo(dtype).eps)
    for part, error in zip(("result", "gradient", "gradient", "gradient"), errors, strict=True):
        if not error <= allowed:
            return f"its {part} is off by {error:.1e} (allowed: {allowed:.0e})"
    return None


def _made_up_mask(call: AttentionCall) -> StreamMask:
    mask, places = call.mask, np.arange(max(_LENGTHS))
    real = places < np.array(_LENGTHS)[:, None]
    identities = np.where(places < np.array(_SHARED)[:, None], 0, np.arange(1, len(_LENGTHS) + 1)[:, None])
    scope = replace(
        mask.scope,
        stream=build_stream(real, identities if call.causal else None),
        memory=build_stream(real[::-1]) if mask.cross else None,
    )
    window = None if mask.plain else _WINDOW
    return StreamMask(scope, window_rule(window, causal=call.causal), window, mask.device)
