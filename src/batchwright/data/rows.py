"""Rows as read, before any column has a meaning."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any

SAMPLE_ROWS = 500
ANY_COLUMN = ""


@dataclass(frozen=True, slots=True)
class Place:
    """Where a user finds a row: a line of a text file, or a row of anything else. Both count from 1."""

    source: str
    number: int
    unit: str = "line"

    def __str__(self) -> str:
        return f"{self.source}, {self.unit} {self.number}"


@dataclass(frozen=True, slots=True)
class Row:
    values: dict[str, Any]
    place: Place


class BadRow(Exception):
    """One row that cannot be used. Readers yield it, later stages raise it, and `--bad-rows` decides its fate."""

    def __init__(self, place: Place, problem: str, cure: str, column: str | None = None) -> None:
        super().__init__(place, problem, cure, column)
        self.place, self.problem, self.cure, self.column = place, problem, cure, column

    def __str__(self) -> str:
        column = f", column {self.column!r}" if self.column else ""
        return f"{self.place}{column}: {self.problem}"


Rows = Iterator[Row | BadRow]


@dataclass(frozen=True, kw_only=True)
class Table:
    """One split. It streams, and can be read any number of times."""

    name: str
    read: Callable[[], Rows]
    digest: Callable[[], str]
    """Hashes the content alone."""
    reading: tuple[Any, ...] = ()
    """Every choice that decided how the content became rows."""
    notices: tuple[str, ...] = ()
    """What the reader decided for the user: an encoding, a skipped title, a missing header."""
    header: tuple[str, ...] = ()
    """The columns, where the format declares them."""
    headerless: bool = False
    decimal_comma: bool = False
    """The file was saved the way that countries with a decimal comma save theirs."""
    records: str = ""
    """Where the rows lie in nested JSON."""
    label_names: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """By column, the names of label ids. The key `ANY_COLUMN` serves whichever column holds the labels."""

    def __iter__(self) -> Rows:
        return self.read()

    @cached_property
    def sample(self) -> list[Row]:
        """The first readable rows."""
        return [row for row in islice(self, SAMPLE_ROWS) if isinstance(row, Row)]

    @cached_property
    def columns(self) -> tuple[str, ...]:
        return self.header or tuple(dict.fromkeys(name for row in self.sample for name in row.values))

    def fingerprint(self) -> str:
        """A hash of the content and of how it is read, never of a path or a time."""
        return hashlib.sha256(repr((self.digest(), self.reading)).encode()).hexdigest()


@dataclass(frozen=True)
class Splits:
    main: Table
    eval: Table | None
