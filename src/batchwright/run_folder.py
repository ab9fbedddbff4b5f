"""Read and write what a run leaves beside its weights: `batchwright.json` and `metrics.jsonl`."""

import dataclasses
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from batchwright.errors import BatchwrightError

FORMAT = 1
RECORD = "batchwright.json"
STEP_LOG = "metrics.jsonl"
BEFORE = "_before"
"""Ends the name of a metric of the model that the run began with."""
RUN_FIGURES = ("steps", "best_step", "train_loss", "tokens", "computed_tokens", "seconds", "scored_rows")
"""Those of a run's metrics that say what it cost, not how good its model is."""


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    model: str
    """The model that the run began with: a hub name or an absolute path."""
    data: str | None
    """None where the rows were an object in memory."""
    command: str
    """Repeats the run."""
    settings: dict[str, Any]
    """Every training option by name, resolved."""
    data_options: dict[str, Any]
    recipe: dict[str, Any]
    """All that is needed to rebuild a prompt's tokens."""
    summary: dict[str, Any]
    fingerprint: str
    """Of the data: its content, the tokenizer and the way rows became examples."""
    model_fingerprint: str
    versions: dict[str, str]
    metrics: dict[str, Any] = field(default_factory=dict)
    files: list[str] = field(default_factory=list)
    """The model's files, which the next run in this folder may replace."""

    @property
    def preamble(self) -> dict[str, Any]:
        """The "system" prompt and the "tools", if every training row had them. None: it varied, or is private."""
        return dict(self.summary.get("preamble", {}))

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, **dataclasses.asdict(self)}

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "RunRecord":
        if content["format"] != FORMAT:
            raise BatchwrightError(
                f"The run is stored in format {content['format']!r}, and this version reads format {FORMAT}.",
                "Run: pip install --upgrade batchwright",
            )
        return cls(**{item.name: content[item.name] for item in dataclasses.fields(cls) if item.name in content})


def read_record(folder: str | Path, name: str = RECORD) -> RunRecord | None:
    """None where the folder holds no record."""
    path = Path(folder) / name
    if not path.is_file():
        return None
    try:
        return RunRecord.from_json(json.loads(path.read_text(encoding="utf-8")))
    except (ValueError, TypeError, KeyError) as error:
        raise BatchwrightError(
            f"{path} is damaged ({type(error).__name__}: {error}).", "Restore it from a copy, or delete it."
        ) from error


def write_record(folder: str | Path, record: RunRecord, name: str = RECORD) -> None:
    write_atomically(Path(folder) / name, json.dumps(record.to_json(), indent=2) + "\n")


def read_steps(folder: str | Path) -> list[dict[str, Any]]:
    """One object a step. A line that a crash tore ends the log."""
    path = Path(folder) / STEP_LOG
    steps = []
    for line in path.read_bytes().splitlines() if path.is_file() else []:
        try:
            steps.append(json.loads(line))
        except ValueError:
            break
    return steps


def write_atomically(path: Path, text: str) -> None:
    """After a crash the file holds either the old text or the new."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.write_text(text, encoding="utf-8", newline="\n")
        flush_to_disk(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def flush_to_disk(path: Path) -> None:
    with path.open("r+b") as file:  # Windows syncs only a file that is open for writing
        os.fsync(file.fileno())
