"""Cross-entropy over the vocabulary, a chunk of positions at a time.

Each chunk's gradient is taken while its logits exist, so no more than one chunk of logits is ever held and nothing is
computed twice. Backward only scales what forward left. A CPU works through a chunk in parts that fit its cache.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from batchwright.model.accumulation import StepSoFar, gradient_so_far, takes_gradient_in_place
from batchwright.model.anatomy import compute_dtype
from batchwright.model.cpu.products import product

_CHUNK_LOGITS = {"cpu": 2**25}
_CHUNK_LOGITS_ELSEWHERE = 2**27
_CPU_PART = 2**20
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
    hidden: Tensor,
    projection: Any,
    targets: Tensor,
    rule: LogitRule,
    factors: Tensor | None = None,
    step: StepSoFar | None = None,
) -> Tensor:
    """The summed loss of `hidden` [N, hidden] against `targets` [N], through a linear `projection`.

    `factors` [N] multiply the terms of that sum. With `step`, the weight's gradient goes straight to its `grad`.
    """
    weight, bias, learn = projection.weight, getattr(projection, "bias", None), torch.is_grad_enabled()
    # Inside, none is larger than 1, so that 16 bits hold whatever they held without them.
    largest = 1.0 if factors is None else factors.abs().max().clamp(min=torch.finfo(factors.dtype).tiny)
    in_place = step and learn and takes_gradient_in_place(weight)
    head = _Head(
        _working_copy(weight, step),
        rule,
        learn,
        gradient=gradient_so_far(weight) if in_place else None,
        factor=step.factor * rule.scale * largest if step and in_place else 1.0,
    )
    shares = None if factors is None else factors / largest
    loss = torch.as_tensor(_ChunkedCrossEntropy.apply(hidden, weight, bias, targets, shares, head))
    return loss if factors is None else loss * largest


@torch.no_grad()
def cross_entropies(
    hidden: Tensor, projection: Any, targets: Tensor, rule: LogitRule, step: StepSoFar | None = None
) -> Tensor:
    """[N] Each position's loss, with no gradient."""
    weight, bias = _working_copy(projection.weight, step), getattr(projection, "bias", None)
    states, ids = hidden.to(weight.dtype), targets[:, None]
    losses = []
    for chunk in _chunks(hidden, weight):
        outputs = product(states[chunk], weight)
        for part in _parts(outputs):
            logits = _logits(outputs[part], bias, rule)
            losses.append(-torch.log_softmax(logits, dim=-1, out=logits).gather(1, ids[chunk][part])[:, 0])
    return torch.cat(losses)


@dataclass(frozen=True)
class _Head:
    weight: Tensor
    """In the type that products run in."""
    rule: LogitRule
    learn: bool
    gradient: Tensor | None
    """Where `factor` times the weight's gradient is added. None leaves it to autograd."""
    factor: Tensor | float


def _working_copy(weight: Tensor, step: StepSoFar | None) -> Tensor:
    return step.working_copy(weight) if step else weight.detach().to(compute_dtype(weight))


def _runs(rows: int, width: int, most: int) -> list[slice]:
    """Even runs of rows, each of about `most` numbers at most."""
    size = -(-rows // (-(-rows * width // most) or 1)) or 1
    return [slice(start, start + size) for start in range(0, rows or 1, size)]


def _chunks(hidden: Tensor, weight: Tensor) -> list[slice]:
    return _runs(len(hidden), len(weight), _CHUNK_LOGITS.get(hidden.device.type, _CHUNK_LOGITS_ELSEWHERE))


def _parts(matrix: Tensor, least_width: int = 0) -> list[slice]:
    return _runs(len(matrix), max(matrix.shape[1], least_width), _CPU_PART) if matrix.is_cpu else [slice(None)]


def _logits(outputs: Tensor, bias: Tensor | None, rule: LogitRule) -> Tensor:
    logits = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
    return rule.apply_(logits if bias is None else logits.add_(bias))


class _ChunkedCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        _weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        shares: Tensor | None,
        head: _Head,
    ) -> Tensor:
        weight, exact = head.weight, torch.promote_types(head.weight.dtype, torch.float32)
        wanted = [head.learn and needed for needed in ctx.needs_input_grad[:3]]
        states, ids = hidden.to(weight.dtype), targets[:, None]
        loss = hidden.new_zeros((), dtype=exact)
        for_hidden: list[Tensor] = []
        for_weight = torch.zeros_like(weight, dtype=exact) if wanted[1] and head.gradient is None else None
        for_bias = torch.zeros_like(bias, dtype=exact) if wanted[2] and bias is not None else None
        for chunk in _chunks(hidden, weight):
            error = product(states[chunk], weight)
            for part in _parts(error):
                share = None if shares is None else shares[chunk][part, None]
                loss += _loss_and_error_(error[part], bias, ids[chunk][part], share, head.rule, learn=any(wanted))
            if wanted[0]:
                for_hidden.append(product(error, weight.T))
            if (total := for_weight if head.gradient is None else head.gradient) is not None:
                _add_summed_over_rows(total, error, states[chunk], head.factor)
            if for_bias is not None:
                for_bias += error.sum(0, dtype=exact)
            del error
        ctx.scale = head.rule.scale
        ctx.save_for_backward(torch.cat(for_hidden).to(exact) if wanted[0] else None, for_weight, for_bias)
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        factor = upstream * ctx.scale
        return *(None if gradient is None else gradient * factor for gradient in ctx.saved_tensors), *[None] * 3


def _loss_and_error_(
    outputs: Tensor, bias: Tensor | None, ids: Tensor, share: Tensor | None, rule: LogitRule, *, learn: bool
) -> Tensor:
    """The summed loss. With `learn`, the projection's `outputs` become their gradient, but for the rule's scale."""
    logits = _logits(outputs, bias, rule)
    slope = None if rule.cap is None or not learn else 1 - (logits / rule.cap).square_()
    log_probabilities = torch.log_softmax(logits, dim=-1, out=logits)
    chosen = log_probabilities.gather(1, ids)
    if learn:
        error = log_probabilities.exp_().scatter_add_(1, ids, logits.new_full(ids.shape, -1))
        error = error if share is None else error.mul_(share)
        outputs.copy_(error if slope is None else error.mul_(slope))
    return -(chosen if share is None else chosen * share).sum()


def _add_summed_over_rows(total: Tensor, error: Tensor, states: Tensor, factor: Tensor | float) -> None:
    """`total += factor * error.T @ states`"""
    if states.dtype == torch.float16:  # no loss scale reaches this sum, so a power of two keeps it in range
        bound = states.abs().sum(0, dtype=total.dtype).max()  # no error is larger than 1
        shrink = (bound / _FP16_ROOM).log2().ceil().clamp(min=0).exp2()
        states, factor = states / shrink, factor * shrink
    for part in _parts(total, len(error)):
        summed = product(error[:, part].contiguous().T, states.T)
        if isinstance(factor, Tensor):
            total[part].addcmul_(summed, factor)
        else:
            total[part].add_(summed, alpha=factor)
