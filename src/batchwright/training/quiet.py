"""Keep libraries from talking over the run's own output."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

import transformers


@contextmanager
def quietly() -> Iterator[None]:
    """Importing DeepSpeed, which saving a model does wherever it is installed, warns on standard output."""
    settings = transformers.utils.logging
    bars, level = settings.is_progress_bar_enabled(), logging.root.manager.disable
    settings._tqdm_active = False
    logging.disable(logging.WARNING)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        settings._tqdm_active = bars
        logging.disable(level)
