"""A run's folder: who may write to it, what it holds, and how a new model takes the old one's place.

While a run is unfinished its record lies in `batchwright.running.json`. A model that was there before stays whole, with
its own record, until the new one has been written in full beside it. One rename then makes the new one the folder's
model: whoever opens the folder next completes the moves, if a crash cut them short.
"""

import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

import filelock
from safetensors import SafetensorError

from batchwright.errors import BatchwrightError
from batchwright.run.checkpoints import Checkpoints, is_checkpoint
from batchwright.run.record import RunRecord
from batchwright.run_files import CARD, CHECKPOINTS, RECORD, REPORT, RUNNING, STEP_LOG
from batchwright.writing import (
    PARTIAL,
    clear_leftovers,
    flush_to_disk,
    is_among,
    is_sealed,
    sealed,
    staging_folder,
    write_text,
)

_LOCK = ".batchwright.lock"
_STAGING, _READY = ".batchwright.staging", ".batchwright.ready"
_REPLACED = ".replaced.json"
_OLD_EXPORT_STAGING = ".export????????"  # where the first release wrote an export
_CONFIGS = ("config.json", "adapter_config.json")
_STEP_KEYS = {"step", "loss", "tokens", "computed_tokens", "seconds"}
_WEIGHTS = (
    "model.safetensors", "model-?????-of-?????.safetensors", "model.safetensors.index.json",
    "pytorch_model.bin", "pytorch_model-?????-of-?????.bin", "pytorch_model.bin.index.json",
    "adapter_model.safetensors", "adapter_model.bin",
)  # fmt: skip
# Left from another model, any of these would change how the new one loads.
_LOADED_WITH_WEIGHTS = (
    "config.json", "adapter_config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json",
    "special_tokens_map.json", "added_tokens.json", "chat_template.jinja", "additional_chat_templates/*.jinja",
    "preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json",
)  # fmt: skip
_PAGES = (CARD, REPORT)
_WRITTEN_BY_A_RUN = (RECORD, RUNNING, STEP_LOG, *_PAGES)


@dataclass(frozen=True)
class PreviousRun:
    """The run that a folder holds."""

    record: RunRecord
    finished: bool = False
    checkpoint: Path | None = None
    damaged: tuple[Path, ...] = ()


