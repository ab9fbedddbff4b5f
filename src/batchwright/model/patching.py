"""Change a model for the length of one call, so that at all other times it is the plain model."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from batchwright.model import upstream

_ABSENT = object()


class Patches:
    """Attributes to set and contexts to enter around a forward pass of `root`.

    Gradient checkpointing repeats parts of that pass during backward; they are patched again then.
    """

    def __init__(self, root: nn.Module) -> None:
        self._root = root
        self._attributes: list[tuple[Any, str, Any]] = []
        self._contexts: list[Callable[[], AbstractContextManager[Any]]] = []
        self._active = False

    def set(self, owner: Any, name: str, value: Any) -> None:
        self._attributes.append((owner, name, value))

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """`wrapper` gets the present method, then the call's arguments."""
        self.set(owner, name, partial(wrapper, getattr(owner, name)))

    def enter(self, context: Callable[[], AbstractContextManager[Any]]) -> None:
        self._contexts.append(context)

    @contextmanager
    def applied(self) -> Iterator[None]:
        with self._patched(), ExitStack() as undo:
            for module in self._root.modules():
                if (checkpoint := vars(module).get(upstream.CHECKPOINT_FUNCTION)) is not None:
                    undo.enter_context(_set(module, upstream.CHECKPOINT_FUNCTION, partial(self._replay, checkpoint)))
            yield

    def _replay(self, checkpoint: Callable[..., Any], function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        def patched(*args: Any, **kwargs: Any) -> Any:
            with self._patched():
                return function(*args, **kwargs)

        return checkpoint(patched, *args, **kwargs)

    @contextmanager
    def _patched(self) -> Iterator[None]:
        if self._active:
            yield
            return
        with ExitStack() as undo:
            undo.enter_context(_set(self, "_active", True))
            for attribute in self._attributes:
                undo.enter_context(_set(*attribute))
            for context in self._contexts:
                undo.enter_context(context())
            yield


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """No dropout and no gradients. Each layer's mode is put back, since the model may be the caller's."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training


@contextmanager
def _set(owner: Any, name: str, value: Any) -> Iterator[None]:
    attributes = vars(owner)
    previous = attributes.get(name, _ABSENT)
    attributes[name] = value
    try:
        yield
    finally:
        if previous is _ABSENT:
            del attributes[name]
        else:
            attributes[name] = previous
