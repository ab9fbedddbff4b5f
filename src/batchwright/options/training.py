"""Options of `train`. None means "derive it", or on `--resume`, "as the run began"."""

from dataclasses import dataclass
from typing import Literal

from batchwright.options.declare import option

Optimizer = Literal["adamw", "adafactor", "sgd"]
Schedule = Literal["linear", "cosine", "constant"]
EngineName = Literal["ddp", "fsdp", "deepspeed"]


@dataclass(frozen=True, kw_only=True)
class OutputOptions:
    """Output"""

    output_dir: str | None = option(None, "Where the model goes. Default: runs/MODEL-DATA.", metavar="DIR")
    overwrite: bool = option(False, "Replace the model or the run that DIR holds.")
    resume: bool = option(False, "Go on from the newest whole checkpoint in DIR, or start if there is none.")
    config: str | None = option(None, "A YAML file of options. The command line wins.", metavar="FILE")
    save_every: int | None = option(None, "Steps between checkpoints; 0 means none. Default: 10 minutes.", at_least=0)
    keep_checkpoints: int = option(2, "How many of the newest checkpoints to keep. Default: 2.", at_least=1)
    report_to: tuple[str, ...] = option((), "An Accelerate tracker, such as tensorboard or wandb.", metavar="NAME")


@dataclass(frozen=True, kw_only=True)
class TrainingOptions:
    """Training"""

    batch_size: int | None = option(None, "Rows in one optimizer step, over all devices.", at_least=1)
    epochs: float | None = option(None, "Passes over the data. Default: more for small data sets.", at_least=0)
    max_steps: int | None = option(None, "Optimizer steps; overrides --epochs.", at_least=1)
    optimizer: Optimizer | None = option(None, "Default: adamw. sgd has no momentum.")
    learning_rate: float | None = option(None, "The peak rate. Default: from the model's size.", at_least=0)
    head_learning_rate: float | None = option(
        None, "The peak rate of a new head. Default: --learning-rate if given, else a higher one.", at_least=0
    )
    schedule: Schedule | None = option(None, "How the rate falls after warm-up. Default: linear.")
    warmup: float | None = option(None, "Steps of warm-up, or below 1 a share of all steps.", at_least=0)
    weight_decay: float | None = option(None, "On matrices only; 0 turns it off. Default: 0.01.", at_least=0)
    max_grad_norm: float | None = option(None, "Clip gradients to this norm; 0 turns it off. Default: 1.", at_least=0)
    precision: Literal["auto", "fp32", "bf16", "fp16"] = option("auto", "Default: auto, from the hardware.")
    lora: int | None = option(None, "Train LoRA adapters of this rank, not all weights.", metavar="RANK", at_least=1)
    four_bit: bool | None = option(None, "With --lora, hold the frozen weights in 4 bits.")
    eval_every: int | None = option(None, "Steps between evaluations; 0 means only before and after.", at_least=0)
    keep_best: bool | None = option(None, "Save the weights with the lowest eval loss, not the last ones.")
    early_stopping: int | None = option(
        None, "Stop after N evaluations with no new lowest loss, and keep the best weights.", at_least=1
    )


@dataclass(frozen=True, kw_only=True)
class ScaleOptions:
    """Speed and memory (these never change the result)"""

    layout: Literal["auto", "padded", "packed", "shared"] = option("auto", "How a step's tokens are arranged.")
    micro_batch_tokens: int | None = option(None, "Tokens in one forward pass. Default: from memory.", at_least=1)
    gradient_checkpointing: bool | None = option(None, "Recompute activations to save memory.")
    memory_check: bool = option(True, "Stop before loading weights if the run is not expected to fit.")
    processes: int | None = option(None, "How many to launch. Default: one for each visible GPU.", at_least=1)
    engine: EngineName | None = option(None, "How processes share the model. Default: ddp.")
    zero_stage: Literal[1, 2, 3] | None = option(None, "DeepSpeed's ZeRO stage. Default: 2.")
    offload: bool | None = option(None, "DeepSpeed: keep the optimizer (stage 3: the weights too) in host memory.")
    deepspeed_config: str | None = option(None, "A DeepSpeed JSON config of your own.", metavar="FILE")


RunOptions = tuple[TrainingOptions, ScaleOptions, OutputOptions]
