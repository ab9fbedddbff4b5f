"""Tell whether files changed, without reading them."""

import os
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

MOST_FILES = 50_000
Stamp = tuple[int, int, int]


def stamp(path: Path) -> Stamp | None:
    with suppress(OSError):
        status = path.lstat()
        return status.st_size, status.st_mtime_ns, status.st_mode
    return None


def stamps_under(folders: Iterable[Path], caches: Iterable[Path]) -> dict[Path, Stamp | None]:
    """The nearest files first, up to `MOST_FILES`. Where this process's own output goes is left out."""
    found: dict[Path, Stamp | None] = {}
    waiting = deque(dict.fromkeys(folders))
    known = {*waiting, *caches}
    outputs = _own_outputs()
    while waiting and len(found) < MOST_FILES:
        with suppress(OSError), os.scandir(waiting.popleft()) as entries:
            for entry in entries:
                if len(found) == MOST_FILES:
                    break
                if not entry.is_dir(follow_symlinks=False):
                    found |= {} if entry.inode() in outputs else {Path(entry): stamp(Path(entry))}
                elif entry.name not in (".git", "__pycache__", "site-packages") and Path(entry) not in known:
                    waiting.append(Path(entry))
    return found


def _own_outputs() -> set[int]:
    with suppress(OSError):
        return {os.fstat(descriptor).st_ino for descriptor in (1, 2)} - {0}
    return set()
