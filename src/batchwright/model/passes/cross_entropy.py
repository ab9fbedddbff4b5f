"""Cross-entropy over the vocabulary, a chunk of positions at a time.

Each chunk's gradient is taken while its logits exist, so no more than one chunk of logits is ever held and nothing is
computed twice. Backward only scales what forward left. A CPU works through a chunk in parts that fit its cache. Where
a run compiles, a chunk's softmax and its gradient are one kernel.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from batchwright.model import upstream
from batchwright.model.anatomy import compute_dtype
from batchwright.model.cpu.products import product
from batchwright.model.fast.compiler import Compiled, Compiler
from batchwright.model.fast.linears import takes_gradient_in_place
from batchwright.model.passes.accumulation import StepSoFar, gradient_so_far
from batchwright.model.passes.trained_rows import TrainedRows

if TYPE_CHECKING:
    from batchwright.model_types import Model

_CHUNK_LOGITS = {"cpu": 2**25}
_CHUNK_LOGITS_ELSEWHERE = 2**27
_FUSED_CHUNK_LOGITS = 2**28
"""They stay in 16 bits."""
_CPU_PART = 2**20
_FP16_ROOM = 2**15

ItemReader = Callable[[Tensor, Tensor], Tensor]
"""From some items' [N, V] logits and their [N] targets to a result for each."""


class Shift(NamedTuple):
    """An example's `TargetShift`, for all of a batch and on its device."""

    ids: Tensor
    amounts: Tensor

    def losses(self, logits: Tensor) -> Tensor:
        """[N] What it adds to each item's cross-entropy, given the [N, K] logits at its ids."""
        return -(self.amounts * logits).sum(1)


@dataclass(frozen=True)
class LogitRule:
    """What a model does to the projection's output: scale it, shift it, then cap it softly."""

    scale: float = 1.0
    shift: Tensor | None = None
    cap: float | None = None
    smoothing: float = 0.0
    """The share of each target that the loss then spreads over all tokens."""

    @classmethod
    def of(cls, model: Model) -> LogitRule:
        """Read from the config; the probe checks it against the model's own code."""
        config = model.config.get_text_config()

        def setting(*names: str) -> Any:
            return next((value for name in names if (value := getattr(config, name, None))), None)

        scale = (setting("logit_scale", "lm_head_multiplier") or 1.0) / (setting("logits_scaling") or 1.0)
        cap = setting("final_logit_softcapping", "logits_soft_cap")
        return cls(scale, getattr(model, "final_logits_bias", None), cap)

    def at_temperature(self, temperature: float) -> LogitRule:
        """Give the rule whose logits are this one's, divided by that."""
        if temperature == 1:
            return self
        shift = None if self.shift is None else self.shift / temperature
        return replace(self, scale=self.scale / temperature, shift=shift, cap=self.cap and self.cap / temperature)

    def apply_(self, logits: Tensor) -> Tensor:
        if self.scale != 1.0:
            logits.mul_(self.scale)
        if self.shift is not None:
            logits.add_(self.shift)
        return logits if self.cap is None else logits.div_(self.cap).tanh_().mul_(self.cap)


def is_linear(projection: object) -> bool:
    """Whether `weight`, `bias` and some trained rows are all there is to it."""
    return type(plain_layer(projection)) is torch.nn.Linear


def plain_layer(projection: Any) -> Any:
    rows = TrainedRows.of(projection)
    return projection if rows is None else rows.frozen


class FusedSoftmax:
    """`_loss_and_error_` as one kernel, for any number of rows."""

    def __init__(self, compiler: Compiler) -> None:
        self._compiled = Compiled(_loss_and_error_, compiler)

    def __call__(
        self, outputs: Tensor, bias: Tensor | None, ids: Tensor, share: Tensor | None, rule: LogitRule, *, learn: bool
    ) -> Tensor:
        if len(outputs) < 2:  # a single row would be a variant of its own
            return _loss_and_error_(outputs, bias, ids, share, rule, learn=learn)
        ids = ids.clone()
        share = torch.ones_like(ids, dtype=torch.float32) if share is None else share.to(torch.float32, copy=True)
        for tensor in (outputs, ids, share):
            upstream.leave_open(tensor, [0])
        with torch.no_grad():
            return self._compiled(outputs, bias, ids, share, rule, learn=learn)


