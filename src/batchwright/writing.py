"""Write a file or a folder whole or not at all: under a hidden name first, then flushed and renamed."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from batchwright.errors import BatchwrightError

PARTIAL = ".partial"
"""Ends the name of whatever is still being written."""


@contextmanager
def whole_file(path: Path) -> Iterator[BinaryIO]:
    """After a crash the file holds either its old content or the new."""
    if path.exists() and not path.is_file():  # a pipe or a device, such as /dev/stdout, cannot be renamed over
        with path.open("wb") as stream:
            yield stream
        return
    path = path.resolve() if path.is_symlink() else path
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}{PARTIAL}")
    try:
        with partial.open("wb") as file:
            yield file
        flush_to_disk(partial)
        if path.exists():
            shutil.copymode(path, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with whole_file(path) as file:
        file.write(text.encode())


@contextmanager
def staging_folder(path: Path) -> Iterator[Path]:
    """An empty folder to fill and then move from. What a crash left there goes first, and what is left goes after."""
    shutil.rmtree(path, ignore_errors=True)
    try:
        path.mkdir(parents=True)
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)


@contextmanager
def output_file(path: Path, option: str) -> Iterator[BinaryIO]:
    """A whole file at the place that `option` names."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with whole_file(path) as file:
            yield file
    except OSError as error:
        # Making a parent folder where a file stands fails as "File exists", which misleads.
        reason = f"{error.filename} is a file, not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise BatchwrightError(f"Cannot write {path}: {reason}.", f"Choose another {option}.") from error


def flush_to_disk(path: Path) -> None:
    with path.open("r+b") as file:  # Windows syncs only a file that is open for writing
        os.fsync(file.fileno())
