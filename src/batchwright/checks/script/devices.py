"""Run a script that was written for GPUs in one process on the CPU."""

import os
import re
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import accelerate
import torch
from torch.overrides import TorchFunctionMode

from batchwright.checks.patching import Patches
from batchwright.checks.places import is_users
from batchwright.checks.subject import Subject

_ACCELERATORS = ("cuda", "mps", "xpu")
_INSISTS_ON_CUDA = re.compile(
    r"assert\s+torch\.cuda\.is_available|not\s+torch\.cuda\.is_available\(\)\s*:\s*(raise|sys|exit)"
)
_READS_RANK = re.compile(r"""environ\[["'](LOCAL_RANK|RANK|WORLD_SIZE)["']\](?!\s*=[^=])""")
_GPU_ANSWERS: dict[str, Any] = {
    "set_device": None, "synchronize": None, "reset_peak_memory_stats": None, "current_device": 0,
    "get_device_name": "CPU", "get_device_capability": (8, 0), "is_bf16_supported": True,
    "mem_get_info": (1 << 36, 1 << 36),
    "get_device_properties": SimpleNamespace(name="CPU", total_memory=1 << 36, major=8, minor=0),
    "memory_allocated": 0, "max_memory_allocated": 0, "memory_reserved": 0, "max_memory_reserved": 0,
}  # fmt: skip


class _OnTheCpu(TorchFunctionMode):
    def __init__(self, subject: Subject) -> None:
        super().__init__()
        self._subject = subject

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is torch.Tensor.pin_memory:
            return args[0]
        if function is torch.Tensor.cuda:
            return args[0].to(self.moved("cuda"))
        if function in (torch.Tensor.to, torch._C._nn._parse_to):
            args = tuple(self.moved(value) for value in args)
        if kwargs.get("device") is not None:
            kwargs = kwargs | {"device": self.moved(kwargs["device"])}
        return function(*args, **kwargs)

    def moved(self, device: Any) -> Any:
        if type(device) is int or (isinstance(device, str | torch.device) and str(device).startswith(_ACCELERATORS)):
            self._subject.substituted("The CPU stood in for the GPU (.cuda(), .to(device)).")
            return "cpu"
        return device


def substitute_devices(patches: Patches, subject: Subject) -> None:
    environment = dict(os.environ)
    patches.callback(os.environ.update, environment)
    patches.callback(os.environ.clear)
    os.environ.update(ACCELERATE_USE_CPU="true", HF_HUB_DISABLE_TELEMETRY="1")
    if _READS_RANK.search(subject.source):
        os.environ.update({"LOCAL_RANK": "0", "RANK": "0", "WORLD_SIZE": "1"} | environment)
    mode = patches.enter_context(_OnTheCpu(subject))
    patches.wrap(torch, "load", lambda original, file, *_, **kwargs: original(file, **kwargs | {"map_location": "cpu"}))
    insists = _INSISTS_ON_CUDA.search(subject.source) is not None
    answers = _GPU_ANSWERS | {"is_available": insists, "device_count": int(insists)}
    for name, answer in answers.items():
        patches.wrap(torch.cuda, name, partial(_answer_the_user, mode, answer))
    patches.wrap(torch.autocast, "__init__", partial(_autocast, subject))
    _one_process(patches, subject)


def _autocast(
    subject: Subject, original: Callable[..., None], self: Any, device_type: str, *args: Any, **kwargs: Any
) -> None:
    """Only a model in half precision needs it, to work with layers in float32."""
    if device_type != "cuda":
        original(self, device_type, *args, **kwargs)
    else:
        enabled = "half" in subject.asked and kwargs.get("enabled", True)
        original(self, "cpu", dtype=subject.asked.get("half", torch.bfloat16), enabled=enabled)


def _answer_the_user(mode: _OnTheCpu, answer: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Libraries get the truth."""
    if not is_users(sys._getframe(2).f_code.co_filename):
        return original(*args, **kwargs)
    if answer is True:
        mode.moved("cuda")
    return answer


def _one_process(patches: Patches, subject: Subject) -> None:
    def compile_nothing(original: Any, model: Any = None, **kwargs: Any) -> Any:
        if not is_users(sys._getframe(2).f_code.co_filename):
            return original(model, **kwargs)
        subject.substituted("torch.compile was left out.")
        return model if model is not None else lambda function: function

    def join_alone(original: Any, *args: Any, **kwargs: Any) -> None:
        subject.asked["distributed"] = True
        subject.substituted("One process stood in for the process group.")
        folder = patches.enter_context(tempfile.TemporaryDirectory())
        original("gloo", init_method=Path(folder, "store").as_uri(), rank=0, world_size=1)
        patches.callback(lambda: torch.distributed.is_initialized() and torch.distributed.destroy_process_group())

    def only_hold(original: Any, wrapper: Any, module: Any, *args: Any, **kwargs: Any) -> None:
        subject.asked["data_parallel"] = isinstance(wrapper, torch.nn.DataParallel)
        torch.nn.Module.__init__(wrapper)
        wrapper.module, wrapper.require_backward_grad_sync = module, True

    patches.wrap(torch, "compile", compile_nothing)
    patches.wrap(torch.distributed, "init_process_group", join_alone)
    for kind in (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel):
        patches.wrap(kind, "__init__", only_hold)
        patches.set(kind, "forward", lambda wrapper, *args, **kwargs: wrapper.module(*args, **kwargs))
    patches.set(torch.multiprocessing, "spawn", lambda fn, args=(), *more, **kwargs: fn(0, *args))
    patches.set(accelerate, "notebook_launcher", lambda function, args=(), *more, **kwargs: function(*args))