@dataclass(frozen=True)
class RunFolder:
    path: Path

    def __str__(self) -> str:
        return str(self.path)

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.path / CHECKPOINTS)

    def record(self, name: str = RECORD) -> RunRecord | None:
        """None where the folder holds no record."""
        path = self.path / name
        if not path.is_file():
            return None
        try:
            return RunRecord.from_json(json.loads(path.read_text(encoding="utf-8")))
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise BatchwrightError(
                f"{path} is damaged ({type(error).__name__}: {error}).", "Restore it from a copy, or delete it."
            ) from error

    def steps(self) -> list[dict[str, Any]]:
        """One object a step. A line that a crash tore, or that was damaged later, is passed over."""
        path, steps = self.path / STEP_LOG, []
        for text in path.read_bytes().splitlines() if path.is_file() else []:
            with suppress(ValueError):
                if isinstance(line := json.loads(text), dict) and line.keys() >= _STEP_KEYS:
                    steps.append(line)
        return steps

    def weight_files(self) -> list[Path]:
        return self._matching(_WEIGHTS)

    def why_no_model(self) -> BatchwrightError | None:
        """For a folder that belongs to a run, and that someone took for its model."""
        cure = "Finish the run with `batchwright train --resume`, and give the run's folder."
        if is_checkpoint(self.path):
            return BatchwrightError(f"{self} is a checkpoint, which serves only to resume a run.", cure)
        if (self.path / RUNNING).is_file() and not (self.path / "config.json").exists():
            return BatchwrightError(f"The run in {self} has not finished, so it holds no model yet.", cure)
        return None

    def occupants(self) -> list[str]:
        """What a new run would replace. A run that ended before its first checkpoint left nothing worth keeping."""
        names = [path.name for path in self._matching(_WEIGHTS + _LOADED_WITH_WEIGHTS + _WRITTEN_BY_A_RUN)]
        names += [f"{self.checkpoints.path.name}/"] if self.checkpoints.by_step() else []
        return [] if names in ([RUNNING], [RUNNING, STEP_LOG]) else names

    def claim(self, *, overwrite: bool, resume: bool | None = None, inputs: Sequence[Path] = ()) -> PreviousRun | None:
        """The run to go on from, if any. Refuses to replace anything unasked. `resume` is None outside training."""
        if resume and overwrite:
            raise BatchwrightError("--resume and --overwrite contradict each other.", "Give one of them.")
        for path in self._matching(_WEIGHTS + _LOADED_WITH_WEIGHTS + _WRITTEN_BY_A_RUN):
            if is_among(path, inputs):
                raise BatchwrightError(
                    f"{path} is an input, and the run would replace it.", "Choose another --output-dir."
                )
        if not (found := self.occupants()):
            return None
        if resume and (previous := self._previous_run()):
            return previous
        if not overwrite:
            resumable = "--resume to go on with its run, " if resume is False else ""
            raise BatchwrightError(
                f"{self} already holds {', '.join(found[:4])}{' and more' if found[4:] else ''}"
                f"{', but no run to resume' if resume else ''}.",
                f"Pass {resumable}--overwrite to replace {'them' if found[1:] else 'it'}, or another --output-dir.",
            )
        return None

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other writers out. The system drops the lock when its process dies. A folder left empty goes again."""
        created = [level for level in (self.path, *self.path.parents) if not os.path.lexists(level)]
        lock = filelock.FileLock(self.path / _LOCK, timeout=0)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except filelock.Timeout:
            raise BatchwrightError(
                f"Another run is writing to {self}.", "Wait for it to end, or choose another --output-dir."
            ) from None
        except OSError as error:
            raise BatchwrightError(
                f"Cannot write to {self}: {error.strerror}.", "Choose another --output-dir."
            ) from error
        try:
            with self.writing():
                self._tidy()
            yield
        finally:
            with suppress(OSError):  # Windows refuses while the file is open, and removes it on release
                (self.path / _LOCK).unlink()
            lock.release()
            with suppress(OSError):
                for level in created:
                    level.rmdir()

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # safetensors and tokenizers write from Rust, and name the system's error only in words.
            if not isinstance(error, OSError | SafetensorError) and "(os error " not in str(error):
                raise
            raise BatchwrightError(
                f"Cannot write to {self}: {error}",
                "If the disk is full, free some space. "
                "Earlier checkpoints are unharmed, and --resume goes on from them.",
            ) from error

    def begin(self, record: RunRecord, steps_done: int) -> None:
        """Take the folder for this run, and forget whatever happened in it after `steps_done`."""
        if not self._holds_a_run():
            _set_aside(self._matching((STEP_LOG,)))
        self.checkpoints.remove_after(steps_done)
        self.write_record(record, RUNNING)
        kept = (line for line in self.steps() if line["step"] <= steps_done)
        write_text(self.path / STEP_LOG, "".join(json.dumps(line) + "\n" for line in kept))

    def append_step(self, line: dict[str, Any]) -> None:
        with (self.path / STEP_LOG).open("a", encoding="utf-8", newline="\n") as log:
            log.write(json.dumps(line) + "\n")

    def flush_steps(self) -> None:
        flush_to_disk(self.path / STEP_LOG)

    def write_record(self, record: RunRecord, name: str = RECORD) -> None:
        write_text(self.path / name, json.dumps(record.to_json(), indent=2) + "\n")

    def write_page(self, name: str, text: str) -> None:
        """A page that someone wrote or edited is kept under another name."""
        with self.writing():
            _set_aside(page for page in self._matching((name,)) if not is_sealed(page))
            write_text(self.path / name, sealed(text))

    def publish(
        self,
        write_model: Callable[[Path], None],
        record: RunRecord | None,
        *,
        trained_here: bool,
        card: Callable[[list[str]], str] | None = None,
    ) -> list[str]:
        """Write the model aside, swap it in, and only then call the run finished. Gives the model's files.

        Unless it was `trained_here`, the steps of the folder's earlier run go with that run's model. `card` makes the
        README from the names of the model's files, so that it arrives with them.
        """
        with staging_folder(self.path / _STAGING) as staging:
            write_model(staging)
            names = _files_under(staging)
            if record is not None:
                RunFolder(staging).write_record(replace(record, files=names))
            for name in names:
                flush_to_disk(staging / name)
            if card is not None:
                write_text(staging / CARD, sealed(card(names)))
            old = {*self._old_model(), *self._matching((RECORD,))}
            old.update(page for page in self._matching(_PAGES) if is_sealed(page))
            old.update(self._matching((STEP_LOG,)) if self._holds_a_run() and not trained_here else ())
            _set_aside(
                path for name in _files_under(staging) if (path := self.path / name).exists() and path not in old
            )
            write_text(staging / _REPLACED, json.dumps([path.relative_to(self.path).as_posix() for path in old]))
            staging.rename(self.path / _READY)
        self._swap_in()
        return names

    def finish_publishing(self) -> None:
        """For a reader: complete the swap of a command that was killed in the middle of it."""
        if os.path.isdir(self.path / _READY):  # noqa: PTH112 - Path.is_dir raises for a name that is too long
            with self.locked():
                pass

    def _swap_in(self) -> None:
        """Can start again at any point. Loading needs a config, so the old one goes first and the new comes last."""
        ready = self.path / _READY
        if (ready / _REPLACED).exists():
            for name in sorted(json.loads((ready / _REPLACED).read_bytes()), key=lambda name: name not in _CONFIGS):
                if ".." not in Path(name).parts and not Path(name).is_absolute():
                    (self.path / name).unlink(missing_ok=True)
            (ready / _REPLACED).unlink()
        for name in sorted(_files_under(ready), key=lambda name: name in _CONFIGS):
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (ready / name).replace(self.path / name)
        (self.path / RUNNING).unlink(missing_ok=True)
        shutil.rmtree(ready)

    def _tidy(self) -> None:
        """After a command that was killed."""
        if (self.path / _READY).is_dir():
            self._swap_in()
        for leftover in (self.path / _STAGING, self.checkpoints.path / PARTIAL, *self.path.glob(_OLD_EXPORT_STAGING)):
            shutil.rmtree(leftover, ignore_errors=True)
        for name in _WRITTEN_BY_A_RUN:
            clear_leftovers(self.path / name)

    def _holds_a_run(self) -> bool:
        return bool(self._matching((RECORD, RUNNING)))

    def _previous_run(self) -> PreviousRun | None:
        if self.weight_files() and not (self.path / RUNNING).exists() and (finished := self.record()):
            return PreviousRun(finished, finished=True)
        checkpoint, damaged = self.checkpoints.newest_whole()
        record = checkpoint.record if checkpoint else self.record(RUNNING)
        if record is None:
            return None
        return PreviousRun(record, checkpoint=checkpoint.path if checkpoint else None, damaged=tuple(damaged))

    def _old_model(self) -> list[Path]:
        listed: list[str] = []
        with suppress(BatchwrightError):  # a damaged record is about to be replaced anyway
            listed = record.files if (record := self.record()) else []
        found = (*self.path.iterdir(), *self.path.glob("*/config.json"))
        own = [path for path in found if path.relative_to(self.path).as_posix() in listed and path.is_file()]
        return own + self._matching(_WEIGHTS + _LOADED_WITH_WEIGHTS)

    def _matching(self, patterns: tuple[str, ...]) -> list[Path]:
        return [path for pattern in patterns for path in sorted(self.path.glob(pattern))]


def _files_under(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def _set_aside(files: Iterable[Path]) -> None:
    """Somebody's README.md becomes README.old-1.md."""
    for file in list(files):
        names = (file.with_stem(f"{file.stem}.old-{number}") for number in count(1))
        file.rename(next(name for name in names if not name.exists()))
