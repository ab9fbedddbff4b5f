"""The libraries that a run stands on."""

import re
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version

from batchwright import __version__
from batchwright.errors import BatchwrightError

_RECORDED = ("torch", "transformers", "tokenizers", "accelerate", "datasets", "peft", "deepspeed", "bitsandbytes")
_FLOORS = {"transformers": (5, 0), "torch": (2, 6)}


def refuse_old_libraries() -> None:
    """The package installs beside older ones, so that `check` can look at any stack."""
    for package, floor in _FLOORS.items():
        installed, wanted = version(package), ".".join(map(str, floor))
        if tuple(map(int, re.findall(r"\d+", installed)[:2])) < floor:
            raise BatchwrightError(
                f"Training needs {package} {wanted} or newer, and {installed} is installed.",
                f'Run: pip install --upgrade "{package}>={wanted}"',
            )


def library_versions() -> dict[str, str]:
    versions = {"batchwright": __version__}
    for package in _RECORDED:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return versions
