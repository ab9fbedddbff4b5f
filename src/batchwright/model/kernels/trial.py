"""Try a kernel against the safe one, forward and backward, before it gets a new kind of call.

The heads, precision and scale are the call's own. The stream is made up: long enough to span several of a kernel's
blocks, with prefixes, a duplicate and a lone token. No weight takes part, so no engine notices.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from batchwright.batching.rounding import rounded
from batchwright.batching.stream import build_stream
from batchwright.model.anatomy import without_autocast
from batchwright.model.kernels.base import AttentionCall, AttentionKernel
from batchwright.model.kernels.masks import CallKind, Scope, StreamMask, window_rule
from batchwright.model.patching import apart_from_the_pass

_LENGTHS = (300, 150, 300, 141, 37)
_SHARED = (300, 140, 300, 140, 0)
_WINDOW = 45
_LEAST_ALLOWED = 2e-3
_ROUNDINGS = 4


def disagreement(kernel: AttentionKernel, safe: AttentionKernel, call: AttentionCall, kind: CallKind) -> str | None:
    """Say how `kernel` differs from the `safe` one in fp32, or None."""
    device = call.mask.device
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int, size: float = 1.0) -> Tensor:
        return (torch.randn(1, *shape, generator=generator, device="cpu") * size).to(device, kind.dtype)

    with apart_from_the_pass(), without_autocast(device):
        mask = _made_up_mask(call, kind)
        drawn = [
            draw(len(mask.queries), kind.heads, kind.head_size, size=kind.head_size**-0.5 / call.scale(kind.head_size)),
            draw(len(mask.keys), kind.key_heads, kind.head_size),
            draw(len(mask.keys), kind.key_heads, kind.value_size),
        ]
        if kind.has_bias:
            drawn.append(draw(kind.heads, 1, 2 * mask.longest - 1))
        grad_output = draw(len(mask.queries), kind.heads, kind.value_size)
        # Nothing reads the sequences that round a stream up.
        grad_output[:, mask.queries.starts[len(_LENGTHS)] :] = 0
        options = call.options | {"dropout": 0.0}

        def results(kernel: AttentionKernel, dtype: torch.dtype) -> list[Tensor]:
            leaves = [each.to(dtype).detach().requires_grad_() for each in drawn]
            made_up = replace(call, mask=mask, by_distance=leaves[3] if kind.has_bias else None, options=options)
            output = kernel.attend(made_up, *(each.transpose(1, 2) for each in leaves[:3]))
            read = output.detach()[:, : mask.queries.starts[len(_LENGTHS)]]
            return [read, *torch.autograd.grad(output, leaves, grad_output.to(dtype))]

        pairs = zip(results(kernel, kind.dtype), results(safe, torch.float32), strict=True)
        errors = [float((found - expected).norm() / expected.norm()) for found, expected in pairs]
    allowed = max(_LEAST_ALLOWED, _ROUNDINGS * torch.finfo(kind.dtype).eps)
    for number, error in enumerate(errors):
        if not error <= allowed:
            return f"its {'gradient' if number else 'result'} is off by {error:.1e} (allowed: {allowed:.0e})"
    return None


def _made_up_mask(call: AttentionCall, kind: CallKind) -> StreamMask:
    """Its stream is rounded, so that spare keys and sequences are tried too."""
    own = call.mask.scope
    places = np.arange(max(_LENGTHS))
    real = places < np.array(_LENGTHS)[:, None]
    identities = np.where(places < np.array(_SHARED)[:, None], 0, np.arange(1, len(_LENGTHS) + 1)[:, None])
    stream = rounded(build_stream(real, identities if kind.causal and not kind.fixed_rows else None), 8)
    memory = rounded(build_stream(real[::-1]), 8) if kind.cross else None
    scope = Scope.of(stream, memory, call.mask.device, eager=own.eager, backend=own.backend)
    window = None if kind.plain else _WINDOW
    return StreamMask(scope, window_rule(window, causal=kind.causal), window, call.mask.device)
