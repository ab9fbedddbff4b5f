"""Find what a template silently leaves out, by looking for a stand-in's slots in what it renders.

The tools and the system turn must be in every prompt, any other turn in the first prompt after it, and a learned turn
in its own reply. A template is free to shorten what is older, as thinking models do.
"""

from collections.abc import Iterable

from batchwright.tasks.chat.stand_ins import Shape, TurnShape, call_slot, slot
from batchwright.tasks.chat.template import Refusal

REASONING_LOST = "The chat template has no place for an assistant's reasoning field, so the reasoning is not learned."


def refuse_lost_context(shape: Shape, index: int, prompt: str) -> None:
    """`prompt`: the stand-in's, for the turn at `index`."""
    if shape.has_tools and slot(0, "tool") not in prompt:
        raise Refusal("the chat template leaves out the tools, so the model would never see them")
    earlier = shape.turns[:index]
    last_answer = max((at for at, turn in enumerate(earlier) if turn.role == "assistant"), default=-1)
    for at, turn in enumerate(earlier):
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
