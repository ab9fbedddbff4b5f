"""The names of a head's labels: their order, their ids, and how a message lists them."""

import math
from collections.abc import Collection, Sequence

from batchwright.data.records import Record
from batchwright.data.rows import BadRow

_MOST_NAMED = 12


class LabelIds:
    def __init__(self, names: Sequence[str]) -> None:
        self._ids = {name: index for index, name in enumerate(names)}

    def of(self, record: Record) -> list[int] | BadRow:
        try:
            return [self._ids[name] for name in record.labels or ()]
        except KeyError as missing:
            return BadRow(
                record.place,
                f"the label {missing.args[0]!r} does not occur in training",
                f"Correct it, or add training rows that have it. The labels are {listed_labels(self._ids)}.",
            )


def ordered_labels(
    names: Collection[str], head: Sequence[str], declared: Sequence[str], *, tags: bool
) -> tuple[str, ...]:
    """A head that knows every name keeps its ids; next come the ids that the data declares. Row order never counts."""
    for known in (head, declared):
        if names and set(names) <= set(known):
            return tuple(known)
    if all(map(_is_number, names)):
        return tuple(sorted(names, key=lambda name: (float(name), name)))
    if tags:
        return tuple(sorted(names, key=lambda name: (name != "O", name.partition("-")[2], name)))
    return tuple(sorted(names))


def listed_labels(names: Collection[str]) -> str:
    shown = ", ".join(repr(name) for name in list(names)[:_MOST_NAMED])
    return shown if len(names) <= _MOST_NAMED else f"{shown} and {len(names) - _MOST_NAMED:,} more"


def _is_number(name: str) -> bool:
    try:
        return math.isfinite(float(name))
    except ValueError:
        return False
