"""The unit that tasks produce and layouts consume."""

from dataclasses import dataclass
from typing import Literal

IGNORE = -100

Objective = Literal["causal", "seq2seq", "masked", "tag", "classify", "multilabel", "regress"]
"""Which head and loss a run uses."""

Labels = list[int] | int | list[float] | float


@dataclass(frozen=True, slots=True)
class Example:
    """One unpadded sequence, with `labels` as transformers expects them.

    causal, masked, tag: an id or IGNORE per input token, unshifted. seq2seq: the target's ids.
    classify: a class id. multilabel: 0.0 or 1.0 per class. regress: a float.
    """

    input_ids: list[int]
    labels: Labels
    token_type_ids: list[int] | None = None


def supervised_items(example: Example, objective: Objective) -> int:
    """How many terms the example adds to its step's loss."""
    if objective in ("classify", "multilabel", "regress"):
        return 1
    assert isinstance(example.labels, list)
    # Nothing precedes a causal example's first token, so it cannot be predicted.
    labels = example.labels[1:] if objective == "causal" else example.labels
    return len(labels) - labels.count(IGNORE)


def token_count(example: Example, objective: Objective) -> int:
    """Tokens in the example: for seq2seq, source and target together."""
    if objective == "seq2seq":
        assert isinstance(example.labels, list)
        return len(example.input_ids) + len(example.labels)
    return len(example.input_ids)
