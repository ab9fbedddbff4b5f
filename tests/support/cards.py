"""NVIDIA cards without a card: their back ends, and CPU versions of the CUDA operators that those call.

The versions are registered under the real operators' names, so torch checks each call against the real signature. They
refuse what the CUDA source refuses, and otherwise compute attention one sequence at a time, in fp64.
"""

from contextlib import contextmanager
from dataclasses import dataclass, replace
from unittest import mock

import pytest
import torch

from batchwright.model import upstream
from batchwright.model.backend import cuda_backend
from support import training

HALF = (torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Card:
    capability: tuple[int, int]
    built_with_flash: bool
    dtype: torch.dtype

    def backend(self, notices=None):
        """Without a list for its notices, any notice fails the test."""
        backend = cuda_backend(self.capability, built_with_flash=self.built_with_flash)
        return replace(backend, notify=pytest.fail if notices is None else notices.append)

    def sdpa_kernel(self, query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
        """The kernel that torch would choose, by the conditions in sdp_utils.cpp."""
        states, size = (query, key, value), query.shape[-1]
        dense = all(each.ndim == 4 and each.stride(-1) == 1 for each in states)
        half, same_heads = value.dtype in HALF, query.shape[1] == key.shape[1]
        if self.capability >= (9, 0) and half and torch.backends.cuda.cudnn_sdp_enabled():
            return "cudnn"
        flash = self.built_with_flash and self.capability >= (8, 0) and half and attn_mask is None
        square = not is_causal or query.shape[2] == key.shape[2]
        if dense and flash and square and size == value.shape[-1] <= 256 and (same_heads or options.get("enable_gqa")):
            return "flash"
        known_type = value.dtype != torch.bfloat16 or self.capability >= (8, 0)
        aligned = not (size % 8 or value.shape[-1] % 8) and (attn_mask is None or attn_mask.stride(-1) == 1)
        return "efficient" if dense and known_type and aligned and same_heads else "math"


CARDS = {
    "T4": Card((7, 5), True, torch.float16),
    "Ampere under Windows": Card((8, 6), False, torch.bfloat16),
    "H100": Card((9, 0), True, torch.bfloat16),
}


def check_flash(card, query, key, value, starts_q, starts_k, *, any_type=False):
    assert card.built_with_flash and card.capability >= (8, 0)
    assert query.dtype == key.dtype == value.dtype and (any_type or query.dtype in HALF)
    assert query.ndim == 3 and key.shape == value.shape and query.shape[1] % key.shape[1] == 0
    assert query.shape[2] == key.shape[2] <= 256
    _check_layout(query, key, value, starts_q, starts_k)


def check_efficient(card, query, key, value, bias, starts_q, starts_k):
    assert query.dtype == key.dtype == value.dtype and (query.dtype != torch.bfloat16 or card.capability >= (8, 0))
    assert query.ndim == 4 and len(query) == 1 and bias is None
    assert query.shape[2:] == key.shape[2:] and key.shape[:3] == value.shape[:3]
    _check_layout(query, key, value, starts_q, starts_k)


def _check_layout(query, key, value, starts_q, starts_k):
    for states in (query, key, value):
        assert states.stride(-1) == 1 and not (states.shape[-1] % 8 or states.stride(-2) % 8 or states.stride(-3) % 8)
    assert starts_q.dtype == starts_k.dtype == torch.int32 and starts_q.shape == starts_k.shape
    assert starts_q.is_contiguous() and starts_k.is_contiguous()


def _attend(query, key, value, starts_q, starts_k, most_q, most_k, scale, left, right):
    """[T, H, D]. As in both kernels, a sequence's last query is level with its last key."""
    assert (starts_q[0], starts_k[0], starts_q[-1], starts_k[-1]) == (0, 0, len(query), len(key))
    lengths_q, lengths_k = starts_q.diff().tolist(), starts_k.diff().tolist()
    assert 0 < min(lengths_q) <= max(lengths_q) <= most_q and 0 < min(lengths_k) <= max(lengths_k) <= most_k
    key, value = (each.double().repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
    for q, k, v in zip(query.double().split(lengths_q), key.split(lengths_k), value.split(lengths_k), strict=True):
        ahead = torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]
        hidden = (ahead < (-len(k) if left is None else -left)) & (left is not None)
        hidden |= (ahead > (right or 0)) & (right is not None)
        weights = (torch.einsum("qhd,khd->hqk", q, k) * scale).masked_fill(hidden, -torch.inf).softmax(-1)
        yield q, k, v, weights


def _forward(*arguments):
    outputs = [torch.einsum("hqk,khd->qhd", weights, v) for _, _, v, weights in _attend(*arguments)]
    return torch.cat(outputs).to(arguments[0].dtype)


def _backward(for_output, output, *arguments):
    """Like the kernels, it relies on the output that it is handed."""
    query, key, value, starts_q, *_, scale, _, _ = arguments
    lengths, parts = starts_q.diff().tolist(), []
    given = zip(for_output.double().split(lengths), output.double().split(lengths), strict=True)
    for (q, k, v, weights), (grad, out) in zip(_attend(*arguments), given, strict=True):
        scores = weights * (torch.einsum("qhd,khd->hqk", grad, v) - (grad * out).sum(-1).T[..., None]) * scale
        formulas = ("hqk,khd->qhd", scores, k), ("hqk,qhd->khd", scores, q), ("hqk,qhd->khd", weights, grad)
        parts.append([torch.einsum(*formula) for formula in formulas])
    return tuple(
        torch.cat(each).unflatten(1, (like.shape[1], -1)).sum(2).to(like.dtype)
        for each, like in zip(zip(*parts, strict=True), (query, key, value), strict=True)
    )


@contextmanager
def operators_of(card, *, any_type=False):
    """Gives the names of the calls made. With `any_type`, flash also takes fp32, so that it can be judged to 1e-5."""
    calls, statistics, seed = [], torch.full((1,), 7.0), torch.full((1,), 3)

    def band(causal, window):
        return window.get("window_size_left"), 0 if causal else window.get("window_size_right")

    def flash(q, k, v, starts_q, starts_k, most_q, most_k, dropout, causal, debug, *, scale, **window):
        check_flash(card, q, k, v, starts_q, starts_k, any_type=any_type)
        calls.append("flash")
        output = _forward(q, k, v, starts_q, starts_k, most_q, most_k, scale, *band(causal, window))
        return output, statistics.clone(), seed + int(100 * dropout), torch.empty(0), torch.empty(0)

    def flash_back(grad, q, k, v, out, lse, starts_q, starts_k, most_q, most_k, dropout, causal, rng, _, **options):
        check_flash(card, q, k, v, starts_q, starts_k, any_type=any_type)
        assert lse == statistics and rng == seed + int(100 * dropout) and grad.dtype == q.dtype
        shapes = starts_q, starts_k, most_q, most_k
        return _backward(grad, out, q, k, v, *shapes, options["scale"], *band(causal, options))

    def efficient(q, k, v, bias, starts_q, starts_k, most_q, most_k, dropout, kind, keep=False, *, scale):
        check_efficient(card, q, k, v, bias, starts_q, starts_k)
        assert kind in (0, 2) and keep and not dropout
        calls.append("efficient")
        output = _forward(q[0], k[0], v[0], starts_q, starts_k, most_q, most_k, scale, *band(kind, {}))
        return output[None], statistics.clone(), seed.clone(), seed + 1, most_q, most_k

    def efficient_back(grad, q, k, v, bias, out, starts_q, starts_k, most_q, most_k, lse, *rest, scale):
        check_efficient(card, q, k, v, bias, starts_q, starts_k)
        dropout, first, second, kind, for_bias = rest
        assert (lse, first, second, dropout, for_bias) == (statistics, seed, seed + 1, 0, False)
        assert most_q <= q.shape[1] and most_k <= k.shape[1] and grad.dtype == q.dtype
        shapes = starts_q, starts_k, most_q, most_k
        gradients = _backward(grad[0], out[0], q[0], k[0], v[0], *shapes, scale, *band(kind, {}))
        return *(each[None] for each in gradients), None

    library = torch.library.Library("aten", "IMPL")
    operators = *upstream.flash_attention(), *upstream.efficient_attention()
    for operator, version in zip(operators, (flash, flash_back, efficient, efficient_back), strict=True):
        library.impl(operator.default, version, "CPU")
    try:
        yield calls
    finally:
        library._destroy()


def train_with_kernels(name, *arguments, **options):
    """What `training.train` gives with that card's back end, and the calls that were made."""
    backend = mock.patch("batchwright.training.loop.choose_backend", lambda _: CARDS[name].backend())
    with backend, operators_of(CARDS[name]) as calls:
        return training.train(*arguments, **options), calls
