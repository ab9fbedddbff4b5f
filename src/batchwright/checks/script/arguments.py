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

from batchwright.checks.code_lines import argument_origin, here
from batchwright.checks.events import ArgumentRefused
from batchwright.checks.findings import first_line
from batchwright.checks.hooks import Hooks
from batchwright.checks.observations import Observations
from batchwright.deepspeed_config import ExpectedSettings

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


def watch_arguments(hooks: Hooks, seen: Observations) -> None:
    def forgive(*classes: Any) -> None:
        for cls in classes:
            hooks.wrap(cls, "__init__", partial(_without_removed_arguments, seen))

    def forgive_trl(module: ModuleType) -> None:
        own = [cls for cls in vars(module).values() if isinstance(cls, type) and cls.__module__ == module.__name__]
        forgive(*(cls for cls in own if issubclass(cls, transformers.Trainer | transformers.TrainingArguments)))

    forgive(transformers.Trainer, transformers.Seq2SeqTrainer)
    forgive(transformers.TrainingArguments, transformers.Seq2SeqTrainingArguments)
    hooks.when_imported("trl.trainer.*", forgive_trl)
    hooks.wrap(transformers.TrainingArguments, "__post_init__", partial(_for_the_cpu, seen))
    hooks.wrap(Accelerator, "__init__", partial(_plain_accelerator, seen))
    hooks.when_imported("deepspeed", lambda module: hooks.set(module, "initialize", partial(_initialize, seen)))


def _without_removed_arguments(seen: Observations, original: Original, self: Any, *args: Any, **kwargs: Any) -> None:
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
            value = kwargs.pop(name)
            shown = repr(value) if isinstance(value, str | int | float) else name
            accepted = _pass_another_way(name, value, kwargs, known)
            refusal = ArgumentRefused(
                type(self).__name__, name, shown, first_line(error), seen.location(here()), *accepted
            )
            seen.events.append(refusal)


def _pass_another_way(name: str, value: Any, kwargs: dict[str, Any], known: Any) -> tuple[str | None, str | None]:
    """Gives the argument's new name, and the class of the settings that took it."""
    renamed, settings = _RENAMED.get(name, name), kwargs.get("args")
    for new in [renamed] if renamed in known else difflib.get_close_matches(name, known, n=1, cutoff=0.9):
        kwargs.setdefault(new, value)
        return new, None
    for new in (name, renamed):
        if "args" in known and hasattr(settings, new):
            setattr(settings, new, value)
            return new, type(settings).__name__
    return None, None


def _for_the_cpu(seen: Observations, original: Original, args: Any) -> None:
    seen.lines.arguments = here()
    given = {name: getattr(args, name, None) for name in _SWITCHED_OFF}
    for name in ("fp16", "bf16", "fp16_full_eval", "bf16_full_eval", "fsdp"):
        if given[name]:  # never back to False: a copy of the arguments comes here again
            setattr(seen.asked, name, True)
    for name in (name for name, value in given.items() if value):
        seen.substituted(f"{name} was switched off.")
        setattr(args, name, type(given[name])())
    if args.deepspeed:
        seen.asked.deepspeed_config = _config_of(args.deepspeed)
        seen.lines.deepspeed = argument_origin(here(), "deepspeed", 99, seen.files)
    if args.push_to_hub:
        seen.held_back("Pushing to the hub.")
    if args.report_to not in (None, "none", ["none"], []):
        seen.held_back(f"Reporting to {args.report_to}.")
    args.deepspeed, args.push_to_hub, args.report_to, args.use_cpu, args.ddp_backend = None, False, "none", True, None
    args.torch_compile_backend = args.torch_compile_mode = None
    original(args)


def _config_of(given: Any) -> dict[str, Any]:
    if isinstance(given, dict):
        return copy.deepcopy(given)
    text = given if str(given).lstrip().startswith("{") else Path(given).read_text(encoding="utf-8")
    return dict(json.loads(text))


def _plain_accelerator(seen: Observations, original: Original, self: Any, *args: Any, **kwargs: Any) -> None:
    precision, plugin = kwargs.pop("mixed_precision", None), kwargs.pop("deepspeed_plugin", None)
    if precision in ("fp16", "bf16", "fp8"):
        seen.asked.fp16 |= precision == "fp16"
        seen.asked.bf16 |= precision == "bf16"
        seen.substituted(f"{precision} was switched off.")
    if hasattr(plugin, "deepspeed_config"):
        steps = kwargs.get("gradient_accumulation_steps")
        precisions = {name: name == precision for name in ("fp16", "bf16") if precision}
        seen.deepspeed = (
            copy.deepcopy(plugin.deepspeed_config),
            ExpectedSettings(accumulation_steps=steps, **precisions),
        )
        seen.lines.deepspeed = here()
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


def _initialize(seen: Observations, args: Any = None, model: Any = None, optimizer: Any = None, **kwargs: Any) -> Any:
    config = _config_of(kwargs.get("config") or kwargs.get("config_params") or args.deepspeed_config)
    seen.deepspeed, seen.lines.deepspeed = (config, ExpectedSettings(fills_auto=False)), here()
    seen.substituted("The plain model stood in for DeepSpeed's engine.")
    size, rows = config.get("train_micro_batch_size_per_gpu"), kwargs.get("training_data")
    settings: dict[str, Any] = {
        "batch_size": size if isinstance(size, int) else 2,
        "collate_fn": kwargs.get("collate_fn"),
    }
    loader = None if rows is None else torch.utils.data.DataLoader(rows, **settings)
    return _Engine(model), optimizer, loader, kwargs.get("lr_scheduler")