def chunked_cross_entropy(
    hidden: Tensor,
    projection: nn.Module,
    targets: Tensor,
    rule: LogitRule,
    factors: Tensor | None = None,
    step: StepSoFar | None = None,
    fused: FusedSoftmax | None = None,
    shift: Shift | None = None,
) -> Tensor:
    """The summed loss of `hidden` [N, hidden] against `targets` [N], through a linear `projection`.

    `factors` [N] multiply the terms of that sum. With `step`, the weight's gradient goes straight to its `grad`.
    """
    layer = plain_layer(projection)
    rows = TrainedRows.of(projection)
    head = replace(_Projection.of(projection, rule, step, fused), learn=torch.is_grad_enabled(), shift=shift)
    # Inside, none is larger than 1, so that 16 bits hold whatever they held without them.
    largest = 1.0 if factors is None else factors.abs().max().clamp(min=torch.finfo(factors.dtype).tiny)
    if step and head.learn and takes_gradient_in_place(layer.weight):
        head = replace(head, gradient=gradient_so_far(layer.weight), factor=step.factor * rule.scale * largest)
    shares = None if factors is None else factors / largest
    leaves = hidden, layer.weight, layer.bias, rows and rows.values
    loss = torch.as_tensor(_ChunkedCrossEntropy.apply(*leaves, targets, shares, head))
    return loss if factors is None else loss * largest


@torch.no_grad()
def cross_entropies(
    hidden: Tensor,
    projection: object,
    targets: Tensor,
    rule: LogitRule,
    step: StepSoFar | None = None,
    fused: FusedSoftmax | None = None,
) -> Tensor:
    """[N] Each position's loss, with no gradient."""
    head = _Projection.of(projection, rule, step, fused)
    states = hidden.to(head.weight.dtype)
    losses = [head.losses_(head.project(states[chunk]), targets[chunk], None) for chunk in head.chunks(hidden)]
    return torch.cat(losses)


@torch.no_grad()
def read_in_chunks(hidden: Tensor, projection: object, targets: Tensor, rule: LogitRule, read: ItemReader) -> Tensor:
    head = _Projection.of(projection, rule, None, None)
    states = hidden.to(head.weight.dtype)
    chunks = head.chunks(hidden)
    return torch.cat([read(_logits(head.project(states[each]), head.bias, rule), targets[each]) for each in chunks])


@dataclass(frozen=True)
class _Projection:
    weight: Tensor
    """In the type that products run in."""
    bias: Tensor | None
    row_ids: Tensor | None
    rows: Tensor | None
    """They stand in for those rows of the weight."""
    rule: LogitRule
    fused: FusedSoftmax | None
    learn: bool = False
    gradient: Tensor | None = None
    """Where `factor` times the weight's gradient is added. None leaves it to autograd."""
    factor: Tensor | float = 1.0
    shift: Shift | None = None

    @classmethod
    def of(cls, projection: Any, rule: LogitRule, step: StepSoFar | None, fused: FusedSoftmax | None) -> _Projection:
        layer = plain_layer(projection)
        weight = _working_copy(layer.weight, step)
        bias = None if layer.bias is None else layer.bias.detach()
        trained = TrainedRows.of(projection)
        if trained is None:
            return cls(weight, bias, None, None, rule, fused)
        return cls(weight, bias, trained.ids, trained.values.detach().to(weight.dtype), rule, fused)

    def chunks(self, hidden: Tensor) -> list[slice]:
        most = _FUSED_CHUNK_LOGITS if self.fused else _CHUNK_LOGITS.get(hidden.device.type, _CHUNK_LOGITS_ELSEWHERE)
        return _runs(len(hidden), len(self.weight), most)

    def project(self, states: Tensor) -> Tensor:
        outputs = product(states, self.weight)
        if self.rows is not None and self.row_ids is not None:
            outputs.index_copy_(1, self.row_ids, product(states, self.rows))
        return outputs

    def losses_(self, outputs: Tensor, targets: Tensor, shares: Tensor | None) -> Tensor:
        """[N] With `learn`, the projection's `outputs` become their gradient, but for the rule's scale."""
        ids = targets[:, None]
        share = None if shares is None else shares[:, None]
        if self.fused:
            return self.fused(outputs, self.bias, ids, share, self.rule, learn=self.learn)
        losses = []
        for part in parts_of(outputs):
            own_share = None if share is None else share[part]
            losses.append(_loss_and_error_(outputs[part], self.bias, ids[part], own_share, self.rule, learn=self.learn))
        return torch.cat(losses) if len(losses) > 1 else losses[0]

    def shifted_losses_(self, outputs: Tensor, targets: Tensor, shares: Tensor | None, chunk: slice) -> Tensor:
        """As `losses_`, with that chunk's part of the shift. It touches K columns, so the kernel stays as it is."""
        if self.shift is None:
            return self.losses_(outputs, targets, shares)
        ids = self.shift.ids[chunk]
        rule = self.rule if self.rule.shift is None else replace(self.rule, shift=self.rule.shift.flatten()[ids])
        logits = _logits(outputs.gather(1, ids), None if self.bias is None else self.bias[ids], rule)
        amounts = self.shift.amounts[chunk] * (1 if shares is None else shares[:, None])
        losses = self.losses_(outputs, targets, shares) + Shift(ids, amounts).losses(logits)
        if self.learn:
            slope = 1 if rule.cap is None else 1 - (logits / rule.cap).square()
            outputs.scatter_add_(1, ids, (-amounts * slope).to(outputs.dtype))
        return losses


