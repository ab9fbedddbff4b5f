"""Turn Ctrl-C and SIGTERM into a request that the loop honours at the end of its step."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


class StopRequest:
    def __init__(self, relay: Path | None = None) -> None:
        """A launcher passes its own signals on by creating `relay`, which works on Windows too."""
        self.signal: int | None = None
        self._relay = relay
        self._announces = False

    def __bool__(self) -> bool:
        return self.signal is not None or (self._relay is not None and self._relay.exists())

    @contextmanager
    def listening(self, *, announce: bool = True) -> Iterator[None]:
        """Only the main thread can hear signals. A second Ctrl-C ends the run at once."""
        self._announces = announce and self._relay is None
        audible = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.signal(number, self._hear) for number in audible}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _hear(self, number: int, _frame: object) -> None:
        if number == self.signal == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal = number
        if self._announces:  # unbuffered, because the signal may have interrupted a write to sys.stderr
            with suppress(OSError):
                os.write(2, b"Stopping after this step. A second Ctrl-C stops at once, without saving.\n")
