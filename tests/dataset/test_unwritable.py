import shlex

import pytest

import batchwright
from batchwright.errors import BatchwrightError
from batchwright.model.files.source import ModelSource
from batchwright.options import DataOptions
from support.encoding import decode, prepared, questions

ROWS = [*questions(8), {"prompt": "less", "completion": "a < b"}, {"prompt": "most", "completion": "a <= b"}]


def test_answers_that_the_model_could_never_give_are_refused_with_the_tokens_that_they_need(tiny_folder):
    with pytest.raises(BatchwrightError, match=r"row 9: .* 2 of the 10 answers") as refusal:
        prepared("t5", ROWS)
    tokens = shlex.split(refusal.value.cure.partition("tokens: ")[2])[1::2]
    source = ModelSource.as_asked(tiny_folder("t5"), None, DataOptions(add_tokens=tuple(tokens)))
    examples = prepared(source, ROWS, eval_fraction=0).train.examples([8, 9])
    assert [decode(source, example.labels[:-1]) for example in examples] == ["a < b", "a <= b"]


def test_prepare_refuses_them_too_and_preview_shows_them(tiny_folder):
    with pytest.raises(BatchwrightError, match="could never give them"):
        batchwright.prepare(tiny_folder("t5"), ROWS)
    assert batchwright.preview(tiny_folder("t5"), ROWS).summary.train.unknown["answer"].rows == 2


def test_one_garbled_row_in_a_corpus_is_only_named():
    result = prepared("t5", [*questions(150), {"prompt": "which", "completion": "a 漢"}], eval_fraction=0)
    assert result.summary.train.unknown["answer"].characters == "漢"
