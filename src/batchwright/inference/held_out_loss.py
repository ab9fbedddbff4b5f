"""A model's loss on some records, as training computes it, with the figures of a loss over several examples."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from batchwright import metrics
from batchwright.batching.grouping import LayoutPlan, group_examples
from batchwright.batching.layouts import micro_batch
from batchwright.batching.reference_scores import ReferenceScores
from batchwright.data.reading import BadRows
from batchwright.data.records import Record
from batchwright.data.rows import BadRow
from batchwright.encoding.encoder import Encoded
from batchwright.example import Example
from batchwright.heads import GroupLoss
from batchwright.inference.predictor import Predictor
from batchwright.metrics import Metrics
from batchwright.model.passes.loss import ModelWithLoss
from batchwright.model.patching import evaluating
from batchwright.model.probing.probe import choose_layout

_LOSS_EXAMPLES = 128


def without_bad(items: Sequence[object], bad_rows: BadRows) -> list[Any]:
    for item in items:
        if isinstance(item, BadRow):
            bad_rows.meet(item)
    return [item for item in items if not isinstance(item, BadRow)]


class HeldOutLoss:
    def __init__(self, predictor: Predictor, references: ReferenceScores | None) -> None:
        self._references = references
        self.coupled: list[tuple[Example, torch.Tensor]] = []
        self._predictor = predictor
        self._head = predictor.task.head
        self._module = ModelWithLoss(predictor.model, self._head)
        self._plan: LayoutPlan | None = None
        self.total = 0.0
        self.items = 0
        self._cut_answers = 0
        self._unknown = 0

    def add(self, records: Sequence[Record], bad_rows: BadRows) -> list[Record]:
        """Gives the records that could be used."""
        results = self._predictor.encoder.encode(records)
        encoded: list[Encoded] = without_bad(results, bad_rows)
        self._cut_answers += sum(any(cut.part == "answer" for cut in row.cuts) for row in encoded)
        self._unknown += sum(any(lost.part == "answer" for lost in row.unknown) for row in encoded)
        self.add_examples([example for row in encoded for example in row.examples])
        return [record for record, result in zip(records, results, strict=True) if not isinstance(result, BadRow)]

    def add_examples(self, examples: Sequence[Example]) -> None:
        for start in range(0, len(examples), _LOSS_EXAMPLES):
            self._add_chunk(examples[start : start + _LOSS_EXAMPLES])

    def extend(self, other: "HeldOutLoss") -> None:
        """Count the examples that another has scored with the same model."""
        self.coupled += other.coupled
        self.total += other.total
        self.items += other.items

    def _add_chunk(self, examples: Sequence[Example]) -> None:
        with evaluating(self._module):
            if self._plan is None:
                self._plan = choose_layout(self._module, examples, "auto", longest=0, training=False).plan
            values: dict[int, torch.Tensor] = {}
            for group in group_examples(examples, self._plan, self._predictor.limits.pass_tokens):
                found = self._module(micro_batch(group, self._plan), by_example=True).cpu().double()
                values.update(zip(map(id, group), found, strict=True))
        if isinstance(self._head, GroupLoss):
            self.coupled += [(example, values[id(example)]) for example in examples]
        else:
            self.total += float(sum(values.values()))
        self.items += sum(self._head.items(example) for example in examples)

    def as_reference(self) -> ReferenceScores:
        scores = ReferenceScores()
        scores.add([example for example, _ in self.coupled], [float(value) for _, value in self.coupled])
        return scores

    def metrics(self) -> Metrics:
        if not self.items:
            return {}
        if isinstance(head := self._head, GroupLoss):
            examples = [example for example, _ in self.coupled]
            values = torch.stack([v for _, v in self.coupled])
            if head.needs_reference:
                examples = (self._references or self.as_reference()).given_to(examples)
            return {
                "loss": metrics.finite(head.mean_loss(values, examples)),
                **head.figures(values, examples),
            }
        loss = self.total / self.items
        found = {"loss": metrics.finite(loss)}
        if self._head.over_vocabulary:
            found["perplexity"] = math.exp(loss) if loss < 700 else None
        return found

    def findings(self, found: Metrics) -> list[str]:
        sentences = {
            "References that are cut for the loss, though not for the other metrics": self._cut_answers,
            "References with characters that the tokenizer cannot write": self._unknown,
        }
        remarks = self._predictor.task.remarks(found)
        return [*(f"{sentence}: {count:,}." for sentence, count in sentences.items() if count), *remarks]
