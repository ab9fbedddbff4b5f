"""Options of the commands that use a model, and of what `train` does once the model is saved."""

from dataclasses import dataclass
from typing import Literal

from batchwright.options.declare import option

TRAINING_ONLY = ("eval_data", "eval_fraction")
"""Data options that mean nothing to a command that reads one split."""


@dataclass(frozen=True, kw_only=True)
class InferenceOptions:
    """Speed and memory"""

    batch_size: int = option(64, "The most rows in one forward pass. Default: 64.", at_least=1)
    precision: Literal["auto", "fp32", "bf16", "fp16"] = option("auto", "Default: auto, which is fp32 if that fits.")
    four_bit: bool | None = option(None, "Hold the weights in 4 bits. Default: as in training.")


@dataclass(frozen=True, kw_only=True)
class HubOptions:
    """Sharing"""

    push_to_hub: str | None = option(None, "Upload the model to this hub repository.", metavar="USER/NAME")
    public: bool = option(False, "Make a new repository public. Default: private.")


@dataclass(frozen=True, kw_only=True)
class ResultOptions(HubOptions):
    """After training"""

    metric_rows: int | None = option(
        None, "Held-out rows to score before and after; 0 means none. Default: as many as cost little.", at_least=0
    )


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    """Export"""

    overwrite: bool = option(False, "Replace the model that OUT holds.")
    precision: Literal["auto", "fp32", "bf16", "fp16"] = option(
        "auto", "Of the saved weights. Default: fp32 if it fits."
    )
    trust_remote_code: bool = option(False, "Run Python code that comes with the model.")
