"""Open the record of a run that any release has stored.

Every release so far writes format 1, and has only added keys. A key that a record lacks takes its field's default,
which is what that run did. So a new format is the only thing that would need a migration here.
"""

from collections.abc import Mapping
from typing import Any

from batchwright.errors import BatchwrightError

FORMAT = 1
ROW_HISTORY = "row_history"
"""The key, in a run's summary, of the rows that its model was trained on."""

# What every record of format 1 has, in the parts that stay plain dicts.
_SETTINGS = (
    "seed", "batch_size", "max_steps", "optimizer", "learning_rate", "head_learning_rate", "schedule", "warmup",
    "weight_decay", "max_grad_norm", "precision", "lora", "four_bit", "eval_every", "keep_best", "early_stopping",
    "layout", "micro_batch_tokens", "gradient_checkpointing", "processes", "engine", "zero_stage", "save_every",
)  # fmt: skip
_SUMMARY = ("task", "columns", "train", "eval", "notices")
_SPLIT = ("rows", "tokens", "longest", "cuts", "skipped")
_FIGURES = ("steps", "tokens", "computed_tokens", "seconds")


def upgrade(stored: dict[str, Any]) -> dict[str, Any]:
    """Give a stored record in the present format, or raise KeyError for one that is damaged."""
    if stored["format"] != FORMAT:
        raise BatchwrightError(
            f"The run is stored in format {stored['format']!r}, and this version reads format {FORMAT}.",
            "Run: pip install --upgrade batchwright",
        )
    summary = stored["summary"]
    parts = [(stored["settings"], _SETTINGS), (stored["data_options"], ()), (stored["versions"], ()), (summary, ())]
    if stored["command"]:  # an uploaded record has no summary of its rows
        parts.append((summary, _SUMMARY))
        parts += [(summary[side], _SPLIT) for side in ("train", "eval") if summary.get(side) is not None]
    if stored.get("files"):
        parts.append((stored["metrics"], _FIGURES))
    for part, keys in parts:
        if missing := set(keys) - part.keys():
            raise KeyError(min(missing))
    return stored


def predates_row_history(summary: Mapping[str, object]) -> bool:
    """Whether a run is from before rows had a history. Resumed, it keeps that release's rows and examples."""
    return ROW_HISTORY not in summary
