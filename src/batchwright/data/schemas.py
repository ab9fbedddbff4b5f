"""A schema: a shape of data that is known by its columns' names and values. Tasks and `detection/` declare them."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from batchwright.data import detection, names, targets
from batchwright.data.columns import Form
from batchwright.data.detection import Detection
from batchwright.data.profiles import ColumnProfile
from batchwright.data.target_kind import TargetKind
from batchwright.data.templates import Template
from batchwright.family import Family

Names = tuple[str, ...]
TWO_INPUTS = ("{input}", "{second}")
IN_CONTEXT = ("{context}\n\n{input}",)


@dataclass(frozen=True)
class Role:
    """The docs list its names, its kinds and the docstring of `otherwise`."""

    names: Names
    kinds: Names = ()
    """Of its values. Empty: any."""
    otherwise: Callable[[Detection], Template | None] | None = None
    optional: bool = False
    absent_in_prediction: bool = False
    any_values: bool = False
    """The earliest name wins, even over a column of text."""
    last_word: bool = False
    """A longer name may end in one of the names."""
    order: Callable[[Detection, Names], Names] = lambda _, names: names
    shape: Callable[[Detection, ColumnProfile], Template | None] = lambda _, column: Template.of(column.path)


@dataclass(frozen=True, kw_only=True)
class Schema:
    name: str
    order: int
    """The schemas of all tasks are tried from the lowest up, and the first whose roles are all filled decides."""
    learns: tuple[TargetKind, ...]
    roles: dict[str, Role]
    """Filled in this order. --input fills `input` and `second`, and --target `target`."""
    templates: Names = ("{input}",)
    """An optional role that is absent takes the words after it along."""
    form: Form = "plain"
    chat_on: tuple[Family, ...] = ()
    only_if: Callable[[Detection], bool] = lambda _: True
    by_target: Callable[[Detection], bool] = lambda _: False
    """Whether the target's values say what is learned. Else it is the first of `learns`."""
    beside: Callable[[Detection], dict[str, str]] = lambda _: {}
    """Further columns of what is learned. The docs give its docstring."""


TEXT = Role(names.INPUTS, otherwise=detection.only_text)
CONTEXT = Role(names.CONTEXTS, optional=True, any_values=True)
REPLY = Role(names.ANSWERS, any_values=True, order=targets.likeliest_first, shape=targets.first_answer)
ANSWER = replace(REPLY, absent_in_prediction=True)
TARGET = replace(ANSWER, names=names.TARGETS, otherwise=detection.only_target)
