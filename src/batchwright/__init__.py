"""Exact, fast fine-tuning of Hugging Face models.

The names in `__all__` are the public interface; every submodule is internal. They load on first use, so that
`batchwright --help` does not wait for torch.
"""

from importlib import import_module
from typing import Any

from batchwright.errors import BatchwrightError

__version__ = "0.1.0"

_HOMES = {
    "Collator": "batchwright.batching.collator",
    "check": "batchwright.api.check",
    "evaluate": "batchwright.api.evaluate",
    "export": "batchwright.api.export",
    "predict": "batchwright.api.predict",
    "prepare": "batchwright.api.prepare",
    "speed_up": "batchwright.api.speed_up",
    "train": "batchwright.api.train",
}

__all__ = ["BatchwrightError", *_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'batchwright' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
