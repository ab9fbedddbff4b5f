"""Running out of memory, told as a mistake with the cure that fits the command."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from batchwright.errors import BatchwrightError, first_line

_FOR_A_MODEL = "add --precision bf16 or --four-bit, or lower --max-length"
_CURES = {
    "predict": _FOR_A_MODEL,
    "evaluate": _FOR_A_MODEL,
    "chat": _FOR_A_MODEL,
    "train": "lower --max-length, or read fewer rows with --max-rows",  # the loop has cures of its own
    "preview": "read fewer rows with --max-rows",
    "export": "export on a machine that has more",
}


@contextmanager
def lack_of_memory_explained(command: str) -> Iterator[None]:
    """It also serves as a decorator."""
    try:
        yield
    except (RuntimeError, MemoryError, OSError) as error:
        from batchwright.model.device.device_memory import is_out_of_memory

        if not is_out_of_memory(error) and getattr(error, "errno", None) != errno.ENOMEM:
            raise
        detail = first_line(error)
        on_a_card = any(name in str(error) for name in ("CUDA", "CUBLAS", "MPS"))
        cure = f"Close other programs that use {'the GPU' if on_a_card else 'memory'}"
        cure += f", or {_CURES[command]}." if command in _CURES else "."
        if on_a_card:
            cure += " ACCELERATE_USE_CPU=1 runs it on the CPU."
        raise BatchwrightError(f"The {'GPU' if on_a_card else 'machine'} ran out of memory: {detail}", cure) from error
