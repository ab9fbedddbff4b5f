"""NVIDIA cards without a card: their back ends, and CPU versions of the CUDA operators that those call.

The versions are registered under the real operators' names, so torch checks each call against the real signature. They
refuse what the CUDA source refuses, and otherwise compute attention one sequence at a time, in fp64.
"""

from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from unittest import mock

import pytest
import torch

from batchwright.model import upstream
from batchwright.model.fast import backend as backends
from batchwright.model.fast.backend import cuda_backend
from batchwright.model.kernels import varlen
from batchwright.training import preparing
from batchwright.training.payoff import RunCost
from support import training
from support.recording import TapeRecorder

HALF = (torch.float16, torch.bfloat16)
STATISTIC = 7.0
"""Fills the tensor of the softmax's statistics, which has its real shape."""


@dataclass(frozen=True)
class Card:
    capability: tuple[int, int]
    built_with_flash: bool
    dtype: torch.dtype

    def backend(self, notices=None, **changes):
        """Without a list for its notices, any notice fails the test."""
        backend = cuda_backend(self.capability, built_with_flash=self.built_with_flash)
        return replace(backend, notify=pytest.fail if notices is None else notices.append, **changes)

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
    assert (starts_q[0], starts_k[0], starts_q[-1]) == (0, 0, len(query)) and starts_k[-1] <= len(key)
    key, value = key[: starts_k[-1]], value[: starts_k[-1]]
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
    gradients = [torch.full_like(like, torch.nan) for like in (query, key, value)]  # spare keys' rows stay unwritten
    for gradient, each in zip(gradients, zip(*parts, strict=True), strict=True):
        written = torch.cat(each).unflatten(1, (gradient.shape[1], -1)).sum(2)
        gradient[: len(written)] = written
    return tuple(gradients)


@contextmanager
def operators_of(card, *, any_type=False):
    """Gives the names of the calls made. With `any_type`, flash also takes fp32, so that it can be judged to 1e-5."""
    calls = []

    def statistics(*shape):
        return torch.full(shape, STATISTIC)

    def seed(dropout):
        return torch.full((2,), 3 + int(100 * dropout)).view(torch.uint64)

    def band(causal, window):
        return window.get("window_size_left"), 0 if causal else window.get("window_size_right")

    def flash(q, k, v, starts_q, starts_k, most_q, most_k, dropout, causal, debug, *, scale, **window):
        check_flash(card, q, k, v, starts_q, starts_k, any_type=any_type)
        calls.append("flash")
        output = _forward(q, k, v, starts_q, starts_k, most_q, most_k, scale, *band(causal, window))
        return output, statistics(q.shape[1], len(q)), seed(dropout), torch.empty(0), torch.empty(0)

    def flash_back(grad, q, k, v, out, lse, starts_q, starts_k, most_q, most_k, dropout, causal, rng, _, **options):
        check_flash(card, q, k, v, starts_q, starts_k, any_type=any_type)
        assert lse.equal(statistics(q.shape[1], len(q))) and rng.equal(seed(dropout)) and grad.dtype == q.dtype
        shapes = starts_q, starts_k, most_q, most_k
        return _backward(grad, out, q, k, v, *shapes, options["scale"], *band(causal, options))

    def efficient(q, k, v, bias, starts_q, starts_k, most_q, most_k, dropout, kind, keep=False, *, scale):
        check_efficient(card, q, k, v, bias, starts_q, starts_k)
        assert kind in (0, 2) and keep and not dropout
        calls.append("efficient")
        output = _forward(q[0], k[0], v[0], starts_q, starts_k, most_q, most_k, scale, *band(kind, {}))
        lse = statistics(len(starts_q) - 1, q.shape[2], -(-most_q // 32) * 32)
        return output[None], lse, torch.empty((), dtype=torch.long), torch.empty((), dtype=torch.long), most_q, most_k

    def efficient_back(grad, q, k, v, bias, out, starts_q, starts_k, most_q, most_k, lse, *rest, scale):
        check_efficient(card, q, k, v, bias, starts_q, starts_k)
        dropout, _, _, kind, for_bias = rest
        assert (lse == STATISTIC).all() and lse.shape[2] >= most_q and (dropout, for_bias) == (0, False)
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
    backend = mock.patch.object(preparing, "choose_backend", lambda _: CARDS[name].backend())
    with backend, operators_of(CARDS[name]) as calls:
        return training.train(*arguments, **options), calls


@contextmanager
def an_h100(*, compiler=None, graphs=False, always=True):
    """Runs and answers get its back end, in any precision. With `always`, a run of any length takes its faster ways.

    Gives the recorder.
    """
    card, recorder = CARDS["H100"], TapeRecorder()

    def backend(_):
        return replace(cuda_backend(card.capability, built_with_flash=True), **ways)

    ways = {"compiler": compiler, "recorder": recorder if graphs else None, "rate": 2.6e14}
    with ExitStack() as patches:
        patches.enter_context(operators_of(card, any_type=True))
        patches.enter_context(mock.patch.object(varlen, "HALF", (torch.float32, *HALF)))
        patches.enter_context(mock.patch.object(preparing, "choose_backend", backend))
        patches.enter_context(mock.patch.object(backends, "choose_backend", backend))
        patches.callback(backends.default_backend.cache_clear)
        backends.default_backend.cache_clear()
        if always:
            patches.enter_context(mock.patch.object(RunCost, "worthwhile", lambda _, possible: possible))
        yield recorder


def train_on_an_h100(ways, *arguments, **options):
    with an_h100(**ways):
        return training.train(*arguments, **options)
