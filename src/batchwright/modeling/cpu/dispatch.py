"""Send a model's calls to the CPU kernels here, without knowing its architecture."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from batchwright.modeling.cpu.products import Linear, suits_onednn
from batchwright.modeling.patching import Patches


def use_cpu_kernels(patches: Patches, model: torch.nn.Module, device: torch.device) -> None:
    if device.type == "cpu" and not torch.is_autocast_enabled("cpu"):
        patches.enter(_Kernels)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    return Linear.apply(input, weight, bias) if suits_onednn(input, weight) else functional.linear(input, weight, bias)


class _Kernels(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return _REPLACEMENTS.get(func, func)(*args, **kwargs or {})


_REPLACEMENTS: dict[Any, Callable[..., Any]] = {functional.linear: _linear}
