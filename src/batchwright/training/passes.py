"""One training step or one evaluation, exact on any number of ranks.

Every rank reads the step's examples, so each knows the number of supervised items without asking. It lays out its own
share, and weighs every micro-batch's summed loss by ranks / items, because engines average over ranks. A rank with
too few micro-batches makes up the number with fillers of weight 0. The host waits for the device once, at the update.
Before that, while a GPU works through its queue, the host lays out the next step.
"""

import hashlib
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from batchwright.batching.grouping import LayoutPlan, group_examples, share_among_ranks
from batchwright.batching.layouts import MicroBatch, filler, micro_batch
from batchwright.batching.steps import StepSource
from batchwright.errors import BatchwrightError
from batchwright.example import Example
from batchwright.model.device_memory import bound_reserve, is_out_of_memory, release_memory
from batchwright.objectives.metrics import Metrics
from batchwright.run.record import SOURCE_LOSS
from batchwright.training.engines.base import Engine
from batchwright.training.optimizer import LossScale, rate_factor
from batchwright.training.run import Observer

if TYPE_CHECKING:
    from batchwright.encoding.store import ExampleStore

Result = TypeVar("Result")

_EVAL_ROWS_PER_RANK = 128


@dataclass(frozen=True)
class Share:
    """Some examples, and this rank's passes over them."""

    examples: list[Example]
    max_tokens: int
    groups: list[list[Example]]
    batches: list[MicroBatch]
    """One for each group."""
    fillers: list[MicroBatch]
    parts_no_row: bool = False


