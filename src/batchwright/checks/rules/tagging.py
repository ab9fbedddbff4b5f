"""Word tags that were padded to the tokens' length, and so lie on the wrong tokens."""

from collections.abc import Iterator

import numpy as np

from batchwright.checks.findings import Finding
from batchwright.checks.rules.labels import WORD_TAGS_FIX
from batchwright.checks.scanning.ledger import Ledger
from batchwright.checks.scanning.sheets import Sheet
from batchwright.checks.scanning.views import Array
from batchwright.checks.subject import Subject


def measure(sheet: Sheet) -> dict[str, Array]:
    """Such tags form one unbroken run that goes over the inside of a word and stops before the last word."""
    tokenizer = sheet.profile.tokenizer
    if sheet.kind != "tag" or tokenizer is None:
        return {}
    known = np.unique(sheet.ids[(sheet.ids >= 0) & (sheet.ids < len(tokenizer))])
    pieces = np.array([str(piece) for piece in tokenizer.convert_ids_to_tokens(known.tolist())], dtype=object)
    marks_starts = any(piece.startswith(("Ġ", "▁")) for piece in pieces)
    inner = [not piece.startswith(("Ġ", "▁")) if marks_starts else piece.startswith("##") for piece in pieces]
    words = sheet.real & ~np.isin(sheet.ids, sheet.profile.specials)
    inside = words & np.isin(sheet.ids, known[np.array(inner, dtype=bool)])
    first, last = sheet.first(sheet.learned), sheet.last(sheet.learned)
    unbroken = (sheet.learned.sum(1) == last - first + 1) & (first <= sheet.first(words))
    left_over = words & (sheet.columns > last[:, None])
    counts_words = sheet.learned.sum(1) == (words & ~inside).sum(1)
    return {"tags by word": unbroken & counts_words & (inside & sheet.learned).any(1) & (left_over & ~inside).any(1)}


def tags_by_word(subject: Subject, ledger: Ledger) -> Iterator[Finding]:
    if ledger["tags by word"].any() and not ledger["other length"].any():
        message = "There is one tag for each word, padded to the tokens' length, so the tags lie on the wrong tokens."
        yield ledger.finding("labels-misaligned", "error", "tags by word", message, WORD_TAGS_FIX)


RULES = (tags_by_word,)
