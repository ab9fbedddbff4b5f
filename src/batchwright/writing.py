"""Whether a file may be written, and writing it whole or not at all: under a hidden name first, then renamed."""

import glob
import hashlib
import os
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from platformdirs import user_cache_path

from batchwright.errors import BatchwrightError

PARTIAL = ".partial"
"""Ends the name of whatever is still being written."""
_PAGE_SEAL = "<!-- batchwright "
_SCRIPT_SEAL = "# batchwright "
_NAME_KEPT = 50  # so that the hidden name is never too long for the system


def expand_home(path: str | os.PathLike[str]) -> str:
    """A path that the user gave, with a leading `~` spelt out. A name such as `~$book.xlsx` stays as it is."""
    return os.path.expanduser(path)  # noqa: PTH111 - Path.expanduser raises for such a name


def cache_folder() -> Path:
    if chosen := os.environ.get("BATCHWRIGHT_CACHE"):
        return Path(expand_home(chosen)).absolute()
    return user_cache_path("batchwright", appauthor=False, opinion=False).absolute()


def private_folder(path: Path) -> Path:
    """Make the folder if need be, and close it to the machine's other users."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    with suppress(OSError):  # some file systems have no modes, and some are mounted for reading only
        path.chmod(0o700)
    return path


def claim_file(
    path: Path, option: str, *, inputs: Iterable[Path], overwrite: bool, is_ours: Callable[[Path], bool]
) -> None:
    """The rule for a file that `option` names: never an input, and nothing that the command did not write unasked.

    A folder among `inputs` stands for all its files. `is_ours` knows an earlier output of the same command.
    """
    path = Path(expand_home(path))
    with _explained(path, option):
        if path.is_dir():
            raise BatchwrightError(f"{option} {path} is a folder.", f"Give {option} a file's name.")
        if not path.is_file():
            return
        if is_among(path, inputs):
            raise BatchwrightError(f"{path} is also an input, which is never replaced.", f"Choose another {option}.")
        if not overwrite and path.stat().st_size and not is_ours(path):
            raise BatchwrightError(
                f"{path} exists, and holds something that this command did not write.",
                f"Choose another {option}, or pass --overwrite.",
            )


def is_among(path: Path, inputs: Iterable[Path]) -> bool:
    """Under any name or link."""
    files = (file for one in inputs for file in (one.rglob("*") if one.is_dir() else [one]))
    return any(file.exists() and path.samefile(file) for file in files)


def clear_leftovers(path: Path) -> None:
    """Remove what a killed process left while it wrote this file."""
    import psutil

    for leftover in path.parent.glob(f".{glob.escape(path.name[:_NAME_KEPT])}.*-????{PARTIAL}"):
        writer = leftover.name.split(".")[-2].partition("-")[0]
        if writer.isdecimal() and not psutil.pid_exists(int(writer)):
            leftover.unlink(missing_ok=True)


@contextmanager
def whole_file(path: Path) -> Iterator[BinaryIO]:
    """After a crash the file holds its old content or the new. A link of that name is replaced, not followed."""
    clear_leftovers(path)
    partial = path.with_name(f".{path.name[:_NAME_KEPT]}.{os.getpid()}-{os.urandom(2).hex()}{PARTIAL}")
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


def remove_tree(path: Path) -> None:
    """As far as it can be removed. Of a link, only the link goes."""
    if path.is_symlink():
        path.unlink()
    else:
        shutil.rmtree(path, ignore_errors=True)


@contextmanager
def staging_folder(path: Path) -> Iterator[Path]:
    """An empty folder to fill and then move from. What a crash left there goes first, and what is left goes after."""
    remove_tree(path)
    try:
        path.mkdir(parents=True)
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)


@contextmanager
def output_file(path: Path, option: str) -> Iterator[BinaryIO]:
    """A whole file at the place that `option` names. `claim_file` comes first, before any long work."""
    path = Path(expand_home(path))
    with _explained(path, option):
        path.parent.mkdir(parents=True, exist_ok=True)
        is_stream = path.exists() and not path.is_file()  # a pipe or a device cannot be renamed over
        with path.open("wb") if is_stream else whole_file(path.resolve()) as file:  # a link that the user named
            yield file


@contextmanager
def _explained(path: Path, option: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        # Making a parent folder where a file stands fails as "File exists", which misleads.
        reason = f"{error.filename} is a file, not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise BatchwrightError(f"Cannot write {path}: {reason}.", f"Choose another {option}.") from error


def flush_to_disk(path: Path) -> None:
    with path.open("r+b") as file:  # Windows syncs only a file that is open for writing
        os.fsync(file.fileno())


def file_digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def sealed(page: str) -> str:
    """An HTML or Markdown page with a last line by which an edit can be noticed."""
    return f"{page}{_PAGE_SEAL}{zlib.crc32(page.encode()):08x} -->\n"


def sealed_script(code: str) -> str:
    """As `sealed`, for a file whose comments start with `#`."""
    return f"{code}{_SCRIPT_SEAL}{zlib.crc32(code.encode()):08x}\n"


def is_sealed(path: Path) -> bool:
    """Whether the page or script is as we wrote it, so that nothing is lost with it."""
    text = path.read_text(encoding="utf-8", errors="replace")
    return text in (sealed(text.rpartition(_PAGE_SEAL)[0]), sealed_script(text.rpartition(_SCRIPT_SEAL)[0]))


def has_seal(path: Path) -> bool:
    """Whether we wrote the page, though it may have been edited since."""
    return _PAGE_SEAL in path.read_text(encoding="utf-8", errors="replace")
