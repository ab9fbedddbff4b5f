"""What every conversation of a table opens with: a system prompt, tools, both or neither."""

from typing import Any

from batchwright.data.records import Conversation

Preamble = dict[str, Any]
"""Under "system" and "tools", only where every conversation has one: its value, or None if that varies."""

PART_NAMES = {"system": "a system prompt", "tools": "tools"}


def preamble_of(conversation: Conversation) -> Preamble:
    first = conversation.turns[0].message
    parts = {"system": first["content"] if first["role"] == "system" else None, "tools": conversation.tools}
    return {name: value for name, value in parts.items() if value}


def in_common(so_far: Preamble | None, conversation: Conversation) -> Preamble:
    """`so_far` is None before the first conversation."""
    own = preamble_of(conversation)
    if so_far is None:
        return own
    return {name: value if value == own[name] else None for name, value in so_far.items() if name in own}
