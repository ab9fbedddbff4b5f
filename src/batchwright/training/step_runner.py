"""One training step or one evaluation, exact on any number of ranks.

Every rank reads the step's examples, so each knows the number of supervised items without asking. It lays out its own
share, and weighs every micro-batch's summed loss by ranks / items, because engines average over ranks. A rank with
too few micro-batches makes up the number with fillers of weight 0.

The host reads a step's figures once it has queued the update. Before that, while a GPU works through its queue, the
host lays out the next step. With graphs it queues that step's passes too, so that the card never waits. They change no
weight, so the run may still be evaluated, saved or stopped.
"""

import hashlib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import islice
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from batchwright.batching.grouping import LayoutPlan, group_examples, share_among_ranks
from batchwright.batching.held_out import EXAMPLES_AT_ONCE, Evaluation, HeldOutValues, documents, evaluation
from batchwright.batching.layouts import MicroBatch, StepTotals, filler, micro_batch
from batchwright.batching.reference_scores import ReferenceScores
from batchwright.batching.steps import StepSource
from batchwright.errors import BatchwrightError, SettingsError, brief
from batchwright.example import Example
from batchwright.media import Unreadable
from batchwright.model.anatomy import HostCopy, text_blocks, without_adapter
from batchwright.model.device.device_memory import PassMemory, bound_reserve, is_out_of_memory, release_memory
from batchwright.run.record import SOURCE_LOSS
from batchwright.tasks.base import Rollouts
from batchwright.training.engines.base import Engine
from batchwright.training.optimizer import LossScale, rate_factor
from batchwright.training.run import Observer, Settings
from batchwright.training.savings import further_savings, saving_notice

if TYPE_CHECKING:  # `verify` runs where pyarrow is not installed
    from batchwright.training.teacher import TeacherTargets

Result = TypeVar("Result")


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


@dataclass(frozen=True)
class _QueuedPasses:
    """Those of one step. Its gradient is whole once the device is through with them."""

    step: int
    scale: float
    items: int
    losses: HostCopy
    computed_tokens: int


