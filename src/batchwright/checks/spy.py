"""See what a model is called with, and which targets reach a loss that is computed outside it.

While `hollow` is set the model does not run: it answers with zeros of the right shapes that take no memory. The user's
own training step then costs next to nothing, and can be followed through every row. A hook on each loss notes the
gradient that comes back, which tells the targets that count from those that are masked afterwards.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from batchwright.checks.hollow import Hollow
from batchwright.checks.patching import Patches, changed
from batchwright.checks.profile import IGNORE, is_stock, unwrapped

_CLASS_LOSSES = (functional.cross_entropy, functional.nll_loss)
_VALUE_LOSSES = (functional.binary_cross_entropy_with_logits, functional.binary_cross_entropy, functional.mse_loss)
_GATHERS = (torch.gather, torch.Tensor.gather)
_BACKWARDS = (torch.Tensor.backward, torch.autograd.backward)


@dataclass
class Weighed:
    weight: torch.Tensor | None = field(default=None, kw_only=True)
    """The gradient that reached this loss; None if none did."""

    def listen_to(self, loss: Any) -> None:
        if torch.is_tensor(loss) and loss.requires_grad:
            loss.register_hook(lambda gradient: setattr(self, "weight", gradient))


@dataclass
class Call(Weighed):
    model: Any
    inputs: dict[str, Any]
    learning: bool
    failed: bool = False


@dataclass
class Loss(Weighed):
    targets: torch.Tensor
    classes: int | None
    """None for a loss on values, such as the squared error."""
    ignore_index: int = IGNORE
    reduction: str = "mean"


class ModelSpy(TorchFunctionMode):
    def __init__(self, on_crash: Callable[[Exception], None]) -> None:
        super().__init__()
        self.hollow = False
        self.paused = False
        self.cut_off = False
        """A backward pass began from a loss that no trainable weight leads to."""
        self.calls: list[Call] = []
        self.losses: list[Loss] = []
        self.on_call: Callable[[Any], None] = lambda model: None
        self.on_backward: Callable[[], None] = lambda: None
        self._on_crash = on_crash
        self._zeros = Hollow()

    @contextmanager
    def watching(self) -> Iterator[None]:
        with Patches() as patches, self:
            patches.wrap(torch.nn.Module, "__call__", self._call)
            yield

    def take(self) -> tuple[Call | None, list[Loss]]:
        """The call that is being trained, and the losses outside the model, since the last time."""
        calls, losses, self.calls, self.losses = self.calls, self.losses, [], []
        return max(reversed(calls), key=lambda call: call.learning, default=None), losses

    def crashed(self, error: Exception) -> None:
        self.hollow = True
        self._on_crash(error)

    def _call(self, original: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
        if self.paused or not is_stock(module):
            return original(module, *args, **kwargs)
        inputs = {name: value for name, value in _named(module, args, kwargs).items() if value is not None}
        with changed(self, "paused", True):
            if "input_ids" not in inputs:
                return original(module, *args, **kwargs)
            self.on_call(module)
            call = Call(module, inputs, learning=torch.is_grad_enabled())
            self.calls.append(call)
            output = self._answer(call, lambda: original(module, *args, **kwargs))
        call.listen_to(getattr(output, "loss", None))
        return output

    def _answer(self, call: Call, forward: Callable[[], Any]) -> Any:
        if self.hollow and (output := self._zeros.output(call.model, call.inputs)) is not None:
            return output
        try:
            return forward()
        except Exception as error:
            call.failed = True
            self.crashed(error)
            if (output := self._zeros.output(call.model, call.inputs)) is None:
                raise
            return output

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.paused:
            return function(*args, **kwargs)
        if function in _BACKWARDS:
            return self._backward(function, args, kwargs)
        if (loss := _loss_of(function, args, kwargs)) is not None and self.calls:
            return self._loss(loss, lambda: function(*args, **kwargs))
        if self.hollow and (shortcut := self._zeros.shortcut(function, args, kwargs)) is not None:
            return shortcut
        return function(*args, **kwargs)

    def _backward(self, function: Any, args: Any, kwargs: Any) -> None:
        with changed(self, "paused", True):
            try:
                function(*args, **kwargs)
            except Exception as error:
                self.cut_off |= torch.is_tensor(args[0]) and not args[0].requires_grad and not self.hollow
                if not self.hollow:
                    self.crashed(error)
            self.on_backward()

    def _loss(self, loss: Loss, compute: Callable[[], Any]) -> Any:
        self.losses.append(loss)
        value = None
        if not self.hollow:
            try:
                value = compute()
            except Exception as error:
                self.crashed(error)
        if value is None:
            shape = loss.targets.shape if loss.reduction == "none" else ()
            value = torch.ones(shape, device=loss.targets.device, requires_grad=torch.is_grad_enabled()).clone()
        loss.listen_to(value)
        return value


def _named(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    if not args:
        return kwargs
    names = list(inspect.signature(module.forward).parameters)
    if names[0] != "input_ids":
        names = list(inspect.signature(unwrapped(module).forward).parameters)
    return dict(zip(names, args, strict=False)) | kwargs


def _loss_of(function: Any, args: Any, kwargs: dict[str, Any]) -> Loss | None:
    reduction = kwargs.get("reduction", "mean")
    if function in _VALUE_LOSSES:
        return Loss(args[1], None, reduction=reduction)
    if function in _CLASS_LOSSES:
        scores, targets = args[:2]
        if targets.is_floating_point() and targets.shape == scores.shape:
            return None  # a distribution for each row
        return Loss(targets, scores.shape[min(1, scores.ndim - 1)], kwargs.get("ignore_index", IGNORE), reduction)
    if function in _GATHERS:
        given = dict(zip(("input", "dim", "index"), args, strict=False)) | kwargs
        scores, index = given["input"], given["index"]
        if scores.requires_grad and scores.ndim == 3 and given["dim"] in (-1, 2) and index.shape[-1] == 1:
            return Loss(index, scores.shape[-1], reduction="none")
    return None
