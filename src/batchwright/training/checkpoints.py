"""Checkpoints on disk: whole tensors by name, so that any engine on any number of processes can read them.

A checkpoint is a folder of safetensors files and a `state.json` that lists their checksums. It is written under a
hidden name, flushed, and renamed. Nothing in it is pickled.
"""

import dataclasses
import json
import re
import shutil
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from batchwright.run_folder import RunRecord, flush_to_disk, write_atomically

FOLDER = "checkpoints"
_STATE = "state.json"
_PARTIAL = ".partial"
_BYTES_PER_FILE = 2**30


@dataclass(kw_only=True)
class Progress:
    """How far a run has come. With the step's number, it is all the state there is beside the tensors."""

    step: int = 0
    eval_loss_before: float | None = None
    eval_loss: float | None = None
    best_step: int | None = None
    best_loss: float | None = None
    evals_since_best: int = 0
    loss_scale: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    progress: Progress
    record: RunRecord
    checksums: dict[str, int]

    @classmethod
    def open(cls, path: Path) -> "Checkpoint | None":
        """None where its state cannot be read."""
        try:
            state = json.loads((path / _STATE).read_bytes())
            if state.pop("checksum") != _own_checksum(state):
                return None
            return cls(path, Progress(**state["progress"]), RunRecord.from_json(state["run"]), state["checksums"])
        except (OSError, ValueError, TypeError, KeyError, AttributeError):
            return None

    def is_whole(self) -> bool:
        files = {self.path / name: checksum for name, checksum in self.checksums.items()}
        return all(file.is_file() and _checksum(file) == checksum for file, checksum in files.items())

    def tensor_files(self) -> dict[str, Path]:
        """Which file holds each tensor."""
        files: dict[str, Path] = {}
        for name in self.checksums:
            with safe_open(self.path / name, "pt") as file:
                files |= dict.fromkeys(file.keys(), self.path / name)
        return files


def read_tensor(file: Path, key: str) -> torch.Tensor:
    with safe_open(file, "pt") as opened:
        return opened.get_tensor(key)  # type: ignore[no-any-return]


def path_of(folder: Path, step: int) -> Path:
    return folder / FOLDER / f"step-{step:06d}"


def list_all(folder: Path) -> dict[int, Path]:
    """By step, newest first, whole or not."""
    found = [re.fullmatch(r"step-(\d+)", path.name) for path in (folder / FOLDER).glob("step-*")]
    return {int(name[1]): folder / FOLDER / name[0] for name in sorted(filter(None, found), key=lambda n: -int(n[1]))}


def newest_whole(folder: Path) -> tuple[Checkpoint | None, list[Path]]:
    """The checkpoint to go on from, and the damaged ones that are newer."""
    damaged: list[Path] = []
    for path in list_all(folder).values():
        checkpoint = Checkpoint.open(path)
        if checkpoint and checkpoint.is_whole() and _its_best_is_whole(checkpoint, folder):
            return checkpoint, damaged
        damaged.append(path)
    return None, damaged


def _its_best_is_whole(checkpoint: Checkpoint, folder: Path) -> bool:
    best_step = checkpoint.progress.best_step
    if best_step is None or best_step == checkpoint.progress.step:
        return True
    best = Checkpoint.open(path_of(folder, best_step))
    return best is not None and best.is_whole()


def write(folder: Path, tensors: Iterable[tuple[str, torch.Tensor]], progress: Progress, record: RunRecord) -> None:
    partial = folder / FOLDER / _PARTIAL
    shutil.rmtree(partial, ignore_errors=True)
    try:
        partial.mkdir(parents=True)
        checksums = {}
        for number, group in enumerate(_in_files(tensors), 1):
            file = partial / f"tensors-{number:05d}.safetensors"
            save_file(group, file)
            flush_to_disk(file)
            checksums[file.name] = _checksum(file)
        state = {"format": 1, "progress": dataclasses.asdict(progress), "checksums": checksums, "run": record.to_json()}
        write_atomically(partial / _STATE, json.dumps(state | {"checksum": _own_checksum(state)}))
        partial.rename(path_of(folder, progress.step))
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def prune(folder: Path, keep: int) -> None:
    """Keep the newest few, and the best step that each of those would end on."""
    found = list_all(folder)
    newest = list(found)[:keep]
    best = [checkpoint.progress.best_step for step in newest if (checkpoint := Checkpoint.open(found[step]))]
    for step, path in found.items():
        if step not in newest + best:
            _remove(path)


def remove_after(folder: Path, step: int) -> None:
    """Oldest first, so that a crash half-way never makes an older checkpoint the newest."""
    for later in sorted(found for found in list_all(folder) if found > step):
        _remove(list_all(folder)[later])
    shutil.rmtree(folder / FOLDER / _PARTIAL, ignore_errors=True)


def _remove(path: Path) -> None:
    partial = path.with_name(_PARTIAL)
    shutil.rmtree(partial, ignore_errors=True)
    shutil.rmtree(path.rename(partial))


def _in_files(tensors: Iterable[tuple[str, torch.Tensor]]) -> Iterator[dict[str, torch.Tensor]]:
    """Groups of about a gigabyte, so that the host never holds a sharded model whole."""
    group, size = {}, 0
    for key, tensor in tensors:
        group[key] = tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
        size += tensor.nbytes
        if size >= _BYTES_PER_FILE:
            yield group
            group, size = {}, 0
    if group:
        yield group


def _own_checksum(state: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(state).encode())


def _checksum(file: Path) -> int:
    checksum = 0
    with file.open("rb") as opened:
        while block := opened.read(2**24):
            checksum = zlib.crc32(block, checksum)
    return checksum
