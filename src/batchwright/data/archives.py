"""A zip archive as a folder: `rows.zip/train.csv` is the path of a member, which is read without unpacking it."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import IO

from batchwright.errors import BatchwrightError

_OF_A_DOCUMENT = {"[Content_Types].xml", "mimetype"}


def members(path: Path) -> list[Path]:
    """Empty for anything but an archive of files. Office documents are zip files too."""
    if not zipfile.is_zipfile(path):
        return []
    try:
        listed = _opened(path).namelist()
    except (zipfile.BadZipFile, ValueError, NotImplementedError) as error:
        raise BatchwrightError(f"{path} is a damaged zip archive: {error}.", "Save or download it again.") from error
    if _OF_A_DOCUMENT & set(listed):
        return []
    files = (name for name in listed if not name.endswith("/") and path / name != path)
    return [path / name for name in files if not any(part[:1] in "." or part[:2] == "__" for part in name.split("/"))]


@contextmanager
def open_file(path: Path) -> Iterator[IO[bytes]]:
    archive = None if path.exists() else next(filter(Path.is_file, path.parents), None)
    if archive is None:
        with path.open("rb") as file:
            yield file
        return
    try:
        with _opened(archive).open(path.relative_to(archive).as_posix()) as member:
            yield member
    except (zipfile.BadZipFile, RuntimeError, KeyError) as error:  # also a password, or an unknown way of packing
        raise BatchwrightError(
            f"{path} cannot be read: {error}.", "Unpack the archive, and pass the folder."
        ) from error


def _opened(path: Path) -> zipfile.ZipFile:
    status = path.stat()
    return _opened_once(path.resolve(), status.st_mtime_ns, status.st_size)


@lru_cache(maxsize=2)
def _opened_once(path: Path, *_version: int) -> zipfile.ZipFile:
    """Opening lists every member, which is too slow to do for each of them."""
    return zipfile.ZipFile(path)
