"""Take down the settings of a Trainer, an Accelerator or DeepSpeed as given, then make them harmless on a CPU."""

import copy
import difflib
import inspect
import json
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import transformers
from accelerate import Accelerator

from batchwright.checks.findings import first_line, worked
from batchwright.checks.patching import Patches
from batchwright.checks.places import argument_origin, here
from batchwright.checks.subject import Subject
from batchwright.deepspeed_config import RunSettings

_RENAMED = {
    "evaluation_strategy": "eval_strategy",
    "tokenizer": "processing_class",
    "max_seq_length": "max_length",
    "max_length": "max_seq_length",
    "warmup_ratio": "warmup_steps",
    "no_cuda": "use_cpu",
    "per_gpu_train_batch_size": "per_device_train_batch_size",
    "per_gpu_eval_batch_size": "per_device_eval_batch_size",
    "push_to_hub_token": "hub_token",
    "push_to_hub_model_id": "hub_model_id",
}
_SWITCHED_OFF = (
    "fp16",
    "bf16",
    "fp16_full_eval",
    "bf16_full_eval",
    "tf32",
    "torch_compile",
    "use_liger_kernel",
    "fsdp",
)
Original = Callable[..., Any]


def watch_arguments(patches: Patches, subject: Subject) -> None:
    def forgive(*classes: Any) -> None:
        for cls in classes:
            patches.wrap(cls, "__init__", partial(_without_removed_arguments, subject))

    def forgive_trl(module: ModuleType) -> None:
        own = [cls for cls in vars(module).values() if isinstance(cls, type) and cls.__module__ == module.__name__]
        forgive(*(cls for cls in own if issubclass(cls, transformers.Trainer | transformers.TrainingArguments)))

    forgive(transformers.Trainer, transformers.Seq2SeqTrainer)
    forgive(transformers.TrainingArguments, transformers.Seq2SeqTrainingArguments)
    patches.when_imported("trl.trainer.*", forgive_trl)
    patches.wrap(transformers.TrainingArguments, "__post_init__", partial(_for_the_cpu, subject))
    patches.wrap(Accelerator, "__init__", partial(_plain_accelerator, subject))
    patches.when_imported("deepspeed", lambda module: patches.set(module, "initialize", partial(_initialize, subject)))


def _without_removed_arguments(subject: Subject, original: Original, self: Any, *args: Any, **kwargs: Any) -> None:
    """Decorators accept some names that a signature lacks, so only a refusal counts."""
    known = inspect.signature(original).parameters
    while True:
        try:
            original(self, *args, **kwargs)
            return
        except TypeError as error:
            name = next(iter(re.findall(r"unexpected keyword argument '(\w+)'", str(error))), "")
            if name not in kwargs or name in known:
                raise
            fix = _move_argument(name, kwargs, known)
            message = f"{type(self).__name__} has no argument {name} in the installed version."
            subject.found("removed-argument", message, first_line(error), worked(fix))


def _move_argument(name: str, kwargs: dict[str, Any], known: Any) -> str:
    value, settings = kwargs.pop(name), kwargs.get("args")
    shown = repr(value) if isinstance(value, str | int | float) else name
    renamed = _RENAMED.get(name, name)
    for new in [renamed] if renamed in known else difflib.get_close_matches(name, known, n=1, cutoff=0.9):
        kwargs.setdefault(new, value)
        return f"{new}={shown}  # in place of {name}"
    for new in (name, renamed):
        if "args" in known and hasattr(settings, new):
            setattr(settings, new, value)
            return f"args = {type(settings).__name__}(..., {new}={shown})"
    return f"# Remove {name}={shown}."


def _for_the_cpu(subject: Subject, original: Original, args: Any) -> None:
    subject.places["arguments"] = here()
    given = {name: getattr(args, name, None) for name in _SWITCHED_OFF}
    subject.asked |= {name: value for name, value in given.items() if value}  # a copy of the arguments comes here again
    for name in (name for name, value in given.items() if value):
        subject.substituted(f"{name} was switched off.")
        setattr(args, name, type(given[name])())
    if args.deepspeed:
        subject.asked["deepspeed"] = _config_of(args.deepspeed)
        subject.places["deepspeed"] = argument_origin(here(), "deepspeed", 99, subject.files)
    if args.push_to_hub:
        subject.held_back("Pushing to the hub.")
    if args.report_to not in (None, "none", ["none"], []):
        subject.held_back(f"Reporting to {args.report_to}.")
    args.deepspeed, args.push_to_hub, args.report_to, args.use_cpu, args.ddp_backend = None, False, "none", True, None
    args.torch_compile_backend = args.torch_compile_mode = None
    original(args)


def _config_of(given: Any) -> dict[str, Any]:
    if isinstance(given, dict):
        return copy.deepcopy(given)
    text = given if str(given).lstrip().startswith("{") else Path(given).read_text(encoding="utf-8")
    return dict(json.loads(text))


def _plain_accelerator(subject: Subject, original: Original, self: Any, *args: Any, **kwargs: Any) -> None:
    precision, plugin = kwargs.pop("mixed_precision", None), kwargs.pop("deepspeed_plugin", None)
    if precision in ("fp16", "bf16", "fp8"):
        subject.asked[precision] = True
        subject.substituted(f"{precision} was switched off.")
    if hasattr(plugin, "deepspeed_config"):
        steps = kwargs.get("gradient_accumulation_steps")
        precisions = {name: name == precision for name in ("fp16", "bf16") if precision}
        subject.deepspeed = (
            copy.deepcopy(plugin.deepspeed_config),
            RunSettings(accumulation_steps=steps, **precisions),
        )
        subject.places["deepspeed"] = here()
    for name in ("log_with", "fsdp_plugin", "dynamo_backend"):
        kwargs.pop(name, None)
    original(self, *args, **kwargs)


class _Engine(torch.nn.Module):
    """As much of DeepSpeed's engine as a loop uses."""

    device, local_rank, global_rank, world_size = torch.device("cpu"), 0, 0, 1

    def __init__(self, module: Any) -> None:
        super().__init__()
        self.module = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def backward(self, loss: Any) -> None:
        loss.backward()

    def step(self) -> None:
        pass


def _initialize(subject: Subject, args: Any = None, model: Any = None, optimizer: Any = None, **kwargs: Any) -> Any:
    config = _config_of(kwargs.get("config") or kwargs.get("config_params") or args.deepspeed_config)
    subject.deepspeed, subject.places["deepspeed"] = (config, RunSettings(fills_auto=False)), here()
    subject.substituted("The plain model stood in for DeepSpeed's engine.")
    size, rows = config.get("train_micro_batch_size_per_gpu"), kwargs.get("training_data")
    settings: dict[str, Any] = {
        "batch_size": size if isinstance(size, int) else 2,
        "collate_fn": kwargs.get("collate_fn"),
    }
    loader = None if rows is None else torch.utils.data.DataLoader(rows, **settings)
    return _Engine(model), optimizer, loader, kwargs.get("lr_scheduler")
