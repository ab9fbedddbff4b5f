import pytest

from batchwright.dataset.binding import Use, bind
from batchwright.errors import BatchwrightError
from batchwright.model.files.source import ModelSource
from batchwright.options import DataOptions, build
from batchwright.tasks import describe
from support import reading, training

TEMPLATE = "Q: {question}"
AS_TRAINED = f'input: "{TEMPLATE}"; target: answer'
ROWS = {
    "own": {"question": "which city", "answer": "the river"},
    "unanswered": {"question": "which city"},
    "renamed": {"prompt": "which city", "completion": "the river"},
    "pairs": {"question": "which city", "chosen": "the river", "rejected": "the card"},
}
REFUSED = None

# The rows, the use and the options, and then the task and the columns that they are read with.
CASES = [
    *(("own", use, {}, "generate", AS_TRAINED) for use in Use),
    ("unanswered", Use.PREDICT, {}, "generate", AS_TRAINED),
    ("unanswered", Use.EVALUATE, {}, REFUSED, REFUSED),
    ("renamed", Use.TRAIN, {}, "generate", 'input: "Q: {prompt}"; target: completion'),
    ("renamed", Use.PREDICT, {}, REFUSED, REFUSED),
    ("renamed", Use.PREDICT, {"input": "prompt"}, "generate", 'input: "Q: {prompt}"; target: answer'),
    ("own", Use.PREDICT, {"input": "A: {question}"}, "generate", 'input: "A: {question}"; target: answer'),
    ("pairs", Use.PREDICT, {}, "generate", AS_TRAINED),
    ("pairs", Use.EVALUATE, {}, "prefer", f'input: "{TEMPLATE}"; rejected: rejected; target: chosen'),
    ("pairs", Use.TRAIN, {}, "prefer", f'input: "{TEMPLATE}"; rejected: rejected; target: chosen'),
    ("pairs", Use.TRAIN, {"task": "reward"}, "reward", f'input: "{TEMPLATE}"; rejected: rejected; target: chosen'),
    ("own", Use.TRAIN, {"task": "text", "input": "answer"}, "text", "text: answer"),
]


def table_of(name):
    return reading.table([{column: f"{text} {n}" for column, text in ROWS[name].items()} for n in range(4)])


@pytest.fixture(scope="module")
def source(tiny_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    options = {"input": TEMPLATE, "target": "answer", "max_length": 40, "max_steps": 1, "eval_fraction": 0}
    training.train(tiny_folder("llama"), [ROWS["own"]] * 4, folder, **options)
    return ModelSource.open(folder)


@pytest.mark.parametrize(("rows", "use", "options", "task", "columns"), CASES)
def test_a_run_is_fitted_to_new_rows(rows, use, options, task, columns, source):
    arguments = source, table_of(rows), build(DataOptions, options), use
    if task is REFUSED:
        with pytest.raises(BatchwrightError, match="The model was trained on"):
            bind(*arguments)
        return
    recipe = bind(*arguments)
    assert (recipe.columns.task, describe(recipe.columns)) == (task, columns)
    assert use is Use.TRAIN or recipe.max_length == 40
