"""The libraries that a run stands on."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from importlib.metadata import PackageNotFoundError, version
from typing import ParamSpec, TypeVar

from batchwright import __version__
from batchwright.errors import BatchwrightError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_RECORDED = ("torch", "transformers", "tokenizers", "accelerate", "datasets", "peft", "deepspeed", "bitsandbytes")
_FLOORS = {"transformers": (5, 17), "torch": (2, 8), "peft": (0, 19)}
_ALWAYS_NEEDED = ("transformers", "torch")


def needs_current_libraries(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """The package installs beside older ones, so that `check` can look at any stack.

    The function must do its imports when it is called, since old libraries would break them.
    """

    @wraps(function)
    def gated(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        for package in _ALWAYS_NEEDED:
            refuse_old(package, "Training")
        return function(*args, **kwargs)

    return gated


def refuse_old(package: str, purpose: str, floor: tuple[int, int] | None = None) -> None:
    """`floor` is for a purpose that needs a newer version than the others."""
    installed = version(package)
    floor = floor or _FLOORS[package]
    wanted = ".".join(map(str, floor))
    if tuple(map(int, re.findall(r"\d+", installed)[:2])) < floor:
        raise BatchwrightError(
            f"{purpose} needs {package} {wanted} or newer, and {installed} is installed.",
            f'Run: pip install --upgrade "{package}>={wanted}"',
        )


def library_versions() -> dict[str, str]:
    versions = {"batchwright": __version__}
    for package in _RECORDED:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return versions
