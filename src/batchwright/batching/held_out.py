"""The held-out loss from each example's value, for the training loop and for `evaluate` alike."""

import math
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from batchwright.batching.reference_scores import ReferenceScores
from batchwright.example import Example
from batchwright.heads import GroupLoss, Head
from batchwright.metrics import Metrics

EXAMPLES_AT_ONCE = 128


class HeldOutValues:
    """All held-out rows count as one step. Only a loss over several examples has to keep them."""

    def __init__(self, head: Head, references: ReferenceScores | None = None) -> None:
        """With no `references`, the model is its own."""
        self.head = head
        self.references = references
        self.examples: list[Example] = []
        self.values: list[Tensor] = []
        self.total = 0.0
        self.items = 0

    def __bool__(self) -> bool:
        return self.items > 0

    @classmethod
    def joined(cls, parts: Iterable["HeldOutValues"]) -> "HeldOutValues":
        """Count together what one model has scored."""
        first, *others = parts
        whole = cls(first.head, first.references)
        for part in (first, *others):
            whole.examples += part.examples
            whole.values += part.values
            whole.total += part.total
            whole.items += part.items
        return whole

    def add(self, examples: Sequence[Example], values: Tensor) -> None:
        """`values` are on the host, in the examples' order."""
        self.items += sum(map(self.head.items, examples))
        if isinstance(self.head, GroupLoss):
            self.examples += examples
            self.values.append(values)
        else:
            self.total += float(values.sum())

    def loss(self) -> float:
        if not isinstance(self.head, GroupLoss):
            return self.total / self.items if self else math.nan
        return self.head.mean_loss(torch.cat(self.values), self._with_references(self.head))

    def figures(self) -> Metrics:
        """The metrics that come with the loss."""
        if not isinstance(self.head, GroupLoss):
            return {}
        return self.head.figures(torch.cat(self.values), self._with_references(self.head))

    def as_reference(self) -> ReferenceScores:
        scores = ReferenceScores()
        scores.add(self.examples, [value for values in self.values for value in values.tolist()])
        return scores

    def _with_references(self, head: GroupLoss) -> list[Example]:
        if not head.needs_reference:
            return self.examples
        return (self.references or self.as_reference()).given_to(self.examples)


def evaluation(parts: Mapping[str, HeldOutValues]) -> tuple[float, Metrics]:
    """Give the loss over all parts, and the figures beside it. Among several parts, those hold each one's loss."""
    whole = HeldOutValues.joined(parts.values())
    each: Metrics = {name: part.loss() for name, part in parts.items()} if len(parts) > 1 else {}
    return whole.loss(), each | whole.figures()
