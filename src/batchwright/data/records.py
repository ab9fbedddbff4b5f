"""Rows once their columns have a meaning, and what all the conversations of a table open with."""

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
    filled_in: Text = field(default=(), compare=False)
    """Where a plain row became the conversation: the pieces of the user's turn."""


@dataclass(frozen=True, slots=True)
class Record:
    """One row. The task decides which fields are filled; targets are None where `predict` reads a row without one."""

    place: Place
    inputs: tuple[Text, ...] = ()
    """One text, or two for a sentence pair."""
    answer: Text | None = None
    """An answer to write."""
    conversation: Conversation | None = None
    """In place of inputs and answer."""
    words: tuple[str, ...] | None = None
    """Words to tag, in place of inputs."""
    raw_text: str | None = None
    """The text that the words were cut from, unless the row listed them."""
    offsets: tuple[tuple[int, int], ...] = ()
    """Of each word in `raw_text`."""
    labels: tuple[str, ...] | None = None
    """One class, any number of classes, or a tag for each word."""
    number: float | None = None
    rejected: "Record | None" = None
    """The same prompt with the worse answer."""
    liked: bool | None = None
    """Whether the answer got a thumbs up."""
    negatives: tuple[str, ...] = ()
    """Texts that do not belong with the input, as `answer` does."""
    spans: tuple[tuple[str, int], ...] | None = None
    """The right answers in the second input, each with its first character. Empty: it holds none."""
    weight: float = 1.0
    warnings: tuple[str, ...] = field(default=())
    row: dict[str, Any] | None = field(default=None, compare=False, repr=False)
    """All the fields that it was read from. Only a record that is scored has them, for a user's metric."""

    @property
    def passage(self) -> str:
        return joined(self.inputs[1])


SharedContext = dict[str, Any]
"""Under "system" and "tools", only where every conversation has one: its value, or None if that varies."""

CONTEXT_PARTS = {"system": "a system prompt", "tools": "tools"}


def context_of(conversation: Conversation) -> SharedContext:
    first = conversation.turns[0].message
    parts = {"system": first["content"] if first["role"] == "system" else None, "tools": conversation.tools}
    return {name: value for name, value in parts.items() if value}


def in_common(so_far: SharedContext | None, conversation: Conversation) -> SharedContext:
    """`so_far` is None before the first conversation."""
    return context_of(conversation) if so_far is None else agreed(so_far, context_of(conversation))


def agreed(one: SharedContext, other: SharedContext) -> SharedContext:
    return {name: value if value == other[name] else None for name, value in one.items() if name in other}
