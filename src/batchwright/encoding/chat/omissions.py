"""Find what a template silently leaves out, by rendering a placeholder with a numbered slot for each text.

The tools and the system turn must be in every prompt, any other turn in the first prompt after it, and a learned turn
in its own reply. A template is free to shorten what is older, as thinking models do.
"""

import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from batchwright.data.conversations import reasoning_of
from batchwright.data.records import Conversation, Turn
from batchwright.encoding.chat.template import Message, Refusal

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


def placeholder_conversation(shape: Shape) -> Conversation:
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


REASONING_LOST = "The chat template has no place for an assistant's reasoning field, so the reasoning is not learned."


def refuse_lost_context(shape: Shape, before: Sequence[int], prompt: str) -> None:
    """`prompt`: the placeholder's, from the turns at the indices `before`."""
    if shape.has_tools and slot(0, "tool") not in prompt:
        raise Refusal("the chat template leaves out the tools, so the model would never see them")
    earlier = [(at, shape.turns[at]) for at in before]
    last_answer = max((at for at, turn in earlier if turn.role == "assistant"), default=-1)
    for at, turn in earlier:
        if turn.role == "system" or at > last_answer:
            _refuse_lost(turn, at, prompt)


def refuse_lost_reply(shape: Shape, index: int, reply: str) -> Iterable[str]:
    """Gives the warnings for a loss that still leaves a sound example."""
    turn = shape.turns[index]
    _refuse_lost(turn, index, reply)
    return [REASONING_LOST] if turn.has_reasoning and slot(index, "reasoning") not in reply else []


def _refuse_lost(turn: TurnShape, index: int, text: str) -> None:
    kept = [call_slot(index, call) in text for call in range(turn.calls)]
    if not all(kept):
        what = "some of the tool calls" if any(kept) else "the tool call"
        raise Refusal(f"the chat template leaves out {what} in turn {index + 1}")
    if turn.has_content and slot(index) not in text:
        what = "text beside the tool call" if turn.calls else f"{turn.role} turn"
        raise Refusal(f"the chat template leaves out the {what} (turn {index + 1})")
