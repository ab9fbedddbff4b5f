"""What goes into a run, and what it tells whoever is watching."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from batchwright.model_info import ModelInfo
from batchwright.preparation.recipe import Recipe
from batchwright.preparation.store import ExampleStore
from batchwright.run_folder import RunRecord
from batchwright.training.settings import Settings


@dataclass(frozen=True)
class Data:
    train: ExampleStore
    eval: ExampleStore | None
    recipe: Recipe


@dataclass(frozen=True, kw_only=True)
class Job:
    """All that a rank needs. It is pickled for the processes that we launch."""

    model: Any
    """A name, a folder or a loaded model."""
    info: ModelInfo
    data: Data
    settings: Settings
    record: RunRecord
    folder: Path
    checkpoint: Path | None = None
    """Where to go on from."""
    deepspeed_config: dict[str, Any] | None = None
    trust_remote_code: bool = False


class Observer(Protocol):
    """Only the main rank's observer is heard. Arguments are JSON, so that they can cross from a launched process."""

    def notice(self, text: str) -> None: ...

    def began(self, steps_done: int, layout: str, engine: str) -> None: ...

    def stepped(self, line: dict[str, Any]) -> None:
        """`line` is the step's line of metrics.jsonl."""


class Unobserved:
    def notice(self, text: str) -> None:
        pass

    def began(self, steps_done: int, layout: str, engine: str) -> None:
        pass

    def stepped(self, line: dict[str, Any]) -> None:
        pass


@dataclass(frozen=True)
class Stopped:
    """The run was asked to stop, and saved a checkpoint after `step`."""

    step: int
    signal: int | None
