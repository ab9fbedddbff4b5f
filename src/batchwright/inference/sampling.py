"""How many held-out rows a run can score before and after, and still spend its time on training.

Work is counted in tokens sent forward once, never by the clock, so that the same run scores the same rows anywhere.
"""

import random
from dataclasses import dataclass

import numpy as np

from batchwright.batching.grouping import computed_tokens
from batchwright.batching.plan import LayoutPlan
from batchwright.batching.savings import computed_tokens_by_layout
from batchwright.batching.steps import Steps
from batchwright.data.records import Record
from batchwright.example import token_count
from batchwright.inference.predictor import answer_limit
from batchwright.inference.scoring import SAMPLES
from batchwright.preparation.prepare import Prepared

SHARE_OF_TRAINING = 0.08
_TRAINING_PASS = 3
# A generated token costs more than a token of a prompt, and each step of a batch reads all the weights.
_GENERATED_TOKEN, _DECODING_STEP = 3, 40
_MOST_ROWS, _FEWEST_LABELLED, _SHORT_ANSWER = 5000, 200, 48
_SAMPLED_STEPS = 20


@dataclass(frozen=True)
class Sample:
    records: list[Record]
    """In a seeded random order, so that the first few are as typical as any."""
    answer_tokens: int | None
    """The most that an answer may have; None where nothing is generated."""


def choose_sample(prepared: Prepared, *, rows: int | None, steps: int, batch_size: int, seed: int) -> Sample:
    """`rows`: as many as the user asked for, scored as `evaluate` would."""
    assert prepared.eval is not None
    most = answer_limit(prepared.recipe) if prepared.recipe.columns.task == "generate" else None
    if rows is None:
        rows, most = _affordable(prepared, steps, batch_size, most)
    chosen = random.Random(seed).sample(range(len(prepared.eval)), min(rows, len(prepared.eval)))
    wanted = set(chosen)
    found = {number: record for number, record in enumerate(prepared.rows("eval")) if number in wanted}
    return Sample([found[number] for number in chosen if number in found], most)


def padding_factor(prepared: Prepared, *, steps: int, batch_size: int, seed: int) -> float:
    """The tokens of the first steps as single padded batches, over those of their examples."""
    order, objective = Steps(len(prepared.train), batch_size, seed), prepared.recipe.objective
    batches = [prepared.train.examples(order.rows_of(step + 1)) for step in range(min(steps, _SAMPLED_STEPS))]
    padded = sum(computed_tokens(batch, LayoutPlan(layout="padded", objective=objective)) for batch in batches)
    return padded / sum(token_count(example, objective) for batch in batches for example in batch)


def _affordable(prepared: Prepared, steps: int, batch_size: int, most: int | None) -> tuple[int, int | None]:
    store, objective = prepared.eval, prepared.recipe.objective
    assert store is not None
    examples = prepared.train.examples(range(min(batch_size, len(prepared.train))))
    computed = min(computed_tokens_by_layout(examples, objective, max_tokens=2**31).values())
    unshared = computed / sum(token_count(example, objective) for example in examples)
    trained = prepared.train.tokens / len(prepared.train) * batch_size * steps
    allowance = SHARE_OF_TRAINING * _TRAINING_PASS * unshared * trained
    per_row = 2 * unshared * store.tokens / len(store)
    if most is None:
        return min(max(int(allowance / per_row), _FEWEST_LABELLED), _MOST_ROWS), None
    answers = store.supervised()
    most = min(most, max(_SHORT_ANSWER, 2 * int(np.percentile(answers, 90))))
    per_row += _GENERATED_TOKEN * (most + answers.mean())  # before training, a model may ramble to the limit
    rows = int((allowance - 2 * _DECODING_STEP * most) / per_row)
    if rows < SAMPLES:  # a very short run still shows a few answers
        return SAMPLES, min(most, _SHORT_ANSWER)
    return min(rows, _MOST_ROWS), most
