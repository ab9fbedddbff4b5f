"""Choose the held-out rows that a run predicts: all, or of many, as many as still leave its time to training.

Work is counted in tokens sent forward once, never by the clock, so that the same run scores the same rows on any device
of one kind.
"""

import random
from itertools import chain

from batchwright.batching.grouping import computed_tokens_by_layout
from batchwright.data.records import Record
from batchwright.dataset.data_source import DataSource
from batchwright.dataset.dataset import Dataset
from batchwright.inference.predictor import BATCH_ROWS
from batchwright.recipe import Recipe

SHARE_OF_TRAINING = 0.08
_TRAINING_PASS = 3
# A generated token costs more than a token of a prompt, and each step of a batch reads all the weights. A GPU computes
# hundreds of tokens in the time that this reading, and the host's calls, take.
_GENERATED_TOKEN = 3
_DECODING_STEP = {"cpu": 40, "mps": 500, "cuda": 1000}
_MOST_ROWS = 5000
_FEWEST_LABELLED = 200


def choose_sample(
    dataset: Dataset, *, rows: int | None, steps: int, batch_size: int, seed: int, device: str
) -> list[Record]:
    """Draw `rows` held-out rows, or as many as the run can afford. The first few are as typical as any."""
    if rows is None:
        rows = _affordable(dataset, steps, batch_size, device)
    sources = [source for source in dataset.sources if is_scored(source, dataset.recipe)]
    available = sum(len(source.eval or ()) for source in sources)
    chosen = random.Random(seed).sample(range(available), min(rows, available))
    wanted = set(chosen)
    records = chain.from_iterable(source.rows("eval") for source in sources)
    found = {number: record for number, record in enumerate(records) if number in wanted}
    return [found[number] for number in chosen if number in found]


def is_scored(source: DataSource, leading: Recipe) -> bool:
    """Whether it has held-out rows that are prompted as the trained model is."""
    own = source.recipe.columns
    usual = leading.columns
    return bool(source.eval) and (own.conversational, own.task) == (usual.conversational, usual.task)


def _affordable(dataset: Dataset, steps: int, batch_size: int, device: str) -> int:
    store = dataset.eval
    head = dataset.head
    assert store is not None
    examples = dataset.train.examples(range(min(batch_size, len(dataset.train))))
    computed = min(computed_tokens_by_layout(examples, head, max_tokens=2**31).values())
    unshared = computed / sum(head.tokens(example) for example in examples)
    trained = dataset.train.tokens / len(dataset.train) * batch_size * steps
    allowance = SHARE_OF_TRAINING * _TRAINING_PASS * unshared * trained
    per_row = 2 * unshared * store.tokens / len(store)
    fewest = _FEWEST_LABELLED
    if dataset.task.learns_answers:
        most = dataset.recipe.answer_limit()
        per_row += _GENERATED_TOKEN * (most + store.supervised().mean())  # before training, a model may ramble
        per_row += 2 * _DECODING_STEP[device] * most / BATCH_ROWS[device]
        fewest = BATCH_ROWS[device]  # fewer would take as many steps
    rows = min(max(int(allowance / per_row), fewest), _MOST_ROWS)
    # A sample's scores are only near those of `evaluate`, so it must save at least half.
    return rows if 2 * rows < len(store) else len(store)
