"""Check a model and a data loader whose batches go to `model(**batch)`."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from batchwright.checks.patching import Patches
from batchwright.checks.scanning.collation import Fetched
from batchwright.checks.scanning.salvage import named_batch
from batchwright.checks.scanning.splits import Split
from batchwright.checks.scanning.views import View
from batchwright.checks.spy import ModelSpy
from batchwright.checks.subject import Subject
from batchwright.checks.subjects import common
from batchwright.checks.subjects.gradients import judge_gradients
from batchwright.checks.verdict import apply_rules

_REAL_STEPS = 2


def examine_loader(subject: Subject, model: Any, loader: Any) -> None:
    profile, first = subject.use_model(model), list[Fetched]()
    split = Split.of_loader("train", getattr(loader, "base_dataloader", loader), place=subject.places.get("train"))
    with common.left_as_found(model), Patches() as patches:
        if split.batch_size != 1:
            common.lend_pad_id(subject, profile, patches)
        ledger = common.scan_split(subject, split, partial(_look, subject, first), as_given=True)
        if common.lacks_labels(ledger):
            common.report_missing_labels(subject, ledger, severe=False)
        elif first and common.is_safe(subject, ledger):
            _try_training(subject, model, first)
        else:
            subject.not_covered("A whole forward and backward pass: none could be made.")
        apply_rules(subject)


def _look(subject: Subject, first: list[Fetched], fetched: Fetched) -> View | None:
    view = common.plain_view(subject, fetched)
    if view is not None and len(first) < _REAL_STEPS:
        first.append(fetched)
    return view


def _try_training(subject: Subject, model: Any, batches: list[Fetched]) -> None:
    spy = ModelSpy(subject.step_crashes.append)
    model.train()
    for fetched in batches:
        named = fetched.batch if isinstance(fetched.batch, Mapping) else named_batch(fetched.batch)
        inputs = {name: value.to(model.device) if torch.is_tensor(value) else value for name, value in named.items()}
        try:
            with spy.watching():
                model(**inputs).loss.backward()
        except Exception as error:
            subject.step_crashes.append(error)
    if not subject.step_crashes:
        subject.covered(f"Forward and backward passes on {len(batches)} batch(es), with no optimizer step.")
    judge_gradients(subject, model, [], cut_off=spy.cut_off)
