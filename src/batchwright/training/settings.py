"""A run's options with nothing left to derive."""

from dataclasses import dataclass
from typing import Literal

from batchwright.options.training import EngineName, Optimizer, Schedule

Precision = Literal["fp32", "bf16", "fp16"]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Each field has its option's name, so a stored run reads as options again."""

    seed: int
    batch_size: int
    max_steps: int
    optimizer: Optimizer
    learning_rate: float
    head_learning_rate: float
    schedule: Schedule
    warmup: int
    weight_decay: float
    max_grad_norm: float
    precision: Precision
    lora: int | None
    four_bit: bool
    eval_every: int
    keep_best: bool
    early_stopping: int | None

    layout: Literal["auto", "padded", "packed", "shared"]
    micro_batch_tokens: int
    gradient_checkpointing: bool
    processes: int
    engine: EngineName | None
    """None: one process, with no process group."""
    zero_stage: int | None
    offload: bool

    save_every: int | None
    """None: by the clock."""
    keep_checkpoints: int
    report_to: tuple[str, ...]

    @property
    def shards_weights(self) -> bool:
        return self.engine == "fsdp" or self.zero_stage == 3
