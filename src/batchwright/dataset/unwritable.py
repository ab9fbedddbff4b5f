"""Refuses answers with characters that the model has no tokens for, such as the `<` of SQL on T5."""

import re
from collections import Counter

import numpy as np

from batchwright import shell
from batchwright.data.records import Record, joined
from batchwright.dataset.data_source import DataSource
from batchwright.dataset.summary import shown_characters
from batchwright.errors import BatchwrightError

# Any large corpus has a few garbled rows. A sign that the task needs is usually ASCII, and may still be rare.
_STRAY_SHARE = 0.01
_STRAY_SHARE_OF_ASCII = 0.001
_MOST_TOKENS_OFFERED = 20


def refuse_unwritable_answers(source: DataSource) -> None:
    store = source.train
    column = store.per_row("unknown_answer")
    if column.null_count == len(store):
        return
    lost = [characters or "" for characters in column.to_pylist()]
    rows = np.flatnonzero(list(map(bool, lost)))
    with_ascii = sum(any(map(str.isascii, lost[row])) for row in rows)
    if len(rows) <= _STRAY_SHARE * len(store) and with_ascii <= _STRAY_SHARE_OF_ASCII * len(store):
        return
    characters = "".join(character for character, _ in Counter("".join(lost)).most_common())
    cure = "Choose a model whose tokenizer has them"
    if len(characters) <= _MOST_TOKENS_OFFERED and characters.isprintable():
        options = (shell.option("--add-tokens", token) for token in _tokens_to_add(source, characters))
        cure += f", or give this one the tokens: {' '.join(options)}"
    raise BatchwrightError(
        f"{store.place(int(rows[0]))}: the model cannot write some characters of {len(rows):,} of the {len(store):,} "
        f"answers, so it could never give them: {shown_characters(characters)}",
        cure,
    )


def _tokens_to_add(source: DataSource, characters: str) -> list[str]:
    """Each character, and the commonest operators that it is a part of, with the space before them.

    SentencePiece drops a space before an added token and puts one after it, so `<` alone would write `a <= b` as
    `a< = b`.
    """
    operator = re.compile(rf" ?[{re.escape(characters)}][{re.escape(characters)}=>]*")
    counts = Counter(found for record in source.rows("train") for found in operator.findall(_answers(record)))
    return list(dict.fromkeys([*(token for token, _ in counts.most_common(_MOST_TOKENS_OFFERED)), *characters]))


def _answers(record: Record) -> str:
    if record.conversation is None:
        return joined(record.answer or ())
    return "\n".join(turn.message["content"] for turn in record.conversation.turns if turn.learned)
