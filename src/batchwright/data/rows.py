"""Rows as read, before any column has a meaning."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol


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


class Table(Protocol):
    """One split. It streams, and can be read any number of times."""

    @property
    def name(self) -> str: ...

    @property
    def columns(self) -> tuple[str, ...]: ...

    @property
    def notices(self) -> tuple[str, ...]:
        """What the reader decided for the user: an encoding, a skipped title, a missing header."""

    def fingerprint(self) -> str:
        """A hash of the content and of how it is read, never of a path or a time."""

    def __iter__(self) -> Iterator[Row | BadRow]: ...


@dataclass(frozen=True)
class Splits:
    main: Table
    eval: Table | None
