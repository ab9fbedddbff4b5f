"""Turn Ctrl-C, SIGTERM, a hang-up and a closed pipe into a request that the loop honours at the end of its step."""

import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

_SIGPIPE = 13  # Windows has no name for it


def ending_signals() -> list[int]:
    """Those by which the system or a lost connection ends a program, unless it was started to ignore them."""
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    return [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]


def exit_for(number: int | None) -> BaseException:
    """What to raise once a stop has been honoured."""
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + (number or signal.SIGTERM))


@contextmanager
def _handled(numbers: Sequence[int], handler: Callable[[int, object], None]) -> Iterator[None]:
    """Only the main thread can hear signals."""
    audible = numbers if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, handler) for number in audible}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, signal.SIG_DFL if earlier is None else earlier)


def ending_by_exception() -> AbstractContextManager[None]:
    """For work that has nothing to save, but something to say."""

    def end(number: int, _frame: object) -> None:
        raise exit_for(number)

    return _handled(ending_signals(), end)


class StopRequest:
    def __init__(self, relay: Path | None = None) -> None:
        """A launcher passes its own signals on by creating `relay`, which works on Windows too."""
        self.signal: int | None = None
        self._relay = relay
        self._announces = False

    def __bool__(self) -> bool:
        return self.signal is not None or (self._relay is not None and self._relay.exists())

    def listening(self, *, announce: bool = True) -> AbstractContextManager[None]:
        """A second Ctrl-C ends the run at once."""
        self._announces = announce and self._relay is None
        return _handled((signal.SIGINT, *ending_signals()), self._hear)

    @property
    def is_patient(self) -> bool:
        """Nobody waits for a run whose output was lost, so it goes on until it has something to save."""
        return self.signal == _SIGPIPE

    def ask(self) -> None:
        self.signal = self.signal or signal.SIGTERM

    def output_was_lost(self) -> None:
        """Nobody reads the progress any more."""
        self.signal = self.signal or _SIGPIPE

    def _hear(self, number: int, _frame: object) -> None:
        if number == self.signal == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal = number
        if self._announces:  # unbuffered, because the signal may have interrupted a write to sys.stderr
            with suppress(OSError):
                os.write(2, b"Stopping after this step. A second Ctrl-C stops at once, without saving.\n")
