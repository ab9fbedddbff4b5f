"""The output folder: who may write to it, what it already holds, and how a new model takes the old one's place.

While a run is unfinished its record lies in `batchwright.running.json`. A model that was there before stays whole, with
its own record, until the new one has been written in full beside it.
"""

import dataclasses
import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

import filelock
from safetensors import SafetensorError

from batchwright.errors import BatchwrightError
from batchwright.run_folder import (
    RECORD,
    STEP_LOG,
    RunRecord,
    flush_to_disk,
    read_record,
    read_steps,
    write_atomically,
    write_record,
)
from batchwright.training import checkpoints

RUNNING = "batchwright.running.json"
_LOCK = ".batchwright.lock"
_STAGING = ".batchwright.staging"

_WEIGHTS = (
    "model.safetensors", "model-?????-of-?????.safetensors", "model.safetensors.index.json",
    "pytorch_model.bin", "pytorch_model-?????-of-?????.bin", "pytorch_model.bin.index.json",
    "adapter_model.safetensors", "adapter_model.bin",
)  # fmt: skip
# Left from another model, any of these would change how the new one loads.
_LOADED_WITH_WEIGHTS = (
    "config.json", "adapter_config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json",
    "special_tokens_map.json", "added_tokens.json", "chat_template.jinja", "additional_chat_templates/*.jinja",
)  # fmt: skip
_PAGES = ("README.md", "report.html")
_WRITTEN_BY_A_RUN = (RECORD, RUNNING, STEP_LOG, *_PAGES)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other runs out. The system drops the lock when its process dies. A folder left empty is removed again."""
    created = [level for level in (folder, *folder.parents) if not level.exists()]
    lock = filelock.FileLock(folder / _LOCK, timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise BatchwrightError(
            f"Another run is writing to {folder}.", "Wait for it to end, or choose another --output-dir."
        ) from None
    except OSError as error:
        raise BatchwrightError(
            f"Cannot write to {folder}: {error.strerror}.", "Choose another --output-dir."
        ) from error
    try:
        yield
    finally:
        with suppress(OSError):  # Windows refuses while the file is open, and removes it on release
            (folder / _LOCK).unlink()
        lock.release()
        with suppress(OSError):
            for level in created:
                level.rmdir()


def weight_files(folder: Path) -> list[Path]:
    return _matching(folder, _WEIGHTS)


def occupants(folder: Path) -> list[str]:
    """What a new run would replace. A run that ended before its first checkpoint left nothing worth keeping."""
    names = [path.name for path in _matching(folder, _WEIGHTS + _LOADED_WITH_WEIGHTS + _WRITTEN_BY_A_RUN)]
    names += [f"{checkpoints.FOLDER}/"] if checkpoints.list_all(folder) else []
    return [] if names in ([RUNNING], [RUNNING, STEP_LOG]) else names


def finished_record(folder: Path) -> RunRecord | None:
    return read_record(folder) if weight_files(folder) and not (folder / RUNNING).exists() else None


def _matching(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    return [path for pattern in patterns for path in sorted(folder.glob(pattern))]


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise BatchwrightError(
            f"Cannot write to {folder}: {error}",
            "If the disk is full, free some space. Earlier checkpoints are unharmed, and --resume goes on from them.",
        ) from error


def begin(folder: Path, record: RunRecord, steps_done: int) -> None:
    """Claim the folder for this run, and forget whatever happened in it after `steps_done`."""
    checkpoints.remove_after(folder, steps_done)
    write_record(folder, record, RUNNING)
    write_atomically(folder / STEP_LOG, "".join(json.dumps(line) + "\n" for line in read_steps(folder)[:steps_done]))


def append_step(folder: Path, line: dict[str, Any]) -> None:
    with (folder / STEP_LOG).open("a", encoding="utf-8", newline="\n") as log:
        log.write(json.dumps(line) + "\n")


def publish(folder: Path, write_model: Callable[[Path], None], record: RunRecord) -> None:
    """Write the model aside, swap it in, and only then call the run finished."""
    staging = folder / _STAGING
    shutil.rmtree(staging, ignore_errors=True)
    try:
        staging.mkdir()
        write_model(staging)
        names = sorted(path.relative_to(staging).as_posix() for path in staging.rglob("*") if path.is_file())
        for name in names:
            flush_to_disk(staging / name)
        stale = [path for path in _old_model(folder) if path.relative_to(folder).as_posix() not in names]
        for name in names:
            (folder / name).parent.mkdir(exist_ok=True)
            (staging / name).replace(folder / name)
        for path in stale:
            path.unlink(missing_ok=True)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    _set_aside_foreign_pages(folder)
    flush_to_disk(folder / STEP_LOG)
    write_record(folder, dataclasses.replace(record, files=names))
    (folder / RUNNING).unlink()


def _set_aside_foreign_pages(folder: Path) -> None:
    """A README that no run wrote may be somebody's work, so it becomes README.old-1.md."""
    if (folder / RECORD).exists():
        return
    for page in _matching(folder, _PAGES):
        names = (page.with_stem(f"{page.stem}.old-{number}") for number in count(1))
        page.rename(next(name for name in names if not name.exists()))


def _old_model(folder: Path) -> list[Path]:
    listed: list[str] = []
    with suppress(BatchwrightError):  # a damaged record is about to be replaced anyway
        listed = record.files if (record := read_record(folder)) else []
    own = [path for path in folder.iterdir() if path.name in listed and path.is_file()]
    return own + _matching(folder, _WEIGHTS + _LOADED_WITH_WEIGHTS)
