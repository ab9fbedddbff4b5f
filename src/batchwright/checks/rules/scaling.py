"""What works on this CPU and breaks on GPUs: DeepSpeed configs, precision, and values that cannot be split."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from batchwright.checks.findings import Finding, error_if
from batchwright.checks.scanning.ledger import Ledger
from batchwright.checks.subject import Subject
from batchwright.deepspeed_config import find_conflicts

LAUNCH_FIX = "# Or start one process for each GPU, which splits nothing: torchrun --nproc-per-node N train.py"


def deepspeed_conflicts(subject: Subject) -> Iterator[Finding]:
    if subject.deepspeed is None:
        return
    config, settings = subject.deepspeed
    processes = subject.options.processes or 1
    subject.covered(f"The DeepSpeed config, for {processes} process(es), without starting DeepSpeed.")
    for conflict in find_conflicts(config, replace(settings, processes=processes)):
        evidence = f"DeepSpeed key: {conflict.key}"
        if conflict.key == "train_batch_size" and subject.options.processes is None:
            evidence += "\njudged for one process; if you launch more, say so with --processes"
        location = subject.place("deepspeed")
        yield Finding(
            "deepspeed-conflict", error_if(conflict.fatal), conflict.message, evidence, location, conflict.fix
        )


def precision_conflicts(subject: Subject) -> Iterator[Finding]:
    asked, location = subject.asked, subject.place("arguments")
    if asked.get("fp16") and asked.get("bf16"):
        message = "fp16 and bf16 are both switched on."
        yield Finding("precision-conflict", "error", message, "fp16=True, bf16=True", location, "bf16=True, fp16=False")
    elif asked.get("fp16") and subject.profile and subject.deepspeed is None and not asked.get("quantized"):
        trained = {p.dtype for p in subject.profile.model.parameters() if p.requires_grad}
        if halves := trained & {torch.float16, torch.bfloat16}:
            message = "fp16 training needs float32 weights to update; on a GPU the gradient scaler refuses these."
            fix = "for parameter in model.parameters():\n    if parameter.requires_grad:\n"
            fix += "        parameter.data = parameter.data.float()"
            severity = error_if(subject.options.processes)
            yield Finding("precision-conflict", severity, message, f"trainable weights: {halves.pop()}", location, fix)


def uses_data_parallel(subject: Subject) -> bool:
    """A Trainer that is started with plain `python` wraps the model in DataParallel when it sees several GPUs."""
    by_trainer = subject.ledgers[0].split.for_trainer and subject.deepspeed is None
    spread = any(subject.asked.get(name) for name in ("device_map", "fsdp", "distributed"))
    return bool(subject.asked.get("data_parallel") or (by_trainer and not spread))


def values_that_cannot_be_split(subject: Subject, ledger: Ledger) -> Iterator[Finding]:
    dispatched = ledger.split.streams and ledger.split.for_trainer and subject.asked.get("dispatches", False)
    if "row" not in ledger.samples or not (dispatched or uses_data_parallel(subject)):
        return
    inputs, several = ledger.samples["row"][0].inputs, (subject.options.processes or 1) > 1
    tensors = {name: value for name, value in inputs.items() if torch.is_tensor(value)}
    if ledger.split.for_trainer:  # what it would pass to several GPUs is asked of the Trainer itself
        tensors.pop("num_items_in_batch", None)
    scalars = [name for name, value in tensors.items() if not value.ndim]
    uneven = [name for name, value in tensors.items() if value.ndim and len(value) != len(inputs["input_ids"])]
    if scalars and dispatched:
        message = f"{scalars[0]} in the batch is a scalar, and Accelerate joins and splits a stream's batches by rows."
        fix = 'TrainingArguments(..., accelerator_config={"dispatch_batches": False})'
        yield Finding("scalar-in-batch", "error", message, f"{scalars[0]} has the shape ()", ledger.location(True), fix)
    elif scalars or (uneven and several):
        name = (scalars or uneven)[0]
        outcome = "cannot split it" if scalars else "would give each GPU a piece of it"
        message = f"{name} in the batch has no row dimension, so on several GPUs DataParallel {outcome}."
        fix = f'batch["{name}"] = batch["{name}"].expand(len(batch["input_ids"]))\n' * bool(scalars) + LAUNCH_FIX
        evidence = f"{name} has the shape {tuple(tensors[name].shape)}"
        yield Finding("scalar-in-batch", error_if(several and scalars), message, evidence, ledger.location(True), fix)