@dataclass
class StepRunner:
    engine: Engine
    plan: LayoutPlan
    observer: Observer
    max_tokens: int
    scale: LossScale | None
    memory: PassMemory | None = None
    """Where it was measured."""
    references: ReferenceScores = field(default_factory=ReferenceScores)
    """Where the loss has a reference model."""
    teacher: "TeacherTargets | None" = None

    def __post_init__(self) -> None:
        self.ranks = self.engine.ranks
        self.data = self.engine.run.dataset
        self._laid_out: dict[int, Share] = {}
        self._ahead: _QueuedPasses | None = None

    @property
    def settings(self) -> Settings:
        return self.engine.settings

    @cached_property
    def longest_target(self) -> int:
        """Tokens in the longest answer of a decoder; 0 without one."""
        return int(self.data.train.supervised().max()) if self.plan.head.has_decoder else 0

    @cached_property
    def longest(self) -> int:
        """No training example has more tokens, a decoder's included."""
        return self.data.longest(self.data.train) + self.longest_target

    @property
    def evaluates(self) -> bool:
        """Whether the run makes passes in evaluation mode."""
        return self.scores_held_out_rows

    @property
    def scores_held_out_rows(self) -> bool:
        return bool(self.data.eval)

    @property
    def can_compile(self) -> bool:
        """ZeRO-3 gathers weights by hooks inside a block, and no stage of it shows the gradients for a proof.

        The number of an MLP's tiles varies.
        """
        return self.settings.engine != "deepspeed" and not self.settings.tiled_mlp

    @property
    def can_queue_ahead(self) -> bool:
        """Whether a step's passes may begin before the last one's figures are read. Media need that time to load."""
        module = self.engine.module
        is_replayed = module.acceleration is not None and module.acceleration.recorder is not None
        return is_replayed and self.engine.updates_on_the_device and not (module.media or self.engine.run.is_exposed)

    @cached_property
    def _blocks(self) -> int:
        return sum(map(len, text_blocks(self.engine.module.model)))

    def further_savings(self) -> list[Settings]:
        can_checkpoint = without_adapter(self.engine.module.model).supports_gradient_checkpointing
        return further_savings(self.settings, self._blocks, can_checkpoint=can_checkpoint)

    def save_memory(self, settings: Settings, longest: int) -> None:
        """Take one of those, for the sake of an example of that length."""
        self.engine.save_memory(settings)
        if settings.tiled_mlp:
            self.engine.module.accelerate(None)
        self.observer.notice(saving_notice(settings, self._blocks, longest))

    def train(self, step: int, steps: StepSource) -> dict[str, Any]:
        """Learn from one step, and give its line of metrics."""
        began = time.perf_counter()
        work = self._laid_out.pop(step, None) or self.lay_out(self._examples(step, steps))
        examples = work.examples
        factor = rate_factor(step, self.settings)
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
            "tokens": sum(self.plan.head.tokens(example) for example in examples),
            "computed_tokens": computed,
            "seconds": round(time.perf_counter() - began, 6),
        }

    def evaluate(self) -> Evaluation:
        """Give the loss over all held-out rows, if the task has one, and the figures beside it."""
        parts = {}
        for source in self.data.sources:
            if source.eval:
                part = parts[SOURCE_LOSS + source.name] = HeldOutValues(self.plan.head, self.references)
                for examples in self._in_chunks(row.examples for row in source.eval):
                    part.add(examples, self._evaluated(examples))
        assert self.data.eval is not None
        chunks = self.data.corpus.in_chunks(EXAMPLES_AT_ONCE * self.ranks.count) if self.data.corpus else None
        corpus = None if chunks is None else documents(chunks, self._evaluated)
        return evaluation(parts, self.data.eval.examples_by_row(), corpus)

    def _evaluated(self, examples: list[Example]) -> torch.Tensor:
        with self.engine.evaluating():
            return self._with_fallbacks(self._values, self._by_cost(examples))

    def _in_chunks(self, rows: Iterator[list[Example]]) -> Iterator[list[Example]]:
        while chunk := [example for row in islice(rows, EXAMPLES_AT_ONCE * self.ranks.count) for example in row]:
            yield chunk

    def create_optimizer_state(self, example: Example) -> None:
        """An update of size 0, which leaves the engine with moments that a checkpoint can fill."""
        with self.engine.accumulating(1):
            self.engine.accumulate(filler(example, self.plan), 0.0, 1.0, last=True)
        self.engine.update(0.0, 1.0)

    def rehearse(self, batches: list[MicroBatch]) -> None:
        """Passes that add nothing to the gradient, over each batch. Evaluation gets the first two and the last."""

        def run(_: Share) -> None:
            with self.engine.accumulating(len(batches)):
                for batch in batches:
                    self.engine.accumulate(batch, 0.0, 1.0, last=False)
            self.engine.clear_gradients()
            with self.engine.evaluating():
                for batch in (*batches[:2], batches[-1]) if self.evaluates else ():
                    self.engine.forward(batch, by_example=True)

        self._with_fallbacks(run, Share([], self.max_tokens, [], [], []))

    def _attempt(self, step: int, work: Share, factor: float, steps: StepSource) -> tuple[float, float, int]:
        passes = self._queued_ahead(step) or self._with_fallbacks(partial(self._queue, step), work)
        norm = self.engine.update(factor, passes.scale, partial(self._work_ahead, step + 1, steps))
        loss, computed = self.ranks.sum([sum(passes.losses.read().tolist()), passes.computed_tokens])
        return loss / passes.items, norm, int(computed)

    @property
    def _loss_scale(self) -> float:
        return self.scale.value if self.scale else 1.0

    def _queue(self, step: int, work: Share) -> _QueuedPasses:
        items = max(1, self._items(work.examples))
        losses, computed = self._backward(step, work, self.ranks.count / items, self._loss_scale)
        on_their_way = HostCopy(torch.stack(losses) if losses else torch.zeros(0))
        return _QueuedPasses(step, self._loss_scale, items, on_their_way, computed)

    def _queued_ahead(self, step: int) -> _QueuedPasses | None:
        """They are void where the step before them must be made again, or fp16's loss scale has changed since."""
        passes = self._ahead
        self._ahead = None
        if passes and (passes.step, passes.scale) != (step, self._loss_scale):
            self.engine.clear_gradients()
            return None
        return passes

    def _work_ahead(self, step: int, steps: StepSource) -> None:
        self._lay_out_ahead(step, steps)
        work = self._laid_out.get(step)
        if work and work.max_tokens == self.max_tokens and self.can_queue_ahead:
            try:
                self._ahead = self._queue(step, work)
            except Exception:  # that step meets it again, with its fallbacks, once this one is whole
                self._forget_passes()

    def _lay_out_ahead(self, step: int, steps: StepSource) -> None:
        works_ahead = self.engine.backend.is_asynchronous and not self.engine.run.task.asks_the_model
        if works_ahead and step <= self.settings.max_steps and not self._laid_out:
            with suppress(BatchwrightError):  # the loop meets it again, once this step is whole
                ahead = self._laid_out[step] = self.lay_out(self._examples(step, steps))
                if media := self.engine.module.media:
                    media.read_ahead([each for batch in ahead.batches for each in batch.media])

    def _examples(self, step: int, steps: StepSource) -> list[Example]:
        examples = self.engine.run.task.examples(steps.rows(step), self, step)
        return self.teacher.given_to(examples) if self.teacher else examples

    def roll_out(self, prompts: Sequence[Example], step: int) -> list[Rollouts]:
        raise NotImplementedError("A task that asks the model has a runner of its own.")

    def has_nothing_to_learn(self) -> bool:
        return False

    def _backward(self, step: int, work: Share, weight: float, scale: float) -> tuple[list[torch.Tensor], int]:
        """Gives this rank's losses, and the tokens that it computed."""
        if self.engine.module.balancing:
            work = self._with_totals(step, work)
        self._seed_step(step)
        weighted = [(batch, weight) for batch in work.batches] + [(batch, 0.0) for batch in work.fillers]
        losses = []
        with self.engine.accumulating(len(weighted)):
            for number, (batch, own) in enumerate(weighted, 1):
                losses.append(self.engine.accumulate(batch, own, scale, last=number == len(weighted)))
                bound_reserve(self.engine.device.type)
        return losses[: len(work.batches)], sum(batch.computed_tokens for batch in work.batches)

    def _with_totals(self, step: int, work: Share) -> Share:
        """Unless the step is one pass, the experts' choices are counted first, in passes with no gradient."""
        totals = StepTotals(self._items(work.examples), sum(len(example.input_ids) for example in work.examples))
        if self.ranks.count > 1 or len(work.batches) > 1:
            self._seed_step(step)
            counting = replace(work, batches=[replace(batch, loss_of_values=None) for batch in work.batches])
            with self.engine.without_gradients():
                own = torch.stack(self._forward(counting, choices=True))[: len(work.batches)].sum(0)
            totals = replace(totals, choices=self.ranks.summed(own.cpu().double()).float().numpy())
        return replace(
            work,
            batches=[replace(batch, totals=totals) for batch in work.batches],
            fillers=[replace(batch, totals=totals) for batch in work.fillers],
        )

    def _seed_step(self, step: int) -> None:
        module = self.engine.module
        module.noise = module.noise and replace(module.noise, seed=_step_seed(self.settings.seed, step, 0))
        seed = _step_seed(self.settings.seed, step, self.ranks.rank)
        if self.engine.device.type == "cuda":
            # torch.manual_seed also takes a stack trace for each kind of device that is not in use, which is slow.
            torch.default_generator.manual_seed(seed)
            torch.cuda.manual_seed_all(seed)
        else:
            torch.manual_seed(seed)

    def _values(self, work: Share) -> torch.Tensor:
        return self._gathered(work, self._forward(work, by_example=True))

    def _gathered(self, work: Share, found: Sequence[torch.Tensor]) -> torch.Tensor:
        """The values of all ranks, on the host and in the examples' order. `found` may end with those of fillers."""
        own = [place for places in places_in(work.examples, work.groups) for place in places]
        table = torch.zeros((len(work.examples), *(found[0].shape[1:] if found else ())), dtype=torch.float64)
        if own:
            table[own] = torch.cat(list(found))[: len(own)].cpu().double()
        return self.ranks.summed(table)

    def _forward(self, work: Share, **options: bool) -> list[torch.Tensor]:
        results = []
        for batch in work.batches + work.fillers:
            results.append(self.engine.forward(batch, **options).detach())
            bound_reserve(self.engine.device.type)
        return results

    def _items(self, examples: list[Example]) -> int:
        return sum(self.plan.head.terms(example) for example in examples)

    def lay_out(self, examples: list[Example]) -> Share:
        """Divide a step's examples among the ranks and the passes."""
        return self._by_cost(examples)

    def _by_cost(self, examples: list[Example]) -> Share:
        own = share_among_ranks(examples, self.plan, self.ranks.count)[self.ranks.rank]
        return self._in_groups(examples, group_examples(own, self.plan, self.max_tokens))

    def _in_groups(self, examples: list[Example], groups: list[list[Example]]) -> Share:
        needed = max(1, self.ranks.max(len(groups))) if self.engine.lockstep else 1
        fillers = [filler(examples[0], self.plan) for _ in range(needed - len(groups))]
        return Share(examples, self.max_tokens, groups, [micro_batch(group, self.plan) for group in groups], fillers)

    def _with_fallbacks(self, run: Callable[[Share], Result], work: Share) -> Result:
        """A lone process starts over: out of memory with smaller passes or a saving, else without a faster way."""
        module = self.engine.module
        while True:
            if work.max_tokens != self.max_tokens:
                work = self.lay_out(work.examples)
            try:
                return run(work)
            except Exception as error:  # a compiler, a driver or a card that nobody foresaw can fail in any way
                if self.settings.engine or isinstance(error, Unreadable):
                    raise
                can_halve = len(work.batches) < len(work.examples) and self.max_tokens > 1
                halves = is_out_of_memory(error) and can_halve
                if is_out_of_memory(error):
                    goes_on = halves or module.stop_replaying("there is too little memory") or self._save_more(work)
                else:
                    goes_on = module.give_way(f"a pass failed ({brief(error)})")
                if not goes_on:
                    raise
            # Outside the handler, where the traceback no longer holds the failed pass's tensors.
            self._forget_passes()
            release_memory(self.engine.device.type)
            if halves:
                largest = max(batch.computed_tokens for batch in work.batches)
                self.max_tokens = max(1, min(self.max_tokens, largest) // 2)
                self.observer.notice(f"Out of memory: going on with micro-batches of {self.max_tokens:,} tokens.")

    def _forget_passes(self) -> None:
        """After one has failed, perhaps in the middle of a recording."""
        self._ahead = None
        self.engine.clear_gradients()
        self.engine.module.drop_graphs()

    def _save_more(self, work: Share) -> bool:
        """For an example that is longer than any that was foreseen. False if no saving is left."""
        ladder = self.further_savings()
        if not (ladder and work.examples and self.engine.module.training):
            return False
        self.save_memory(ladder[0], max(map(self.plan.head.tokens, work.examples)))
        return True

    def _not_finite(self, step: int, steps: StepSource, loss: float) -> SettingsError:
        what = f"The gradient of step {step} is not finite" if math.isfinite(loss) else f"Step {step}'s loss is {loss}"
        places = "".join(f"\n  {place}" for place in steps.places(step))
        precision = ", use --precision bf16 or fp32" if self.scale else ""
        return SettingsError(
            f"{what}, so the run stopped and saved no model. The step's rows are:{places}",
            f"Look at those rows{precision}, or lower --learning-rate from {self.settings.learning_rate:g}.",
        )


def _step_seed(seed: int, step: int, rank: int) -> int:
    """A step's masks and noise follow from its number, so a checkpoint needs no generator state."""
    return int.from_bytes(hashlib.blake2b(f"{seed} {step} {rank}".encode(), digest_size=7).digest())


def places_in(examples: Sequence[Example], groups: Sequence[Sequence[Example]]) -> list[list[int]]:
    """For each group, the indices of its examples."""
    place = {id(example): index for index, example in enumerate(examples)}
    return [[place[id(example)] for example in group] for group in groups]
