"""Two experiments on the installed Trainer: does accumulation change the loss, and what would several GPUs be given?"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
import transformers

from batchwright.checks.findings import Finding
from batchwright.checks.patching import Patches, changed
from batchwright.checks.rules.scaling import LAUNCH_FIX, uses_data_parallel
from batchwright.checks.scanning.collation import Fetched
from batchwright.checks.subject import Subject
from batchwright.checks.subjects.trainer_step import Stepper
from batchwright.modeling.patching import evaluating

_ACCUMULATION_FIX = """# With no accumulation the loss is exact. Otherwise, in a loss of your own:
loss = cross_entropy(logits, labels, reduction="sum") / num_items_in_batch"""


def try_accumulation(subject: Subject, trainer: Any, stepper: Stepper, chosen: Sequence[Fetched]) -> None:
    """Two rows as one batch, then as two micro-batches of one step."""
    if trainer.args.gradient_accumulation_steps == 1 or subject.profile is None:
        return
    with suppress(Exception):
        whole = _two_unlike_rows(subject, chosen)
        halves = [{name: value[[row]] for name, value in whole.items()} for row in range(2)]
        together, apart = (_step_loss(trainer, stepper, batches) for batches in ([whole], halves))
        if abs(apart - together) > subject.profile.tolerance * abs(together):
            message = "A step's loss changes with how its rows are split into micro-batches."
            evidence = f"two rows give {together:.4f} in one batch, and {apart:.4f} accumulated from two"
            location = subject.place("arguments")
            subject.findings.append(
                Finding("accumulation-scale", "warning", message, evidence, location, _ACCUMULATION_FIX)
            )
        subject.covered("Gradient accumulation, against the same rows in one batch.")
        return
    subject.not_covered("Gradient accumulation: these batches cannot be split by rows.")


def _two_unlike_rows(subject: Subject, chosen: Sequence[Fetched]) -> dict[str, Any]:
    batch = chosen[0].batch
    if len(batch["input_ids"]) < 2:
        batch = subject.ledgers[0].split.collate([dict(chosen[index].rows[0]) for index in (0, -1)])
    labels = batch.get("labels", batch["input_ids"])
    order = (labels.reshape(len(labels), -1) != -100).sum(1).argsort()
    return {name: value[[int(order[0]), int(order[-1])]] for name, value in batch.items()}


def _step_loss(trainer: Any, stepper: Stepper, batches: list[Any]) -> float:
    losses: list[float] = []
    model, count = trainer.model, stepper.item_count(batches)
    with evaluating(model), Patches() as patches:
        patches.set(model, "train", lambda mode=True: model)
        patches.set(trainer.accelerator, "backward", lambda loss, **_: losses.append(float(loss)))
        patches.set(trainer, "current_gradient_accumulation_steps", len(batches))
        divides = trainer.accelerator.gradient_accumulation_steps > 1  # in some versions this is Accelerate's job
        with changed(trainer.args, "gradient_accumulation_steps", len(batches)):
            for batch in batches:
                stepper.step(batch, count)
    return sum(losses) / (len(batches) if divides else 1)


class _Seen(Exception):
    pass


def try_several_devices(subject: Subject, trainer: Any, stepper: Stepper, batch: Any) -> None:
    """Let the Trainer believe that it has N GPUs, and look at what it hands to the model."""
    devices = subject.options.processes or 1
    if devices == 1 or not isinstance(batch, Mapping) or not uses_data_parallel(subject):
        return
    given: dict[str, Any] = {}

    def note(module: Any, args: Any, kwargs: dict[str, Any]) -> None:
        given.update(kwargs)
        raise _Seen

    hook = trainer.model.register_forward_pre_hook(note, with_kwargs=True)
    with hook, changed(trainer.args, "_n_gpu", devices), suppress(Exception):
        stepper.step(batch, stepper.item_count([batch]))
    if given:
        subject.covered(f"What Trainer would hand to DataParallel on {devices} GPUs.")
    for name, value in given.items():
        if torch.is_tensor(value) and not value.ndim and name not in batch:
            message = f"On {devices} GPUs this Trainer hands DataParallel {name} as a scalar, which cannot be split."
            evidence = f"transformers {transformers.__version__}; {name} has the shape ()"
            fix = f"# Upgrade: pip install -U transformers\n{LAUNCH_FIX}"
            subject.findings.append(
                Finding("scalar-in-batch", "error", message, evidence, subject.place("training"), fix)
            )
