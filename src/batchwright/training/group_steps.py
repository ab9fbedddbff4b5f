"""Steps and evaluations of a head whose terms need several examples.

Where every term of a step lies in one micro-batch, that batch computes its own loss, in the usual single pass.
Otherwise a pass with no gradient gives every rank every example's value, each rank works out the loss and its slopes
on the host, and the usual backward pass takes those slopes as weights. Both passes draw the same dropout masks.
"""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain, pairwise
from typing import Any

import torch

from batchwright.batching.grouping import whole_rows
from batchwright.batching.reference_scores import ReferenceScores
from batchwright.batching.steps import StepSource
from batchwright.example import Example
from batchwright.heads import GroupLoss
from batchwright.metrics import Metrics
from batchwright.model.patching import dropout_rates
from batchwright.training.run import now_and_then
from batchwright.training.step_runner import Share, StepRunner, places_in


class GroupStepRunner(StepRunner):
    def __post_init__(self) -> None:
        super().__post_init__()
        assert isinstance(self.plan.head, GroupLoss)
        self.head = self.plan.head
        self._figures: Callable[[], Metrics] = dict

    @property
    def evaluates(self) -> bool:
        return super().evaluates or self.head.needs_reference

    @property
    def can_compile(self) -> bool:
        return super().can_compile and (self._values_need_gradients or not self._has_dropout)

    @property
    def can_queue_ahead(self) -> bool:
        """A step's figures are read from its own passes."""
        return False

    @cached_property
    def _has_dropout(self) -> bool:
        return bool(dropout_rates(self.engine.module))

    @property
    def _values_need_gradients(self) -> bool:
        """On a GPU the first pass is then the very program of the second, which alone assures the same dropout.

        Apple's GPU also has no attention dropout without them. Sharded weights would wait for a backward pass.
        """
        return self._has_dropout and self.engine.backend.is_asynchronous and self.engine.holds_weights_whole

    def score_as_reference(self, steps: StepSource) -> ReferenceScores:
        """With the model as it is now: the rows that the run will draw, and the held-out ones."""
        # Held-out rows go in the chunks of `evaluate`, so that they round alike and an untrained model's margins are 0.
        held = ((row.examples for row in source.eval) for source in self.data.sources if source.eval)
        chunks = chain.from_iterable(map(self._in_chunks, [steps.drawn(self.settings.max_steps), *held]))
        self.observer.notice("Scoring the answers with the reference model, once for the whole run.")
        scores = ReferenceScores()
        began = time.monotonic()
        tell = now_and_then(self.observer)
        for examples in chunks:
            scores.add(examples, self._evaluated(examples).tolist())
            tell(f"Reference scores: {len(scores):,} answers")
        scores.seconds = time.monotonic() - began
        return scores

    def train(self, step: int, steps: StepSource) -> dict[str, Any]:
        line = super().train(step, steps)
        if step == 1 and self.references:
            line["reference_seconds"] = round(self.references.seconds, 6)
        return line | {f"train_{name}": value for name, value in self._figures().items()}

    def _with_references(self, examples: list[Example]) -> list[Example]:
        return self.references.given_to(examples) if self.references else examples

    def lay_out(self, examples: list[Example]) -> Share:
        examples = self._with_references(examples)
        if self.head.stays_within_rows:
            starts = [index for index, example in enumerate(examples) if self.head.terms(example)]
            rows = [examples[start:end] for start, end in pairwise([*starts, len(examples)])]
            if shares := whole_rows(rows, self.plan, self.max_tokens, self.ranks.count):
                return replace(self._in_groups(examples, shares[self.ranks.rank]), parts_no_row=True)
        return self._by_cost(examples)

    def _backward(self, step: int, work: Share, weight: float, scale: float) -> tuple[list[torch.Tensor], int]:
        if work.parts_no_row:
            return self._in_one_pass(step, work, weight, scale)
        self._seed_step(step)
        with self.engine.not_syncing() if self._values_need_gradients else self.engine.without_gradients():
            values = self._values(work).requires_grad_()
        loss = self.head.summed_loss(values, work.examples, work.examples)
        slopes = torch.autograd.grad(loss, values)[0].float().numpy()
        self._figures = partial(self.head.figures, values.detach(), work.examples)

        learned = [example for example in work.examples if example.side not in self.head.constant_sides]
        second = work if len(learned) == len(work.examples) else self._by_cost(learned)
        places = places_in(work.examples, second.groups)
        batches = [replace(batch, weights=slopes[own]) for batch, own in zip(second.batches, places, strict=True)]
        _, computed = super()._backward(step, replace(second, batches=batches), weight, scale)
        return [loss.detach() / self.ranks.count], computed + sum(batch.computed_tokens for batch in work.batches)

    def _in_one_pass(self, step: int, work: Share, weight: float, scale: float) -> tuple[list[torch.Tensor], int]:
        found: list[torch.Tensor] = []

        def loss_of(group: list[Example], values: torch.Tensor) -> torch.Tensor:
            found.append(values.detach())
            return self.head.summed_loss(values, group, work.examples)

        pairs = zip(work.batches, work.groups, strict=True)
        batches = [replace(batch, weights=None, loss_of_values=partial(loss_of, group)) for batch, group in pairs]
        self._figures = lambda: self.head.figures(self._gathered(work, found), work.examples)
        return super()._backward(step, replace(work, batches=batches), weight, scale)
