"""torch.compile for the length of one run: no recompiling in mid-run, and a failure costs only speed."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from types import FunctionType
from typing import Generic, ParamSpec, TypeVar

import torch
from torch.nn import functional

from batchwright.errors import brief
from batchwright.model import upstream
from batchwright.model.device.device_memory import is_out_of_memory
from batchwright.model.kernels.sdpa import stock_attention
from batchwright.model.patching import swapped

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# A few kinds of block, each for the probe, for training and for evaluation. More means that every layer differs.
_MOST_VARIANTS = 16
_ATTENTION = "scaled_dot_product_attention"


def can_compile(capability: tuple[int, int]) -> bool:
    """On a card the compiler writes Triton kernels, and Triton builds their launchers with a C compiler."""
    has_c_compiler = any(map(shutil.which, (os.environ.get("CC", "cc"), "gcc", "clang")))
    return capability >= (7, 5) and has_c_compiler and find_spec("triton") is not None


class Compiler:
    """What the compiled functions of one run share."""

    def __init__(self, backend: str, notify: Callable[[str], None]) -> None:
        self.backend = backend
        self.failure: str | None = None
        """Why nothing more runs compiled."""
        self.is_sealed = False
        """From then on, a call that fits no compiled variant runs as it is."""
        self._notify = notify
        self._has_missed = False

    def give_up(self, reason: str) -> None:
        if self.failure is None:
            self.failure = reason
            self._notify(f"The model's blocks run uncompiled: {reason}.")

    def note_a_miss(self) -> None:
        if not self._has_missed:
            self._has_missed = True
            self._notify("Some passes run uncompiled, since their sizes would need another compilation.")


class Compiled(Generic[Arguments, Result]):
    """A function as one compiled graph. The caller leaves open the sizes that vary."""

    def __init__(self, function: Callable[Arguments, Result], compiler: Compiler) -> None:
        self._function = function
        self._compiler = compiler
        # torch keeps variants with the code object, so a copy of it keeps this run's apart from any other's.
        entry = FunctionType(_entry.__code__.replace(), _entry.__globals__, _entry.__name__)
        options = upstream.repeatable_kernels() if compiler.backend == "inductor" else None
        self._entry = torch.compile(entry, backend=compiler.backend, fullgraph=True, dynamic=False, options=options)

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        result: Result
        try:
            with self._stance():
                result, was_compiled = self._entry(self._function, args, kwargs)
        except Exception as error:  # a compiler that nobody foresaw can fail in any way
            if is_out_of_memory(error) or not upstream.is_compiler_error(error):
                raise
            self._compiler.give_up(f"the compiler failed ({brief(getattr(error, 'inner_exception', error))})")
            return self._function(*args, **kwargs)
        if not was_compiled and self._compiler.failure is None:
            self._compiler.note_a_miss()
        return result

    @contextmanager
    def _stance(self) -> Iterator[None]:
        if self._compiler.is_sealed or self._compiler.failure is not None:
            with torch.compiler.set_stance("eager_on_recompile"):
                yield
            return
        # The compiler makes its lists of torch's functions when it is first used, and must find the real one.
        with upstream.compiler_settings(_MOST_VARIANTS), swapped(functional, _ATTENTION, stock_attention):
            yield


def _entry(function: Callable[..., Result], args: tuple[object, ...], kwargs: dict[str, object]) -> tuple[Result, bool]:
    return function(*args, **kwargs), torch.compiler.is_compiling()
