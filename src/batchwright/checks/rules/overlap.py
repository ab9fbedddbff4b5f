"""Eval rows that are also trained on, found by a 64-bit digest of each row's tokens."""

from collections.abc import Iterator
from zlib import adler32, crc32

import numpy as np

from batchwright.checks.findings import Finding, error_if
from batchwright.checks.scanning.sheets import Sheet
from batchwright.checks.scanning.views import Array
from batchwright.checks.subject import Subject

_ERROR_SHARE = 0.1
"""Real data sets repeat a few rows by chance."""
_FIX = """# Remove duplicates, split, and only then oversample or augment the training part.
seen = {tuple(ids) for ids in train_dataset["input_ids"]}
eval_dataset = eval_dataset.filter(lambda row: tuple(row["input_ids"]) not in seen)"""


def measure(sheet: Sheet) -> dict[str, Array]:
    ids = np.where(sheet.learned, sheet.labels, sheet.ids) if sheet.kind == "masked" else sheet.ids
    texts = [row[real].tobytes() for row, real in zip(ids, sheet.real, strict=True)]
    if sheet.kind == "seq2seq":
        targets = sheet.learned & ~sheet.label_padding
        texts = [text + row[kept].tobytes() for text, row, kept in zip(texts, sheet.labels, targets, strict=True)]
    return {"digest": np.array([digest(text) for text in texts], dtype=np.uint64)}


def digest(tokens: bytes) -> int:
    return crc32(tokens) << 32 | adler32(tokens)


def eval_leak(subject: Subject) -> Iterator[Finding]:
    for ledger in subject.ledgers[1:]:
        train = subject.ledgers[0]
        # Rows of several texts are measured text by text, and those may well repeat.
        if not (len(train) and len(ledger) and ledger.split.held_out) or ledger["not a matrix"].any():
            continue
        leaked = np.isin(ledger["digest"], train["digest"])
        if leaked.any():
            first = int(leaked.argmax())
            twin = train["number"][train["digest"] == ledger["digest"][first]][0]
            message = (
                f"{leaked.mean():.0%} of the {ledger.split.name} rows are trained on too, which flatters the score."
            )
            evidence = f"{ledger.rows_with(leaked)}\nrow {int(ledger['number'][first])} is train row {int(twin)}"
            yield Finding(
                "eval-leak", error_if(leaked.mean() >= _ERROR_SHARE), message, evidence, ledger.location(), _FIX
            )
