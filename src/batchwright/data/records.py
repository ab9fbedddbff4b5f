"""Rows once their columns have a meaning: what tasks are given."""

from dataclasses import dataclass, field
from typing import Any

from batchwright.data.rows import Place


@dataclass(frozen=True, slots=True)
class Piece:
    """A stretch of text: a row's value (`column` names it), or a template's own words (`column` is None)."""

    text: str
    column: str | None


Text = tuple[Piece, ...]


def joined(text: Text) -> str:
    return "".join(piece.text for piece in text)


@dataclass(frozen=True, slots=True)
class Turn:
    message: dict[str, Any]
    """In the form that `apply_chat_template` takes."""
    learned: bool


@dataclass(frozen=True, slots=True)
class Conversation:
    turns: tuple[Turn, ...]
    tools: list[dict[str, Any]] | None = None


@dataclass(frozen=True, slots=True)
class Record:
    """One row. The task decides which fields are filled; targets are None where `predict` reads a row without one."""

    place: Place
    inputs: tuple[Text, ...] = ()
    """One text, or two for a sentence pair."""
    answer: Text | None = None
    """generate"""
    conversation: Conversation | None = None
    """generate, in place of inputs and answer"""
    words: tuple[str, ...] | None = None
    """tag, in place of inputs"""
    labels: tuple[str, ...] | None = None
    """classify: one; multilabel: any number; tag: one per word"""
    number: float | None = None
    """regress"""
    warnings: tuple[str, ...] = field(default=())
