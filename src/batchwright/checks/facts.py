"""The terms in which rows are measured. Like the rules, it loads no torch, so that `explain` answers at once."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]


class Fact(Enum):
    """A number or a flag that is measured for every row. Each family of rules declares its own in a subclass."""


class Basic(Fact):
    """What the scan itself notes. MERGED: the collator made fewer sequences than it got rows."""

    ROW = auto()
    NUMBER = auto()
    MERGED = auto()
    LABELLED = auto()
    LENGTH = auto()


class LossKind(Enum):
    """What the loss of the model under check compares."""

    CAUSAL = auto()
    SEQ2SEQ = auto()
    MASKED = auto()
    TOKEN_CLASSES = auto()
    TEXT_CLASSES = auto()
    OTHER = auto()


TOKEN_KINDS = (LossKind.CAUSAL, LossKind.MASKED, LossKind.TOKEN_CLASSES)
SEQUENCE_KINDS = (*TOKEN_KINDS, LossKind.SEQ2SEQ)


def among(tokens: Array, wanted: Sequence[int | None]) -> Array:
    found = np.zeros(tokens.shape, dtype=bool)
    for token in set(wanted) - {None}:
        found |= tokens == token
    return found


def is_sequence(value: object) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