def _working_copy(weight: Tensor, step: StepSoFar | None) -> Tensor:
    return step.working_copy(weight) if step else weight.detach().to(compute_dtype(weight))


def _runs(rows: int, width: int, most: int) -> list[slice]:
    """Even runs of rows, each of about `most` numbers at most."""
    size = -(-rows // (-(-rows * width // most) or 1)) or 1
    return [slice(start, start + size) for start in range(0, rows or 1, size)]


def parts_of(matrix: Tensor, least_width: int = 0) -> list[slice]:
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
        _bias: Tensor | None,
        _rows: Tensor | None,
        targets: Tensor,
        shares: Tensor | None,
        head: _Projection,
    ) -> Tensor:
        exact = torch.promote_types(head.weight.dtype, torch.float32)
        wanted = [head.learn and needed for needed in ctx.needs_input_grad[:4]]
        head = replace(head, learn=any(wanted))
        states = hidden.to(head.weight.dtype)

        def zeros(like: Tensor | None, is_wanted: bool) -> Tensor | None:
            return torch.zeros_like(like, dtype=exact) if is_wanted and like is not None else None

        loss = hidden.new_zeros((), dtype=exact)
        grad_hidden: list[Tensor] = []
        grad_weight = zeros(head.weight, wanted[1] and head.gradient is None)
        grad_bias = zeros(head.bias, wanted[2])
        grad_rows = zeros(head.rows, wanted[3])
        for chunk in head.chunks(hidden):
            error = head.project(states[chunk])
            loss += head.shifted_losses_(error, targets[chunk], None if shares is None else shares[chunk], chunk).sum()
            if grad_bias is not None:
                grad_bias += error.sum(0, dtype=exact)
            through_rows = None
            if head.learn and head.rows is not None and head.row_ids is not None:
                row_error = error.index_select(1, head.row_ids)
                error.index_fill_(1, head.row_ids, 0)
                through_rows = product(row_error, head.rows.T)
                if grad_rows is not None:
                    _add_summed_over_rows(grad_rows, row_error, states[chunk], 1.0)
            if wanted[0]:
                through_weight = product(error, head.weight.T)
                grad_hidden.append(through_weight if through_rows is None else through_weight + through_rows)
            total = grad_weight if head.gradient is None else head.gradient
            if total is not None:
                _add_summed_over_rows(total, error, states[chunk], head.factor)
            del error
        ctx.scale = head.rule.scale
        joined = torch.cat(grad_hidden).to(exact) if wanted[0] else None
        ctx.save_for_backward(joined, grad_weight, grad_bias, grad_rows)
        return loss

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        factor = grad_output * ctx.scale
        return *(None if gradient is None else gradient * factor for gradient in ctx.saved_tensors), *[None] * 3


def _loss_and_error_(
    outputs: Tensor, bias: Tensor | None, ids: Tensor, share: Tensor | None, rule: LogitRule, *, learn: bool
) -> Tensor:
    logits = _logits(outputs, bias, rule)
    slope = None if rule.cap is None or not learn else 1 - (logits / rule.cap).square_()
    kept = 1 - rule.smoothing
    spread = rule.smoothing / logits.shape[1]
    if torch.compiler.is_compiling():
        # A gather and a scatter would each end the kernel, and have it write the logits out in fp32.
        is_target = torch.arange(logits.shape[1], device=logits.device) == ids
        normalizer = logits.logsumexp(-1, keepdim=True)
        chosen = torch.where(is_target, logits, 0).sum(-1, keepdim=True) - normalizer
        if spread:
            chosen = kept * chosen + rule.smoothing * (logits.mean(-1, keepdim=True) - normalizer)
        error = (logits - normalizer).exp() - kept * is_target.float()
    else:
        error = torch.log_softmax(logits, dim=-1, out=logits)
        chosen = error.gather(1, ids)
        if spread:
            chosen = kept * chosen + rule.smoothing * error.mean(-1, keepdim=True)
        if learn:
            error.exp_().scatter_add_(1, ids, logits.new_full(ids.shape, -kept))
    if learn:
        error = error.sub_(spread) if spread else error
        error = error if share is None else error.mul_(share)
        outputs.copy_(error if slope is None else error.mul_(slope))
    return -(chosen if share is None else chosen * share)[:, 0]


def _add_summed_over_rows(total: Tensor, error: Tensor, states: Tensor, factor: Tensor | float) -> None:
    """`total += factor * error.T @ states`"""
    if states.dtype == torch.float16:  # no loss scale reaches this sum, so a power of two keeps it in range
        bound = states.abs().sum(0, dtype=total.dtype).max()  # no error is larger than 1
        shrink = (bound / _FP16_ROOM).log2().ceil().clamp(min=0).exp2()
        states = states / shrink
        factor = factor * shrink
    for part in parts_of(total, len(error)):
        summed = product(error[:, part].contiguous().T, states.T)
        if isinstance(factor, Tensor):
            total[part].addcmul_(summed, factor)
        else:
            total[part].add_(summed, alpha=factor)
