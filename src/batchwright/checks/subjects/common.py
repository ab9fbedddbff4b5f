"""Steps that are the same for a Trainer, a plain loop and a data loader."""

import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch

from batchwright.checks.findings import Finding, error_if, first_line, worked
from batchwright.checks.patching import Patches, changed
from batchwright.checks.profile import Profile
from batchwright.checks.rules import MEASURES
from batchwright.checks.scanning.collation import Fetched, fetch, not_tokenized
from batchwright.checks.scanning.ledger import Ledger, Trouble
from batchwright.checks.scanning.salvage import fields_of, holds_numbers, holds_text, named_batch
from batchwright.checks.scanning.scanner import Scanner
from batchwright.checks.scanning.splits import Split
from batchwright.checks.scanning.views import View, view_of
from batchwright.checks.subject import Subject
from batchwright.modeling.patching import evaluating

_FATAL_ON_A_GPU = ("id outside", "label outside", "segment outside", "too wide")
_LISTS = Trouble(
    "batch-not-tensors",
    "The batch holds Python lists where the model needs tensors.",
    'dataset = dataset.with_format("torch")  # in a collator of your own: return_tensors="pt"',
)


def open_scanner(subject: Subject, split: Split) -> Scanner:
    scanner = Scanner(split, subject, MEASURES)
    subject.ledgers.append(scanner.ledger)
    return scanner


def scan(
    scanner: Scanner, batches: Iterable[Fetched], look: Callable[[Fetched], View | None], *, as_given: bool = False
) -> Ledger:
    """`as_given`: the batch goes to the model unchanged, so whatever is wrong with it is a fault."""
    failed = False
    for fetched in batches:
        view = None if fetched.batch is None else look(fetched)
        if view is None and as_given and not fetched.troubles and (trouble := unusable(fetched, scanner.ledger.split)):
            fetched.troubles.append(trouble)
        scanner.add(fetched, view)
        failed |= not fetched.numbers
    scanner.flush()
    scanner.ledger.finished = not failed
    return scanner.ledger


def scan_split(subject: Subject, split: Split, look: Callable[[Fetched], View | None], *, as_given: bool) -> Ledger:
    return scan(open_scanner(subject, split), fetch(split, subject), look, as_given=as_given)


def plain_view(subject: Subject, fetched: Fetched) -> View | None:
    return view_of(subject.profile, named_batch(fetched.batch)) if subject.profile else None


def stray_text(fetched: Fetched, error: BaseException) -> Trouble | None:
    """A loop that moves every value of a batch to the device trips over a list of strings."""
    columns = [name for name, value in named_batch(fetched.batch).items() if holds_text(value)]
    if not (columns and isinstance(error, AttributeError) and isinstance(error.obj, list | tuple)):
        return None
    message = f"The batch still holds the text of {', '.join(columns)}, which the loop takes for a tensor."
    return Trouble("unexpected-column", message, f"dataset = dataset.remove_columns({columns})")


def is_safe(subject: Subject, ledger: Ledger) -> bool:
    """An index out of range on a GPU would end the user's process, not raise."""
    on_cpu = subject.profile is None or subject.profile.device.type == "cpu"
    return on_cpu or not any(ledger[fact].any() for fact in _FATAL_ON_A_GPU)


def unusable(fetched: Fetched, split: Split) -> Trouble | None:
    """Why a batch that was collated holds no tensor of ids."""
    if fetched.batch is None or not fetched.rows:
        return None
    batch, row = named_batch(fetched.batch), fields_of(fetched.rows[0]) | split.dropped_columns
    if isinstance(batch.get("input_ids"), list):
        return _LISTS
    tokens = any(getattr(value, "ndim", 0) > 1 for value in batch.values())
    return not_tokenized(row) if holds_text(row) and not tokens and "input_ids" not in batch else None


def lacks_labels(ledger: Ledger) -> bool:
    """Rows whose labels the collator choked on do have labels."""
    if not len(ledger) or ledger.kind == "other" or {"label-type-mismatch", "missing-labels"} & set(ledger.troubles):
        return False
    return not ledger["labelled"].any() and ledger.samples["row"][0].target is None


def report_missing_labels(subject: Subject, ledger: Ledger, *, severe: bool = True) -> None:
    view = ledger.samples["row"][0]
    dropped = ledger.split.dropped_columns
    columns = fields_of(view.rows[0]) | view.inputs | dropped if view.rows else view.inputs
    others = [name for name, value in columns.items() if holds_numbers(value) and not _is_input(name)]
    likely = min(others, key=lambda name: ("label" not in name, "id" in name), default=None)
    if ledger.kind in ("causal", "masked") and likely is None:
        fix = f"collator = DataCollatorForLanguageModeling(tokenizer, mlm={ledger.kind == 'masked'})"
    elif likely is None:
        fix = 'dataset = dataset.add_column("labels", labels)'
    else:
        fix = f'dataset = dataset.rename_column("{"label" if likely == "labels" else likely}", "labels")'
    message = f'The model gets no "labels" with the {ledger.split.name} rows, so it gives no loss.'
    evidence = f"it gets only {', '.join(view.inputs)}"
    severity = error_if(severe)
    subject.findings.append(Finding("missing-labels", severity, message, evidence, ledger.location(), fix))
    if likely in dropped:
        message = f'Trainer removes the column "{likely}", because the model has no argument of that name.'
        evidence = f"removed: {', '.join(dropped)}"
        subject.findings.append(Finding("column-dropped", severity, message, evidence, ledger.location(), fix))


def _is_input(name: str) -> bool:
    return name.endswith(("input_ids", "_mask", "token_type_ids", "position_ids", "_mapping")) or name.startswith("__")


def lend_pad_id(subject: Subject, profile: Profile, patches: Patches) -> None:
    """A decoder classifies from a row's last token, which in a batch it can find only by the pad id."""
    config = profile.text_config
    if profile.kind != "classify" or getattr(config, "pad_token_id", None) is not None:
        return
    error = _error_on_two_rows(profile)
    patches.enter_context(changed(config, "pad_token_id", profile.pad or profile.eos or 0))
    if error is not None and _error_on_two_rows(profile) is None:
        message = "The model's config has no pad_token_id, which its classifier needs for batches of several rows."
        fix = worked("model.config.pad_token_id = tokenizer.pad_token_id")
        finding = Finding("no-pad-token", "error", message, first_line(error), subject.place("model"), fix)
        subject.findings.append(finding)


def _error_on_two_rows(profile: Profile) -> Exception | None:
    try:
        with evaluating(profile.model):
            profile.model(input_ids=torch.full((2, 3), 5, device=profile.device))
    except Exception as error:
        return error
    return None


@contextmanager
def left_as_found(model: Any) -> Iterator[None]:
    """Gradients, buffers, modes, the inferred problem type and every random state are put back."""
    parameters = [(parameter, parameter.grad) for parameter in model.parameters()]
    buffers = [(buffer, buffer.clone()) for name, buffer in model.named_buffers() if "running_" in name]
    modes = [(module, module.training) for module in model.modules()]
    states = random.getstate(), np.random.get_state()
    with Patches() as patches, torch.random.fork_rng(devices=range(torch.cuda.device_count())):
        with suppress(AttributeError):
            patches.enter_context(changed(model.config, "problem_type", model.config.problem_type))
        model.zero_grad(set_to_none=True)
        try:
            yield
        finally:
            for parameter, gradient in parameters:
                parameter.grad = gradient
            for buffer, value in buffers:
                buffer.copy_(value)
            for module, training in modes:
                module.training = training
            random.setstate(states[0])
            np.random.set_state(states[1])