@dataclass
class Passes:
    engine: Engine
    plan: LayoutPlan
    observer: Observer
    max_tokens: int
    scale: LossScale | None

    def __post_init__(self) -> None:
        self.ranks, self.settings, self.data = self.engine.ranks, self.engine.settings, self.engine.run.dataset
        self._laid_out: dict[int, Share] = {}

    def train(self, step: int, steps: StepSource) -> dict[str, Any]:
        """Learn from one step, and give its line of metrics."""
        began = time.perf_counter()
        work = self._laid_out.pop(step, None) or self._work(steps.examples(step))
        examples, factor = work.examples, rate_factor(step, self.settings)
        loss, norm, computed = self._attempt(step, work, factor, steps)
        while self.scale and math.isfinite(loss) and not math.isfinite(norm) and self.scale.lower():
            loss, norm, computed = self._attempt(step, work, factor, steps)
        if not (math.isfinite(loss) and math.isfinite(norm)):
            raise self._not_finite(step, steps, loss)
        if self.scale:
            self.scale.note_success()
        return {
            "step": step,
            "loss": loss,
            "learning_rate": self.settings.learning_rate * factor,
            "grad_norm": norm,
            "tokens": sum(self.plan.objective.tokens(example) for example in examples),
            "computed_tokens": computed,
            "seconds": round(time.perf_counter() - began, 6),
        }

    def evaluate(self) -> tuple[float, Metrics]:
        """The loss per supervised item over all held-out rows, and by name that of each DATA among several."""
        sums = {source.name: self._summed_loss(source.eval) for source in self.data.sources if source.eval}
        total, items = map(sum, zip(*sums.values(), strict=True))
        each: Metrics = {SOURCE_LOSS + name: own / count for name, (own, count) in sums.items()}
        return total / items, each if len(sums) > 1 else {}

    def _summed_loss(self, store: "ExampleStore") -> tuple[float, int]:
        total, items = 0.0, 0
        with self.engine.evaluating():
            for examples in self._in_chunks(store.examples([row]) for row in range(len(store))):
                total += self._within_memory(self._eval_loss, self._work(examples))
                items += self._items(examples)
        return self.ranks.sum([total])[0], max(1, items)

    def _in_chunks(self, rows: Iterator[list[Example]]) -> Iterator[list[Example]]:
        while chunk := [example for row in islice(rows, _EVAL_ROWS_PER_RANK * self.ranks.count) for example in row]:
            yield chunk

    def create_optimizer_state(self) -> None:
        """An update of size 0, which leaves the engine with moments that a checkpoint can fill."""
        with self.engine.accumulating(1):
            self.engine.accumulate(filler(self.data.train.examples([0])[0], self.plan), 0.0, 1.0, last=True)
        self.engine.update(0.0, 1.0)

    def _attempt(self, step: int, work: Share, factor: float, steps: StepSource) -> tuple[float, float, int]:
        items, scale = max(1, self._items(work.examples)), self.scale.value if self.scale else 1.0
        losses, computed = self._within_memory(
            lambda share: self._backward(step, share, self.ranks.count / items, scale), work
        )
        backend = self.engine.module.backend
        if backend and backend.is_asynchronous and step < self.settings.max_steps and not self._laid_out:
            self._laid_out[step + 1] = self._work(steps.examples(step + 1))
        total = _total(losses)  # before the update, which the device can then make while the next step starts
        norm = self.engine.update(factor, scale)
        loss, all_computed = self.ranks.sum([total, computed])
        return loss / items, norm, int(all_computed)

    def _backward(self, step: int, work: Share, weight: float, scale: float) -> tuple[list[torch.Tensor], int]:
        """Gives this rank's losses, and the tokens that it computed."""
        self._seed_dropout(step)
        weighted = [(batch, weight) for batch in work.batches] + [(batch, 0.0) for batch in work.fillers]
        losses = []
        with self.engine.accumulating(len(weighted)):
            for number, (batch, own) in enumerate(weighted, 1):
                losses.append(self.engine.accumulate(batch, own, scale, last=number == len(weighted)))
                bound_reserve(self.engine.device.type)
        return losses[: len(work.batches)], sum(batch.computed_tokens for batch in work.batches)

    def _seed_dropout(self, step: int) -> None:
        torch.manual_seed(_dropout_seed(self.settings.seed, step, self.ranks.rank))

    def _eval_loss(self, work: Share) -> float:
        return _total(self._forward(work)[: len(work.batches)])

    def _forward(self, work: Share, **options: bool) -> list[torch.Tensor]:
        results = []
        for batch in work.batches + work.fillers:
            results.append(self.engine.forward(batch, **options))
            bound_reserve(self.engine.device.type)
        return results

    def _items(self, examples: list[Example]) -> int:
        return sum(self.plan.objective.terms(example) for example in examples)

    def _work(self, examples: list[Example]) -> Share:
        own = share_among_ranks(examples, self.plan, self.ranks.count)[self.ranks.rank]
        return self._in_groups(examples, group_examples(own, self.plan, self.max_tokens))

    def _in_groups(self, examples: list[Example], groups: list[list[Example]]) -> Share:
        needed = self.ranks.max(len(groups)) if self.engine.lockstep else 1
        fillers = [filler(examples[0], self.plan) for _ in range(needed - len(groups))]
        return Share(examples, self.max_tokens, groups, [micro_batch(group, self.plan) for group in groups], fillers)

    def _within_memory(self, run: Callable[[Share], Result], work: Share) -> Result:
        """A lone process that runs out of memory starts over with micro-batches of half the size."""
        while True:
            if work.max_tokens != self.max_tokens:
                work = self._work(work.examples)
            examples, batches = work.examples, work.batches
            try:
                return run(work)
            except (RuntimeError, MemoryError) as error:
                at_the_floor = len(batches) == len(examples) or self.max_tokens == 1
                if not is_out_of_memory(error) or self.settings.engine or at_the_floor:
                    raise
            # Outside the handler, where the traceback no longer holds the failed pass's tensors.
            self.engine.clear_gradients()
            release_memory(self.engine.device.type)
            self.max_tokens = max(1, min(self.max_tokens, max(batch.computed_tokens for batch in batches)) // 2)
            self.observer.notice(f"Out of memory: going on with micro-batches of {self.max_tokens:,} tokens.")

    def _not_finite(self, step: int, steps: StepSource, loss: float) -> BatchwrightError:
        what = f"The gradient of step {step} is not finite" if math.isfinite(loss) else f"Step {step}'s loss is {loss}"
        places = "".join(f"\n  {place}" for place in steps.places(step))
        precision = ", use --precision bf16 or fp32" if self.scale else ""
        return BatchwrightError(
            f"{what}, so the run stopped and saved no model. The step's rows are:{places}",
            f"Look at those rows{precision}, or lower --learning-rate from {self.settings.learning_rate:g}.",
        )


def _total(losses: list[torch.Tensor]) -> float:
    return sum(torch.stack(losses).tolist()) if losses else 0.0


def _dropout_seed(seed: int, step: int, rank: int) -> int:
    """A step's masks follow from its number, so a checkpoint needs no generator state."""
    return int.from_bytes(hashlib.blake2b(f"{seed} {step} {rank}".encode(), digest_size=7).digest())
