"""Another project's server, started for the length of one comparison. It listens on 127.0.0.1 only."""

import json
import os
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any

import psutil

HOST = "127.0.0.1"
_SECONDS_TO_START = 600
_SECONDS_TO_ANSWER = 1800
_LINES_SHOWN = 3


class RuntimeFailure(Exception):
    """A runtime could not load the model or answer. That may be the runtime's fault, so the export is kept."""


class RequestRefused(RuntimeFailure):
    def __init__(self, path: str, reply: str) -> None:
        super().__init__(f"it refused {path}: {reply[:300]}")
        self.reply = reply


@dataclass(frozen=True)
class LocalServer:
    port: int

    def ask(self, path: str, question: Mapping[str, object] | None = None) -> Any:
        try:
            with closing(HTTPConnection(HOST, self.port, timeout=_SECONDS_TO_ANSWER)) as connection:
                method, body = ("GET", None) if question is None else ("POST", json.dumps(question))
                connection.request(method, path, body, {"Content-Type": "application/json"})
                response = connection.getresponse()
                text = response.read().decode(errors="replace")
        except (OSError, HTTPException) as error:
            raise RuntimeFailure(f"it gave no answer to {path} ({error})") from error
        if response.status != 200:
            raise RequestRefused(path, text)
        return json.loads(text)


def free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return int(listener.getsockname()[1])


def environment_without(prefix: str) -> dict[str, str]:
    """The user's own settings for a runtime could move its address or its files, or change its answers."""
    return {name: value for name, value in os.environ.items() if not name.startswith(prefix)}


def last_lines(output: str) -> str:
    return " ".join(line.strip() for line in output.strip().splitlines()[-_LINES_SHOWN:])[-600:]


@contextmanager
def serving(
    words: Sequence[object], environment: Mapping[str, str], port: int, *, ready: str, log: Path
) -> Iterator[LocalServer]:
    """`ready` is a path that answers once the server does."""
    with log.open("wb") as output:
        process = psutil.Popen(
            list(map(str, words)), env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=subprocess.STDOUT
        )
    try:
        yield _once_ready(LocalServer(port), process, ready, log)
    finally:
        _stop(process)


def _once_ready(server: LocalServer, process: psutil.Popen, ready: str, log: Path) -> LocalServer:
    deadline = time.monotonic() + _SECONDS_TO_START
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(RuntimeFailure):
            server.ask(ready)
            return server
        time.sleep(0.1)
    raise RuntimeFailure(f"it did not start: {last_lines(log.read_text(encoding='utf-8', errors='replace'))}")


def _stop(process: psutil.Popen) -> None:
    """Ollama runs the model in a child process. Nothing that either holds is worth a clean exit."""
    family: list[psutil.Process] = [process]
    with suppress(psutil.NoSuchProcess):
        family += process.children(recursive=True)
    for member in family:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()
