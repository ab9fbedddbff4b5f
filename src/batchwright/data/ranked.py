"""Rows that rank two answers to one prompt, or give one answer a thumbs up or down."""

import os
import re
from dataclasses import replace
from typing import Any

from batchwright.data.records import Conversation, Piece, Record, Turn, joined
from batchwright.data.values import BadValue, flag_of, shown

_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")
_THUMBS = dict.fromkeys(("up", "good", "desirable", "👍"), True) | dict.fromkeys(
    ("down", "bad", "undesirable", "👎"), False
)


def is_transcript(value: Any) -> bool:
    """A conversation as one text, in Anthropic's way."""
    return isinstance(value, str) and bool(_SPEAKER.match(value)) and "Assistant" in _SPEAKER.findall(value)


def messages_of(transcript: str) -> list[dict[str, str]]:
    _, *parts = _SPEAKER.split(transcript)
    return [{"role": role, "content": text} for role, text in zip(parts[::2], parts[1::2], strict=True)]


def thumb_of(value: Any) -> bool | None:
    flag = flag_of(value)
    return _THUMBS.get(str(value).strip().lower()) if flag is None else flag


def judged(record: Record, verdict: Any) -> Record:
    """In a conversation, the verdict is on the last turn."""
    if (liked := thumb_of(verdict)) is None:
        raise BadValue(f"expected a thumbs up or down, found {shown(verdict)}", "Write true or false.")
    if record.conversation:
        record = replace(record, conversation=_answered_from(record.conversation, len(record.conversation.turns) - 1))
    return replace(record, liked=liked)


def paired(chosen: Record, rejected: Record) -> Record:
    """Of two conversations, all that they open with is the prompt."""
    if not (chosen.conversation and rejected.conversation):
        return replace(chosen, rejected=rejected)
    better, worse = chosen.conversation, rejected.conversation
    same = [one.message == other.message for one, other in zip(better.turns[:-1], worse.turns[:-1], strict=False)]
    start = [*same, False].index(False)
    rejected = replace(rejected, conversation=_answered_from(worse, start))
    return replace(chosen, conversation=_answered_from(better, start), rejected=rejected)


def without_common_start(chosen: Record, rejected: Record) -> tuple[Record, Record]:
    """Two whole texts as a prompt and its answers. They part between words, and each answer keeps at least one."""
    texts = [joined(record.inputs[0]) for record in (chosen, rejected)]
    common = os.path.commonprefix([text.rstrip() for text in texts])  # noqa: RUF071 - these are no paths
    prompt = match[1] if (match := re.match(r"(.*\S)\s", common, re.DOTALL)) else ""
    if not prompt:
        raise BadValue("the two answers open with no common prompt", "Give the prompt a column of its own.")
    better, worse = (
        replace(record, inputs=((Piece(prompt, column),),), answer=(Piece(text[len(prompt) :], column),))
        for record, text in zip((chosen, rejected), texts, strict=True)
        for column in [record.inputs[0][0].column]
    )
    return better, worse


def _answered_from(conversation: Conversation, start: int) -> Conversation:
    turns = conversation.turns
    if not start or {turns[start].message["role"], turns[-1].message["role"]} != {"assistant"}:
        raise BadValue(
            "an answer is not an assistant's turn after the row's prompt",
            "End the conversation with the assistant's turn, and give both answers the same turns before it.",
        )
    answer = (Turn(turn.message, turn.message["role"] == "assistant") for turn in turns[start:])
    return replace(conversation, turns=(*(Turn(turn.message, learned=False) for turn in turns[:start]), *answer))
