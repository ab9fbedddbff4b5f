"""A conversation as the text units that make up each learned turn's prompt and reply.

Finding a turn's prompt and reply takes two renderings of what comes before it. For
conversations of plain text that work is done once per shape, on a placeholder, and each conversation only fills the
slots, provided that `render_cache` proves the template would have done nothing else with its text.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

from batchwright.data.conversations import END_THINK
from batchwright.data.records import Conversation
from batchwright.encoding.chat.omissions import (
    SLOT,
    Shape,
    TurnShape,
    placeholder_conversation,
    refuse_lost_context,
    refuse_lost_reply,
    shape_of,
)
from batchwright.encoding.chat.render_cache import Conditions, Watcher
from batchwright.encoding.chat.replies import Replies, Reply, learned_turns
from batchwright.encoding.chat.template import Refusal

_SHAPES_KEPT = 1024


class Exchange(NamedTuple):
    """One learned turn, as indices of units."""

    turn: int
    context: list[int]
    """The whole prompt, or where it `continues`, the prompt from the previous reply's end token on."""
    answered: list[int]
    """The context's last unit with the reply appended."""
    continues: bool


class Segments(NamedTuple):
    units: list[str]
    exchanges: list[Exchange]
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Form:
    """Segments whose units are format strings."""

    segments: Segments
    conditions: Conditions


class Segmenter:
    def __init__(self, replies: Replies) -> None:
        self.replies = replies
        self._losses = lru_cache(_SHAPES_KEPT)(self._find_losses)
        self._form = lru_cache(_SHAPES_KEPT)(self._make_form)

    def of(self, conversation: Conversation) -> Segments:
        turns = conversation.turns
        if not conversation.tools and all(len(turn.message) == 2 and "content" in turn.message for turn in turns):
            texts = [turn.message["content"] for turn in turns]
            form = self._form(tuple([(turn.message["role"], turn.learned) for turn in turns]))
            if form and form.conditions.hold_for(texts):
                return Segments([unit.format(*texts) for unit in form.segments.units], form.segments.exchanges)
        return self.rendered(conversation)

    def rendered(self, conversation: Conversation) -> Segments:
        """The segments, from the template itself."""
        losses = self._losses(shape_of(conversation))
        if isinstance(losses, Refusal):
            raise Refusal(losses.problem, losses.cure)
        delimiters = self.replies.delimiters
        numbers: dict[str, int] = {}
        exchanges = []
        messages = [turn.message for turn in conversation.turns]

        def reply_after(index: int) -> Reply:
            return self.replies.reply(messages[:index], messages[index], conversation.tools)

        for index, reply, added in self._continuations(conversation, reply_after):
            context = delimiters.units(reply.prompt if added is None else added)
            answered = delimiters.units(context[-1] + reply.text)
            exchanges.append(
                Exchange(index, _numbered(context, numbers), _numbered(answered, numbers), added is not None)
            )
        return Segments(list(numbers), exchanges, losses)

    def _continuations(
        self, conversation: Conversation, reply_after: Callable[[int], Reply]
    ) -> Iterator[tuple[int, Reply, str | None]]:
        """Give each learned turn with its reply, and its prompt from the previous reply's end token on.

        That last is None where the prompt does not extend the previous one.
        """
        previous = Reply("", "", "")
        for turn in learned_turns(conversation):
            reply = reply_after(turn)
            so_far = previous.prompt + previous.text
            continues = previous.end in self.replies.delimiters.anchors and reply.prompt.startswith(so_far)
            yield turn, reply, reply.prompt[len(so_far) - len(previous.end) :] if continues else None
            previous = reply

    def _find_losses(self, shape: Shape) -> tuple[str, ...] | Refusal:
        conversation = placeholder_conversation(shape)
        messages = [turn.message for turn in conversation.turns]
        warnings: dict[str, None] = {}

        def checked_reply(index: int) -> Reply:
            context = messages[:index]
            message = messages[index]
            refuse_lost_context(
                shape, range(index), self.replies.template.render(context, conversation.tools, prompt=True)
            )
            if self.replies.needs_inline_reasoning:
                message = message | {"content": END_THINK + message["content"]}
            return self.replies.reply(context, message, conversation.tools)

        try:
            for index, reply, _ in self._continuations(conversation, checked_reply):
                warnings |= dict.fromkeys(refuse_lost_reply(shape, index, reply.text))
        except Refusal as refusal:
            return refusal
        return tuple(warnings)

    def _make_form(self, roles: tuple[tuple[str, bool], ...]) -> _Form | None:
        if any(role == "tool" for role, _ in roles):
            return None  # a placeholder's tool turn has fields that these lack
        conversation = placeholder_conversation(Shape(tuple(TurnShape(*turn) for turn in roles), has_tools=False))
        try:
            self._losses(shape_of(conversation))  # now, so that its renderings are not watched
            with self._watcher.watching([END_THINK]) as conditions:
                segments = self.rendered(conversation)
        except Refusal:
            return None
        return _Form(segments._replace(units=[_format_string(unit) for unit in segments.units]), conditions)

    @cached_property
    def _watcher(self) -> Watcher:
        return Watcher(self.replies.template)


def _numbered(units: Sequence[str], numbers: dict[str, int]) -> list[int]:
    return [numbers.setdefault(unit, len(numbers)) for unit in units]


def _format_string(unit: str) -> str:
    return SLOT.sub(r"{\2}", unit.replace("{", "{{").replace("}", "}}"))
