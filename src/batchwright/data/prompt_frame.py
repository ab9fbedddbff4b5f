"""The words that all of a table's prompts start and end with, such as a database's schema before each question."""

import re
from collections.abc import Sequence
from os.path import commonprefix
from typing import NamedTuple

from batchwright.data.records import Record

_SHORTEST_START = 40
_UP_TO_A_CUE = re.compile(r".*(\n|: )", re.DOTALL)
_FROM_A_CUE = re.compile(r"\n.*| \w+:\s*\Z", re.DOTALL)


class PromptFrame(NamedTuple):
    start: str = ""
    end: str = ""

    @classmethod
    def of(cls, records: Sequence[Record]) -> "PromptFrame":
        """Empty unless the start is too long to be chance."""
        if len(commonprefix([*_prompts(records[0]), *_prompts(records[-1])])) < _SHORTEST_START:  # noqa: RUF071 - no paths
            return cls()
        prompts = [prompt for record in records for prompt in _prompts(record)]
        return cls(commonprefix(prompts), _common_end(prompts))  # noqa: RUF071

    def shared_with(self, other: "PromptFrame") -> "PromptFrame":
        return PromptFrame(commonprefix([self.start, other.start]), _common_end([self.end, other.end]))  # noqa: RUF071

    def without_chance(self) -> "PromptFrame":
        """Without the words that the questions themselves happen to share, as when all begin with "What"."""
        start = _UP_TO_A_CUE.match(self.start)
        if start is None or len(start[0]) < _SHORTEST_START:
            return PromptFrame()
        end = _FROM_A_CUE.search(self.end)
        return PromptFrame(start[0], end[0] if end else "")

    def is_missing_from(self, text: str) -> bool:
        return not text.lstrip().startswith(self.start.strip())

    def is_replaced_in(self, text: str) -> bool:
        """Whether the text brings a start of its own, such as another schema."""
        return len(text) >= len(self.start) or text.split()[:2] == self.start.split()[:2]

    def around(self, text: str) -> str:
        cue = self.start.rpartition("\n")[2]
        return self.start + text.removeprefix(cue).removesuffix(self.end) + self.end


def _prompts(record: Record) -> list[str]:
    """What --text stands for: the one field of the input, or a user's turn."""
    conversation = record.conversation
    if conversation and not conversation.filled_in:
        return [turn.message["content"] for turn in conversation.turns if turn.message["role"] == "user"] or [""]
    texts = [conversation.filled_in] if conversation else record.inputs
    fields = [piece.text for text in texts for piece in text if piece.column]
    return fields if len(fields) == 1 else [""]


def _common_end(texts: Sequence[str]) -> str:
    end = texts[0]
    for text in texts:
        if not text.endswith(end):
            end = commonprefix([end[::-1], text[::-1]])[::-1]  # noqa: RUF071
    return end
