"""A run as every rank sees it, and what it tells whoever is watching."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

import torch

from batchwright.batching.steps import StepSource
from batchwright.heads import Head
from batchwright.model.device.hardware import DTYPES
from batchwright.model.files.source import ModelSource
from batchwright.options import EngineName, Precision, TrainingOptions
from batchwright.recipe import Recipe
from batchwright.run.folder import PreviousRun, RunFolder
from batchwright.run.record import RunRecord
from batchwright.run_files import TRIALS
from batchwright.storing import as_stored
from batchwright.tasks.base import Task

if TYPE_CHECKING:  # `verify` runs an engine where pyarrow is not installed
    from batchwright.data.records import Record
    from batchwright.dataset.dataset import Dataset
    from batchwright.dataset.row_sampler import StoredSteps
    from batchwright.inference.rewards import Rewards
    from batchwright.inference.user_metric import UserMetric

_SECONDS_BETWEEN_NOTICES = 30


@dataclass(frozen=True, kw_only=True)
class Settings(TrainingOptions):
    """A run's options, with nothing left to derive. Of the training options, only those that were derived are here."""

    seed: int
    batch_size: int
    """With `step_tokens`, the rows of a step on average."""
    max_steps: int
    learning_rate: float
    head_learning_rate: float
    warmup: int
    decay: int | None = None
    precision: Precision
    four_bit: bool = False
    eval_every: int = 0
    keep_best: bool = False
    lora_config: dict[str, Any] | None = None
    """Further arguments of PEFT's LoraConfig."""

    layout: Literal["auto", "padded", "packed", "shared"]
    micro_batch_tokens: int
    gradient_checkpointing: bool
    checkpointed_blocks: int | None = None
    """None: all of them, if any."""
    offload_activations: bool = False
    tiled_mlp: bool = False
    processes: int
    engine: EngineName | None
    """None: one process, with no process group."""
    zero_stage: int | None
    offload: bool

    save_every: int | None
    """None: by the clock."""
    keep_checkpoints: int
    report_to: tuple[str, ...]

    # These follow from this machine, and are not stored.
    memory_for_passes: float | None = None
    """Where passes are sized by measuring, up to `micro_batch_tokens`: the most bytes that one may take."""
    open_savings: frozenset[str] = frozenset()
    """The options that save memory, and that the run may turn on by itself."""

    @property
    def shards_weights(self) -> bool:
        return self.engine == "fsdp" or self.zero_stage == 3

    def weight_dtype(self, loaded: torch.dtype | None) -> torch.dtype:
        """What the model is loaded as. `loaded` is the type of the user's own model, which is never rounded."""
        compute = DTYPES[self.precision]
        needs_no_fp32 = self.lora or self.bf16_weights or self.engine == "deepspeed"
        return compute if needs_no_fp32 and loaded in (None, compute) else torch.float32

    def to_json(self) -> dict[str, Any]:
        """By the options' names, so that a stored run reads as options again."""
        stored = as_stored(self, without=("epochs", "memory_for_passes", "open_savings"))
        return {name: list(value) if isinstance(value, tuple) else value for name, value in stored.items()}


class Teacher(NamedTuple):
    source: ModelSource
    top_k: int
    weight: float
    classes: int
    """How many of its first outputs the student has too."""


class Sample(NamedTuple):
    """The held-out rows whose predictions are scored."""

    records: list[Record]
    metric: UserMetric | None


@dataclass(frozen=True, kw_only=True)
class Run:
    """All that a rank needs. It is pickled for the processes that we launch."""

    source: ModelSource
    dataset: Dataset
    settings: Settings
    record: RunRecord
    folder: RunFolder
    previous: PreviousRun | None = None
    """What --resume found in the folder."""
    deepspeed_config: dict[str, Any] | None = None
    reference: ModelSource | None = None
    """Where --reference names one. Otherwise the model that the run begins with serves."""
    teacher: Teacher | None = None
    rewards: Rewards | None = None
    sample: Sample | None = None
    """With --select-by: what each evaluation may have to predict."""
    is_exposed: bool = False
    """Whether the user's code can reach the model between two steps, as a callback can reach a loaded one."""

    @property
    def recipe(self) -> Recipe:
        return self.dataset.recipe

    @property
    def task(self) -> Task:
        return self.dataset.task

    @property
    def head(self) -> Head:
        return self.dataset.head

    @property
    def title(self) -> str:
        """For a tracker: the folder's name, and for a trial that of its search too."""
        path = self.folder.path.resolve()
        return f"{path.parents[1].name}/{path.name}" if path.parent.name == TRIALS else path.name

    @property
    def checkpoint(self) -> Path | None:
        """Where to go on from."""
        return self.previous.checkpoint if self.previous else None

    @property
    def was_finished(self) -> bool:
        return self.previous is not None and self.previous.finished

    def steps(self) -> StepSource:
        """Whoever takes them closes them."""
        if self.dataset.stream is None:
            return self.stored_steps()
        from batchwright.dataset.streamed_steps import StreamedSteps

        settings = self.settings
        return StreamedSteps(self.source, self.dataset, settings.seed, settings.batch_size, settings.step_tokens)

    def stored_steps(self) -> StoredSteps:
        """Those over the rows that are stored, which of a stream are the first."""
        return self.dataset.steps(self.settings.batch_size, self.settings.seed, self.settings.step_tokens)


def added_targets(source: ModelSource, dataset: Dataset) -> list[int]:
    """Tokens that the model must learn to say, and that may be newer than its weights."""
    if not dataset.head.over_vocabulary:
        return []
    config = source.config.get_text_config()
    tokenizer = source.tokenizer
    ends = getattr(config, "eos_token_id", None)
    known = {
        getattr(config, "bos_token_id", None),
        tokenizer.unk_token_id,
        *(ends if isinstance(ends, list) else [ends]),
    }
    added = (
        set(tokenizer.added_tokens_decoder)
        - known
        - source.added_tokens.keys()
        - set(dataset.recipe.template_token_ids)
    )
    return sorted(added & dataset.train.tokens_in("labels")) if added else []


class Observer(Protocol):
    """Only the main rank's observer is heard. Arguments are JSON, so that they can cross from a launched process."""

    def notice(self, text: str) -> None: ...

    def began(self, steps_done: int, layout: str, engine: str) -> None: ...

    def stepped(self, line: dict[str, object]) -> bool:
        """`line` is the step's line of metrics.jsonl. True makes this step the run's last."""


def now_and_then(observer: Observer) -> Callable[[str], None]:
    """Give what passes on a notice of progress only if the last one is a while ago."""
    told = time.monotonic()

    def tell(text: str) -> None:
        nonlocal told
        if time.monotonic() - told > _SECONDS_BETWEEN_NOTICES:
            observer.notice(text)
            told = time.monotonic()

    return tell


class Unobserved:
    def notice(self, text: str) -> None:
        pass

    def began(self, steps_done: int, layout: str, engine: str) -> None:
        pass

    def stepped(self, line: dict[str, object]) -> bool:
        return False


@dataclass(frozen=True)
class Stopped:
    """The run was asked to stop, and saved a checkpoint after `step`."""

    step: int
    signal: int | None
