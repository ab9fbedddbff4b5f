"""The one exception for mistakes that a user can mend."""

from importlib import import_module
from types import ModuleType


class BatchwrightError(Exception):
    """A user's mistake, with its cause and its cure. The command line prints both and exits 2."""

    def __init__(self, cause: str, cure: str = "") -> None:
        super().__init__(cause, cure)
        self.cause = cause
        self.cure = cure

    def __str__(self) -> str:
        return f"{self.cause}\n{self.cure}" if self.cure else self.cause


def require(module: str, *, package: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say which package provides it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module.partition(".")[0]:
            raise
        raise BatchwrightError(
            f"{purpose} needs {package}, which is not installed.", f"Run: pip install {package}"
        ) from error
