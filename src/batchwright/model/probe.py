"""Before the first step, find the fastest way to run this model that gives the plain model's result.

A few short examples, cut from real ones so that they share a prefix, differ in length and repeat, go through the
untouched model one at a time. Each layout and each shortcut must then reproduce those logits. It is forward only, with
dropout off, through the one copy of the model, so it also works once an engine has sharded the weights.

What a short probe cannot see is read from the model's config and layers instead.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, cycle, islice
from typing import Any, Literal

import torch
from torch import nn

from batchwright.batching.grouping import LAYOUTS, Layout, LayoutPlan, computed_tokens_by_layout
from batchwright.batching.layouts import micro_batch
from batchwright.example import Example
from batchwright.model import upstream
from batchwright.model.anatomy import family_of, pad_id, without_adapter
from batchwright.model.backend import choose_backend
from batchwright.model.comparison import Comparison
from batchwright.model.head import LogitRule, is_linear
from batchwright.model.loss import Inspection, ModelWithLoss, Shortcuts, ramp
from batchwright.model.patching import evaluating
from batchwright.objectives.base import Family, Objective

# Small enough that the probe's examples fill every kind of tile.
_PROBE_TILE_TOKENS = 12


@dataclass(frozen=True)
class Verdict:
    plan: LayoutPlan
    notices: tuple[str, ...]


def choose_layout(
    module: ModelWithLoss,
    examples: Sequence[Example],
    requested: Layout | Literal["auto"],
    *,
    longest: int,
    call: Callable[..., Any] | None = None,
    agree: Callable[[bool], bool] | None = None,
    precision: str = "fp32",
) -> Verdict:
    """Also turns on the shortcuts of `module` that pass.

    `examples` is a step's worth, the same on every rank. `call` is `module` as the engine wrapped it, and `agree`
    gives the AND of all ranks' answers.
    """
    notices = []
    alone_above = length_that_changes_positions(module.model)
    if alone_above is not None and longest > alone_above:
        notices.append(f"Examples over {alone_above:,} tokens run one at a time: this model's RoPE depends on length.")
    if has_balancing_loss(module.model):
        notices.append("The experts' balancing loss is left out, because it would depend on the micro-batch.")
    plan = LayoutPlan(layout="padded", objective=module.objective, pad_id=pad_id(module.model), alone_above=alone_above)
    backend = module.backend or choose_backend(next(module.parameters()).device)
    plan, module.backend = replace(plan, pass_cost=backend.pass_cost), replace(backend, tile_tokens=_PROBE_TILE_TOKENS)

    with evaluating(module), torch.random.fork_rng(devices=[]):
        trial = _Trial(module, call or module, agree or bool, _samples(examples, module.objective), plan, precision)
        plan = _first_exact_layout(trial, plan, _candidates(module, examples, requested, longest), notices)
        module.shortcuts = _exact_shortcuts(trial, plan, notices)
    module.backend = backend
    return Verdict(plan, tuple(notices))


def _candidates(
    module: ModelWithLoss, examples: Sequence[Example], requested: Layout | Literal["auto"], longest: int
) -> tuple[Layout, ...]:
    if requested != "auto":
        return LAYOUTS[LAYOUTS.index(requested) :]
    # Examples that all have the greatest length, such as blocks of text, have no padding to lose.
    if len(examples) > 1 and all(len(example.input_ids) == longest for example in examples):
        cost = computed_tokens_by_layout(examples, module.objective, max_tokens=2**31)
        if min(cost.values()) > 0.99 * cost["padded"]:
            return ("padded",)
    return LAYOUTS if family_of(module.model.config) is Family.CAUSAL else LAYOUTS[1:]


def _first_exact_layout(
    trial: "_Trial", plan: LayoutPlan, candidates: Sequence[Layout], notices: list[str]
) -> LayoutPlan:
    refused: dict[str, list[str]] = {}
    for layout in candidates:
        candidate = replace(plan, layout=layout)
        reason = objection(trial.module.model, plan.objective, layout) or trial.mismatch(candidate, Shortcuts())
        if reason is None:
            break
        refused.setdefault(reason, []).append(layout)
    else:
        candidate = replace(plan, alone_above=0)
    outcome = "Examples run one at a time" if candidate.alone_above == 0 else f"Using the {candidate.layout} layout"
    notices.extend(f"{outcome}, not {' or '.join(layouts)}: {reason}." for reason, layouts in refused.items())
    return candidate


def _exact_shortcuts(trial: "_Trial", plan: LayoutPlan, notices: list[str]) -> Shortcuts:
    wanted = ["kernels", "skip_last_mlp"]
    if plan.objective.per_token:
        wanted.append("select")
    accepted = Shortcuts(**dict.fromkeys(wanted, True))
    if trial.mismatch(plan, accepted) is not None:
        accepted = Shortcuts()
        for name in wanted:
            if trial.mismatch(plan, candidate := replace(accepted, **{name: True})) is None:
                accepted = candidate
    if not plan.objective.over_vocabulary:
        return accepted
    linear = is_linear(without_adapter(trial.module.model).get_output_embeddings())
    if accepted.select and linear and trial.mismatch(plan, chunked := replace(accepted, chunk=True)) is None:
        return chunked
    where = "the supervised positions of a micro-batch" if accepted.select else "every position"
    notices.append(f"This model's head cannot run in chunks, so logits for {where} are held at once.")
    return accepted


class _Trial:
    def __init__(
        self,
        module: ModelWithLoss,
        call: Callable[..., Any],
        agree: Callable[[bool], bool],
        samples: list[Example],
        plan: LayoutPlan,
        precision: str,
    ) -> None:
        self.module, self._call, self.agree, self._samples = module, call, agree, samples
        self._comparison = Comparison.in_training(module, precision)
        self._expected = self._run(replace(plan, alone_above=0), Shortcuts())

    def mismatch(self, plan: LayoutPlan, shortcuts: Shortcuts) -> str | None:
        """Why this way of running differs from the plain model, or None."""
        try:
            reason = self._compare(self._run(plan, shortcuts), shortcuts)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # an architecture that nobody foresaw can fail in any way
            reason = f"the model failed in it ({type(error).__name__}: {str(error).strip().splitlines()[:1]})"
        return None if self.agree(reason is None) else reason or "it did not match on another process"

    def _run(self, plan: LayoutPlan, shortcuts: Shortcuts) -> Inspection:
        self.module.shortcuts = shortcuts
        groups = [[sample] for sample in self._samples] if plan.alone_above == 0 else [self._samples]
        results = [self._call(micro_batch(group, plan), inspect=True) for group in groups]
        return Inspection(torch.stack([r.loss for r in results]).sum(), torch.cat([r.logits for r in results]).float())

    def _compare(self, found: Inspection, shortcuts: Shortcuts) -> str | None:
        expected = self._expected.logits
        if shortcuts.chunk:
            rule = LogitRule.of(without_adapter(self.module.model))
            expected = rule.apply_(ramp(expected.shape[1], expected.device)).expand(len(found.logits), -1)
        if found.logits.shape != expected.shape:
            return "it gave logits of another shape"
        loss_error = float((found.loss - self._expected.loss).abs() / self._expected.loss.abs().clamp(min=1))
        error, allowed = self._comparison.error(found.logits, expected), self._comparison.allowed
        if error <= allowed and loss_error <= allowed:
            return None
        return f"its logits differ from the plain model's by {error:.1e} (allowed: {allowed:.0e})"


def _samples(examples: Sequence[Example], objective: Objective) -> list[Example]:
    first = examples[0]
    # The ends of examples differ more than their starts do.
    pool = list(islice(cycle(chain.from_iterable(example.input_ids[-17:-1] or [0] for example in examples)), 32))
    start, end = first.input_ids[:1], first.input_ids[-1:]  # some heads look for these
    bodies = [pool[:14], pool[:6] + pool[16:19], pool[:6] + pool[20:22], pool[26:29], pool[26:29]]
    samples = []
    for index, body in enumerate(bodies):
        ids = start + body + end
        labels = first.labels
        if objective.has_decoder:
            labels = pool[index : 3 * index + 2] + end
        elif objective.per_token:
            labels = ids if objective.over_vocabulary else [0] * len(ids)
        types = None if first.token_type_ids is None else [0] * (len(ids) - 2) + first.token_type_ids[-1:] * 2
        samples.append(Example(ids, labels, types))
    return samples


def objection(model: Any, objective: Objective, layout: Layout) -> str | None:
    """Why the layout cannot be exact for this model, if it is known beforehand."""
    if layout == "padded":
        return None
    model = without_adapter(model)
    family, config = family_of(model.config), model.config.get_text_config()
    if layout == "shared" and (family != Family.CAUSAL or not getattr(config, "is_causal", True)):
        return "only in a causal model is a prefix independent of what follows it"
    if family == Family.SEQ2SEQ and not objective.has_decoder:
        return "a seq2seq model's classifier builds its decoder's input from the padded batch"
    if not upstream.uses_attention_interface(model):
        return "the model does not use the transformers attention interface"
    if any(isinstance(module, nn.Conv1d) for module in model.modules()):
        return "its convolutional or recurrent layers would carry state from one example into the next"
    if getattr(config, "attn_temperature_tuning", False):
        return "it scales attention by the place in the batch, not by the position ids"
    return None


def length_that_changes_positions(model: Any) -> int | None:
    """Dynamic and long RoPE change every position's angle once a batch holds a sequence longer than this."""
    config = model.config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    kinds = [rope] if "rope_type" in rope else [kind for kind in rope.values() if isinstance(kind, dict)]
    limits = [
        kind["original_max_position_embeddings"] if kind["rope_type"] == "longrope" else config.max_position_embeddings
        for kind in kinds
        if kind.get("rope_type") == "longrope" or "dynamic" in kind.get("rope_type", "")
    ]
    return int(min(limits)) if limits else None


def has_balancing_loss(model: Any) -> bool:
    config = model.config.get_text_config()
    return bool(getattr(config, "router_aux_loss_coef", 0))
