"""Batches that cannot be made, or that have the wrong shape or type."""

from collections.abc import Iterator

import torch

from batchwright.checks.findings import Finding, error_if, first_line
from batchwright.checks.scanning.collation import SQUEEZE_FIX
from batchwright.checks.scanning.ledger import Ledger
from batchwright.checks.scanning.sheets import Sheet
from batchwright.checks.scanning.views import Array, View
from batchwright.checks.subject import Subject

_OF_THE_COLLATOR = ("ragged-batch", "no-pad-token", "batch-not-tensors")
_TO_CLASS_IDS = 'from datasets import Value\ndataset = dataset.cast_column("labels", Value("int64"))'
_TO_NUMBERS = 'from datasets import Value\ndataset = dataset.cast_column("labels", Value("float32"))'
_TO_FLAGS = """# map() keeps a column's type, so cast it.
from datasets import Sequence, Value
dataset = dataset.cast_column("labels", Sequence(Value("float32")))"""


def measure(sheet: Sheet) -> dict[str, Array]:
    return {
        "not a matrix": sheet.per_view([view.inputs["input_ids"].ndim != 2 for view in sheet.views]),
        "wrong type": sheet.per_view([_type_fault(view, sheet.profile.config) is not None for view in sheet.views]),
    }


def collation_faults(subject: Subject, ledger: Ledger) -> Iterator[Finding]:
    for rule, affected in ledger.troubles.items():
        by_batch = affected.trouble.only is None and len(set(affected.numbers)) < ledger.read
        evidence = ["the batches that hold " * by_batch + ledger.which(affected.numbers)]
        evidence += [first_line(affected.error)] if affected.error else []
        location = ledger.location(rule in _OF_THE_COLLATOR)
        yield Finding(rule, "error", affected.trouble.message, "\n".join(evidence), location, affected.trouble.fix)


def extra_dimension(subject: Subject, ledger: Ledger) -> Iterator[Finding]:
    if not ledger["not a matrix"].any() or not ledger.profile or "MultipleChoice" in ledger.profile.name:
        return
    shape = tuple(ledger.samples["not a matrix"][0].inputs["input_ids"].shape)
    if len(shape) == 1:
        cause, fix = "The batch dimension is missing.", "# Use squeeze(1), not squeeze(), and batch with a DataLoader."
    elif shape[1] == 1:
        cause = 'Each row kept the batch dimension that return_tensors="pt" adds.'
        fix = "encoded = {name: value[0] for name, value in encoded.items()}  # or leave out return_tensors"
    else:
        cause, fix = f"Each row holds {shape[1]} texts; join them, or make them rows of their own.", SQUEEZE_FIX
    message = f"input_ids has the shape {shape}, but the model needs (rows, tokens). {cause}"
    yield ledger.finding("extra-dimension", "error", "not a matrix", message, fix)


def label_type(subject: Subject, ledger: Ledger) -> Iterator[Finding]:
    """What a loss accepts changes with torch's version, so only a crash makes this an error."""
    if not ledger["wrong type"].any() or not ledger.profile:
        return
    view = ledger.samples["wrong type"][0]
    fault = _type_fault(view, ledger.profile.config)
    if fault and view.target is not None and (subject.step_crashes or view.classes == 1):
        more = f"labels: {view.target.dtype}, shape {tuple(view.target.shape)}"
        severity = error_if(subject.step_crashes)
        yield ledger.finding("label-type-mismatch", severity, "wrong type", *fault, more=more)


def _type_fault(view: View, config: object) -> tuple[str, str] | None:
    target = view.target
    if target is None or not len(view.ids):
        return None
    floats, per_row = target.is_floating_point(), target.numel() // len(view.ids)
    if view.outside is not None and view.outside.classes is None:
        right = floats and target.dtype != torch.float64
        return None if right else ("This loss needs float32 targets.", "labels = labels.float()")
    if view.outside is None and view.kind == "classify":
        if view.classes == 1:
            message = "With num_labels=1 the model does regression, which needs float32 labels, not class ids."
            return None if floats and target.dtype != torch.float64 else (message, _TO_NUMBERS)
        if per_row == view.classes:
            message = "Each row has a flag for every class, and the multi-label loss needs those as floats."
            return None if floats else (message, _TO_FLAGS)
        if per_row > 1 or (not floats and getattr(config, "problem_type", None) == "multi_label_classification"):
            message = f"Each row has {per_row} label(s), where a multi-label model needs {view.classes} flags."
            return message, "labels = [float(number in row_labels) for number in range(model.config.num_labels)]"
    if view.kind != "other" and target.dtype != torch.int64:
        message = f"The loss needs class ids as int64, but the labels are {str(target.dtype).removeprefix('torch.')}."
        message += " (For regression, set num_labels=1.)" * (floats and view.kind == "classify")
        return message, _TO_CLASS_IDS if view.kind == "classify" else "labels = labels.long()"
    return None


RULES = (collation_faults, extra_dimension, label_type)
