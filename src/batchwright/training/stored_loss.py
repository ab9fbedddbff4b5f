"""A model's loss on a run's held-out examples, as `evaluate` computes it, under the names that the run gives it."""

from typing import NamedTuple

from batchwright.batching.reference_scores import ReferenceScores
from batchwright.dataset.dataset import Dataset
from batchwright.heads import needs_reference
from batchwright.inference.held_out_loss import HeldOutLoss
from batchwright.inference.predictor import Predictor
from batchwright.reports.progress import OnRows
from batchwright.run.record import SOURCE_LOSS

_ROWS_AT_ONCE = 128


class StoredLoss(NamedTuple):
    metrics: dict[str, float]
    """Those that are defined."""
    as_reference: ReferenceScores | None
    """Each example's own loss, where the head measures one model against another."""


def stored_loss(
    predictor: Predictor, dataset: Dataset, references: ReferenceScores | None, on_rows: OnRows
) -> StoredLoss:
    """Score the examples of every DATA, each with its own template. With no `references`, the model is its own."""
    whole = HeldOutLoss(predictor, references)
    parts = {}
    for source in dataset.sources:
        if not source.eval:
            continue
        part = HeldOutLoss(predictor, references)
        for start in range(0, len(source.eval), _ROWS_AT_ONCE):
            rows = range(start, min(start + _ROWS_AT_ONCE, len(source.eval)))
            part.add_examples(source.eval.examples(rows))
            on_rows(len(rows))
        whole.extend(part)
        parts[SOURCE_LOSS + source.name] = part
    metrics = whole.metrics()
    metrics.pop("perplexity", None)
    metrics["eval_loss"] = metrics.pop("loss")
    if len(parts) > 1:
        metrics |= {name: part.metrics()["loss"] for name, part in parts.items()}
    defined = {name: value for name, value in metrics.items() if value is not None}
    return StoredLoss(defined, whole.as_reference() if needs_reference(dataset.head) else None)
