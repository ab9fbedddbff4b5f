"""Know a model's folder by its content, wherever it has been moved."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from batchwright.run.folder import RunFolder
from batchwright.writing import file_digest

_WHOLE = "sha256:"
_SAMPLES = 64
_SAMPLE_BYTES = 4096


def folder_fingerprint(folder: Path) -> str:
    """Of every byte of its config and its weights."""
    files = _files(folder)
    with ThreadPoolExecutor() as pool:
        digests = pool.map(_digest, [*files, *sorted(_indexed_shards(folder) - set(files))])
    return _WHOLE + hashlib.sha256(b"".join(digests)).hexdigest()


def is_fingerprint_of(folder: Path, stored: str) -> bool:
    """Runs of earlier releases hold a digest of samples of those files."""
    return stored == (folder_fingerprint(folder) if stored.startswith(_WHOLE) else _of_samples(folder))


def _files(folder: Path) -> list[Path]:
    return [*folder.glob("config.json"), *RunFolder(folder).weight_files()]


def _indexed_shards(folder: Path) -> set[Path]:
    """A publisher may give them any names."""
    names = set()
    for index in folder.glob("*.index.json"):
        with suppress(ValueError, KeyError, TypeError, AttributeError):  # loading will name the damage
            names |= set(map(str, json.loads(index.read_bytes())["weight_map"].values()))
    return {folder / name for name in names if (folder / name).is_file()}


def _digest(file: Path) -> bytes:
    status = file.stat()
    return _digest_of_version(file.resolve(), (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


@lru_cache(maxsize=1024)
def _digest_of_version(file: Path, _version: tuple[int, ...]) -> bytes:
    """One command asks several times, and reading a large model takes seconds."""
    return file_digest(file)


def _of_samples(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in _files(folder):
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()
