"""Declare an option as a dataclass field, and check the values that users give it."""

import dataclasses
import difflib
import math
import os
import types
import typing
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeVar

from batchwright.errors import BatchwrightError

Group = TypeVar("Group")


def option(
    default: Any,
    help: str,
    *,
    metavar: str | None = None,
    at_least: float | None = None,
    below: float | None = None,
) -> Any:
    """A field that is also a flag and a YAML key. Its annotation gives its type, and a `Literal` its choices."""
    return dataclasses.field(
        default=default, metadata={"help": help, "metavar": metavar, "at_least": at_least, "below": below}
    )


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def value_type(annotation: Any) -> Any:
    """The annotation without its `| None`."""
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        return next(member for member in typing.get_args(annotation) if member is not type(None))
    return annotation


def refuse_unknown(values: Mapping[str, Any], groups: Sequence[type], arguments: Sequence[str] = ()) -> None:
    """`arguments`: the caller's own named ones, which a slip may have meant as well."""
    known = [*arguments, *(field.name for group in groups for field in dataclasses.fields(group))]
    for name in values:
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            cure = f"Did you mean {close[0]!r}?" if close else f"The options are: {', '.join(known)}."
            raise BatchwrightError(f"There is no option {name!r}.", cure)


def build(group: type[Group], values: Mapping[str, Any]) -> Group:
    """The group's share of `values`, checked. None stands for "not given"."""
    annotations = typing.get_type_hints(group)
    given = {
        field.name: _checked(field, value_type(annotations[field.name]), values[field.name])
        for field in dataclasses.fields(typing.cast(Any, group))
        if values.get(field.name) is not None
    }
    return group(**given)


def _checked(field: dataclasses.Field[Any], kind: Any, value: Any) -> Any:
    def refuse(expected: str) -> BatchwrightError:
        return BatchwrightError(f"{flag(field.name)} cannot be {value!r}.", f"Give {expected}.")

    if kind is Any:
        return value
    if typing.get_origin(kind) is Literal:
        choices = {str(choice): choice for choice in typing.get_args(kind)}
        if str(value) not in choices:
            raise refuse("one of: " + ", ".join(choices))
        return choices[str(value)]
    if typing.get_origin(kind) is tuple:
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(_checked(field, str, item) for item in items)
    if kind is bool:
        if not isinstance(value, bool):
            raise refuse("true or false")
        return value
    if kind is str:
        # A headerless file's columns are named 1, 2, …, which YAML reads as numbers.
        if isinstance(value, bool) or not isinstance(value, str | int | os.PathLike):
            raise refuse("a string (in YAML, quote a template that starts with a brace)")
        return str(value)
    number = _number(kind, value)
    if number is None:
        raise refuse("a whole number" if kind is int else "a number")
    at_least, below = field.metadata["at_least"], field.metadata["below"]
    if at_least is not None and number < at_least:
        raise refuse(f"at least {at_least}")
    if below is not None and number >= below:
        raise refuse(f"less than {below}")
    return number


def _number(kind: type, value: Any) -> float | None:
    if isinstance(value, bool):
        return None
    try:
        number = float(value)  # YAML reads 3e-4 as a string
    except (TypeError, ValueError):
        return None
    if not math.isfinite(number):
        return None
    if kind is int:
        return (value if isinstance(value, int) else int(number)) if number.is_integer() else None
    return number
