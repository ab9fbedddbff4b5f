"""A conversation's shape, and a stand-in of that shape whose every text is a numbered slot.

Rendering the stand-in shows what a template does with each part, whatever the real text is.
"""

import re
from typing import Any, NamedTuple

from batchwright.data.records import Conversation, Turn
from batchwright.tasks.chat.template import Message, reasoning_of

SLOT = re.compile(r"Zq([a-z]*)(\d+)qZ")


class TurnShape(NamedTuple):
    role: str
    learned: bool
    has_content: bool = True
    has_reasoning: bool = False
    calls: int = 0


class Shape(NamedTuple):
    turns: tuple[TurnShape, ...]
    has_tools: bool


def slot(turn: int, part: str = "") -> str:
    return f"Zq{part}{turn}qZ"


def call_slot(turn: int, call: int) -> str:
    return slot(turn, "c" * (call + 1))


def shape_of(conversation: Conversation) -> Shape:
    return Shape(tuple(map(_turn_shape, conversation.turns)), bool(conversation.tools))


def stand_in(shape: Shape) -> Conversation:
    turns = tuple(Turn(_message(turn, index), turn.learned) for index, turn in enumerate(shape.turns))
    unanswered: list[dict[str, Any]] = []
    for turn in turns:
        unanswered = list(turn.message.get("tool_calls", unanswered))
        if turn.message["role"] == "tool":
            call = unanswered.pop(0) if unanswered else {"id": "0" * 9}
            turn.message.update(name="tool", tool_call_id=call["id"])
    parameters = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
    tool = {"name": slot(0, "tool"), "description": "A tool.", "parameters": parameters}
    return Conversation(turns, [{"type": "function", "function": tool}] if shape.has_tools else None)


def _turn_shape(turn: Turn) -> TurnShape:
    message = turn.message
    calls = len(message.get("tool_calls") or ())
    return TurnShape(message["role"], turn.learned, bool(message.get("content")), bool(reasoning_of(message)), calls)


def _message(shape: TurnShape, index: int) -> Message:
    message: Message = {"role": shape.role, "content": slot(index) if shape.has_content else ""}
    if shape.has_reasoning:
        message["reasoning_content"] = slot(index, "reasoning")
    if shape.calls:
        message["tool_calls"] = [
            {
                "type": "function",
                "id": f"{index:05}{call:04}",
                "function": {"name": call_slot(index, call), "arguments": {"key": "value"}},
            }
            for call in range(shape.calls)
        ]
    return message
