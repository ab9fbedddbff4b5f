"""What is learned from a plain loop's steps: where a batch's parts go, when rows repeat, how losses add up."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from batchwright.checks.findings import Finding
from batchwright.checks.profile import IGNORE
from batchwright.checks.scanning.collation import Fetched
from batchwright.checks.scanning.ledger import Ledger
from batchwright.checks.scanning.salvage import named_batch
from batchwright.checks.scanning.views import SEQUENCE_KINDS, View, view_of
from batchwright.checks.spy import Call, Loss
from batchwright.checks.subject import Subject
from batchwright.modeling.patching import evaluating

_STEPS_JUDGED = 50
_FEWEST_REPEATS = 64


class Routes:
    """Which part of a batch became which input, so that batches which the loop never takes can be judged too."""

    def __init__(self) -> None:
        self._inputs: dict[str, Any] | None = None
        self._loss: tuple[Any, Loss] | None = None
        self._made_in_the_loop: set[str] = set()

    @property
    def takes_ids_as_given(self) -> bool:
        return self._inputs is not None and "input_ids" in self._inputs

    def learn(self, fetched: Fetched | None, view: View) -> None:
        if fetched is None or fetched.batch is None:
            return
        parts = _parts(fetched.batch)
        given = {name: value for name, value in view.inputs.items() if torch.is_tensor(value)}
        found = {name: _source(value, parts, name) for name, value in given.items()}
        self._made_in_the_loop |= {name for name, key in found.items() if key is None}
        self._inputs = {name: key for name, key in found.items() if name not in self._made_in_the_loop}
        source = _source(view.outside.targets, parts, "labels") if view.outside else None
        plain = view.outside and source is not None and view.outside.reduction != "none"
        self._loss = (source, view.outside) if plain and view.outside else None
        if view.outside:
            self._inputs.pop("labels", None)

    def view(self, subject: Subject, fetched: Fetched) -> View | None:
        if subject.profile is None:
            return None
        if self._inputs is None:
            return view_of(subject.profile, named_batch(fetched.batch))
        parts = _parts(fetched.batch)
        inputs = {name: parts[key] for name, key in self._inputs.items() if key in parts}
        losses = [replace(self._loss[1], targets=parts[self._loss[0]])] if self._loss and self._loss[0] in parts else []
        view = view_of(subject.profile, inputs, losses)
        if view is not None and "attention_mask" in self._made_in_the_loop:
            view.mended = True
        return view

    def try_forward(self, subject: Subject, ledger: Ledger) -> None:
        if ledger.profile is None or subject.step_crashes:
            return
        inputs = ledger.samples["row"][0].inputs
        if ledger.profile.kind == "seq2seq" and not {"labels", "decoder_input_ids"} & set(inputs):
            return
        try:
            with evaluating(ledger.profile.model):
                ledger.profile.model(
                    **{name: value[:2] if getattr(value, "ndim", 0) else value for name, value in inputs.items()}
                )
        except Exception as error:
            subject.step_crashes.append(error)
        else:
            subject.covered(f"A forward pass on a batch of {ledger.split.name}.")


def _parts(batch: Any) -> dict[Any, Any]:
    if isinstance(batch, Mapping):
        return {(key, *inner): part for key, value in batch.items() for inner, part in _parts(value).items()}
    if isinstance(batch, list | tuple) and len(batch) < 10:
        return _parts(dict(enumerate(batch)))
    return {(): batch} if torch.is_tensor(batch) else {}


def _source(value: torch.Tensor, parts: dict[Any, Any], name: str) -> Any:
    flat = value.flatten()
    same = [key for key, part in parts.items() if part.numel() == len(flat) and bool((part.flatten() == flat).all())]
    fitting = [key for key in same if name == "labels" or parts[key].shape == value.shape]
    return min(fitting, key=lambda key: name not in key, default=None)


class Repeats:
    """Where the loop cuts its own batches, the second epoch shows only in that the rows come again."""

    def __init__(self) -> None:
        self._digests: dict[str, set[int]] = {}
        self._repeated = 0
        self.all_seen = False

    def seen(self, split: str, view: View) -> bool:
        rows = view.ids if view.mask is None else [row[mask] for row, mask in zip(view.ids, view.mask, strict=True)]
        targets = view.labels if view.labels is not None else [view.ids[0, :0]] * len(view.ids)
        digests = {hash(row.tobytes() + own[own != IGNORE].tobytes()) for row, own in zip(rows, targets, strict=True)}
        known = self._digests.setdefault(split, set())
        again = digests <= known
        known |= digests
        if split == "train":
            self._repeated = self._repeated + len(view.ids) if again else 0
            self.all_seen |= self._repeated >= max(_FEWEST_REPEATS, len(known))
        return again


class Accumulation:
    """The gradient that reaches a mean loss is its weight in the step; it must follow the micro-batch's share."""

    def __init__(self) -> None:
        self._open: list[tuple[float, int]] = []
        self._steps: list[list[tuple[float, int]]] = []

    def add(self, call: Call, view: View) -> None:
        weight = view.outside.weight if view.outside else call.weight
        if weight is None or view.labels is None or len(self._steps) >= _STEPS_JUDGED:
            return
        if view.outside is None or view.outside.reduction == "mean":
            labels = view.labels[:, 1:] if view.kind == "causal" else view.labels
            count = int((labels != IGNORE).sum()) if view.kind in SEQUENCE_KINDS else len(labels)
            self._open += [(float(weight), count)] * ("num_items_in_batch" not in call.inputs)

    def end_step(self) -> None:
        self._steps += [self._open] if len(self._open) > 1 else []
        self._open = []

    def judge(self, subject: Subject) -> None:
        for step in self._steps[: max(1, len(self._steps) - 1)]:  # the last step may be short
            weights, counts = zip(*step, strict=True)
            if any(abs(weight - count / max(sum(counts), 1)) > 0.02 * weight for weight, count in step):
                message = "A step's loss changes with how its rows are split into micro-batches."
                evidence = (
                    f"micro-batches of {list(counts[:8])} targets get the weights {[round(w, 3) for w in weights[:8]]}"
                )
                fix = "(loss * targets_in_this_batch / targets_in_the_whole_step).backward()"
                location = subject.place("training")
                subject.findings.append(Finding("accumulation-scale", "warning", message, evidence, location, fix))
                return
