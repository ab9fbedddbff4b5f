"""What every task is given and what it gives back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from batchwright.data.records import Record
from batchwright.data.rows import BadRow
from batchwright.example import Example, Objective

Part = Literal["input", "answer", "turns"]
"""Where in a row something happened: its prompt, source or text; its answer; a conversation's earlier turns."""

Newline = Literal["prompt", "answer"]


@dataclass(frozen=True, kw_only=True)
class TaskSettings:
    """With the tokenizer, these decide every token. They are stored with the run, so that prediction repeats them."""

    objective: Objective
    max_length: int | None = None
    """None: the model has no limit and the user set none."""
    max_target_length: int | None = None
    labels: tuple[str, ...] = ()
    """Names, by id."""
    newline: Newline = "prompt"
    """Which side gets the newline between a prompt and an answer that bring no white space."""
    chat_template: str | None = None
    """The Jinja text. A chat task that is given None fills in the one it uses."""
    chat_date: str | None = None
    """The day, in ISO form, for a template that prints the date. A chat task fills it in."""
    longest_answer: int = 0
    """Tokens in the longest answer trained on: the room that prediction leaves. 0 until the data is encoded."""
    seed: int = 0


@dataclass(frozen=True, slots=True)
class Cut:
    """Text that did not fit."""

    part: Part
    text: str
    tokens: int
    at: int
    """It stood before this index of `input_ids`; for a seq2seq answer, of `labels`."""
    example: int = 0
    """Which of the row's examples."""


class Unknown(NamedTuple):
    """Characters that became the unknown token."""

    part: Part
    characters: str


@dataclass(slots=True)
class Encoded:
    """One row's examples. Each has at least one supervised item."""

    examples: list[Example]
    cuts: Sequence[Cut] = ()
    unknown: Sequence[Unknown] = ()
    warnings: Sequence[str] = ()
    """Sentences that name no row. Equal ones are counted together and shown once, with the first place."""


@dataclass(frozen=True, slots=True)
class Prompt:
    """What prediction feeds the model for one row."""

    input_ids: list[int]
    token_type_ids: list[int] | None = None
    reference: str | None = None
    """generate: the row's own answer, uncut, if it has one."""
    word_starts: list[int | None] | None = None
    """tag: for each word, the index of the token that carries its tag; None for a word that was cut."""
    cuts: Sequence[Cut] = ()


class Task(Protocol):
    """Built as `SomeTask(info: ModelInfo, settings: TaskSettings)`. Subclass it to inherit the defaults.

    Both methods take a batch, so that the tokenizer is called once for all of it, and give one result per record, in
    order. A row that cannot be used is returned as a `BadRow`; a fault of all rows is raised as a `BatchwrightError`.
    """

    settings: TaskSettings
    notices: tuple[str, ...] = ()
    """What the task decided for the user. Read after the last row is encoded, as are the two below."""
    stop_token_ids: tuple[int, ...] = ()
    """The end tokens that are taught."""
    template_token_ids: tuple[int, ...] = ()
    """Special tokens of the chat template that a base model never learned."""
    examples_are_rows: bool = False
    """Whether a record's examples are independent (blocks of text), and need not share a step or a split."""

    def revised(self, records: Sequence[Record]) -> TaskSettings:
        """The settings that these training rows call for. If they differ, encoding starts again with them."""
        return self.settings

    def encode(self, records: Sequence[Record]) -> Sequence[Encoded | BadRow]: ...

    def prompts(self, records: Sequence[Record]) -> Sequence[Prompt | BadRow]: ...
