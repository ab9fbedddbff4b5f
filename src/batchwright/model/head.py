"""Cross-entropy over the vocabulary, a chunk of positions at a time.

Each chunk's gradient is taken while its logits exist, so no more than one chunk of logits is ever held and nothing is
computed twice. Backward only scales what forward left.
"""

from dataclasses import dataclass
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from batchwright.model.anatomy import compute_dtype
from batchwright.model.cpu.products import product

_CHUNK_LOGITS = {"cpu": 2**25}
_CHUNK_LOGITS_ELSEWHERE = 2**27
_FP16_ROOM = 2**15


@dataclass(frozen=True)
class LogitRule:
    """What a model does to the projection's output: scale it, shift it, then cap it softly."""

    scale: float = 1.0
    shift: Tensor | None = None
    cap: float | None = None

    @classmethod
    def of(cls, model: Any) -> "LogitRule":
        """Read from the config; the probe checks it against the model's own code."""
        config = model.config.get_text_config()

        def setting(*names: str) -> Any:
            return next((value for name in names if (value := getattr(config, name, None))), None)

        scale = (setting("logit_scale", "lm_head_multiplier") or 1.0) / (setting("logits_scaling") or 1.0)
        cap = setting("final_logit_softcapping", "logits_soft_cap")
        return cls(scale, getattr(model, "final_logits_bias", None), cap)

    def apply_(self, logits: Tensor) -> Tensor:
        if self.scale != 1.0:
            logits.mul_(self.scale)
        if self.shift is not None:
            logits.add_(self.shift)
        return logits if self.cap is None else logits.div_(self.cap).tanh_().mul_(self.cap)


def is_linear(projection: Any) -> bool:
    """Whether `weight` and `bias` are all there is to it. PEFT's trainable rows are merged into `weight` on reading."""
    if type(projection).__name__ == "TrainableTokensWrapper":
        projection = projection.token_adapter.get_base_layer()
    return type(projection) is torch.nn.Linear


def chunked_cross_entropy(
    hidden: Tensor, projection: Any, targets: Tensor, rule: LogitRule, factors: Tensor | None = None
) -> Tensor:
    """The summed loss of `hidden` [N, hidden] against `targets` [N], through a linear `projection`.

    `factors` [N] multiply the terms of that sum.
    """
    arguments = hidden, projection.weight, getattr(projection, "bias", None), targets, rule, torch.is_grad_enabled()
    if factors is None:
        return torch.as_tensor(_ChunkedCrossEntropy.apply(*arguments, None))
    # Inside, none is larger than 1, so that 16 bits hold whatever they held without them.
    largest = factors.abs().max().clamp(min=torch.finfo(factors.dtype).tiny)
    return torch.as_tensor(_ChunkedCrossEntropy.apply(*arguments, factors / largest)) * largest


@torch.no_grad()
def cross_entropies(hidden: Tensor, projection: Any, targets: Tensor, rule: LogitRule) -> Tensor:
    """[N] Each position's loss, with no gradient."""
    weight, bias = projection.weight, getattr(projection, "bias", None)
    weight = weight.to(compute_dtype(weight))
    chunks, losses = _chunks(hidden, weight), []
    for states, ids in zip(hidden.to(weight.dtype).chunk(chunks), targets[:, None].chunk(chunks), strict=True):
        logits = _logits(states, weight, bias, rule)
        losses.append(-torch.log_softmax(logits, dim=-1, out=logits).gather(1, ids)[:, 0])
    return torch.cat(losses)


def _chunks(hidden: Tensor, weight: Tensor) -> int:
    return -(-len(hidden) * len(weight) // _CHUNK_LOGITS.get(hidden.device.type, _CHUNK_LOGITS_ELSEWHERE)) or 1


def _logits(states: Tensor, weight: Tensor, bias: Tensor | None, rule: LogitRule) -> Tensor:
    logits = product(states, weight).to(torch.promote_types(weight.dtype, torch.float32))
    return rule.apply_(logits if bias is None else logits.add_(bias))


class _ChunkedCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        rule: LogitRule,
        learn: bool,
        factors: Tensor | None,
    ) -> Tensor:
        dtype = compute_dtype(weight)
        exact = torch.promote_types(dtype, torch.float32)
        wanted = [learn and needed for needed in ctx.needs_input_grad[:3]]
        weight = weight.to(dtype)
        chunks = _chunks(hidden, weight)

        loss = hidden.new_zeros((), dtype=exact)
        for_hidden: list[Tensor] = []
        for_weight = for_bias = None
        shares = repeat(None) if factors is None else factors[:, None].chunk(chunks)
        for states, ids, share in zip(
            hidden.to(dtype).chunk(chunks), targets[:, None].chunk(chunks), shares, strict=False
        ):
            logits = _logits(states, weight, bias, rule)
            slope = None if rule.cap is None or not any(wanted) else 1 - (logits / rule.cap).square_()
            log_probabilities = torch.log_softmax(logits, dim=-1, out=logits)
            chosen = log_probabilities.gather(1, ids)
            loss -= (chosen if share is None else chosen * share).sum()
            if not any(wanted):
                continue
            error = log_probabilities.exp_().scatter_add_(1, ids, logits.new_full(ids.shape, -1))
            error = error if share is None else error.mul_(share)
            error = (error if slope is None else error.mul_(slope)).to(dtype)
            if wanted[0]:
                for_hidden.append(product(error, weight.T))
            if wanted[1]:
                for_weight = _add(for_weight, _summed_over_rows(error, states, exact))
            if wanted[2]:
                for_bias = _add(for_bias, error.sum(0, dtype=exact))
        ctx.scale = rule.scale
        ctx.save_for_backward(torch.cat(for_hidden).to(exact) if wanted[0] else None, for_weight, for_bias)
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        factor = upstream * ctx.scale
        return *(None if gradient is None else gradient * factor for gradient in ctx.saved_tensors), *[None] * 4


def _summed_over_rows(error: Tensor, states: Tensor, exact: torch.dtype) -> Tensor:
    """`error.T @ states`. No loss scale reaches this sum, so in fp16 a power of two keeps it in range."""
    if states.dtype != torch.float16:
        return product(error.T, states.T).to(exact)
    bound = states.abs().sum(0, dtype=exact).max()  # no error is larger than 1
    shrink = (bound / _FP16_ROOM).log2().ceil().clamp(min=0).exp2()
    return product(error.T, (states / shrink).T).to(exact).mul_(shrink)


def _add(total: Tensor | None, part: Tensor) -> Tensor:
    return part if total is None else total.add_(part)
