"""Each learned turn's reply, from as few messages as the template allows.

Rendering all that precedes each turn is quadratic in the turns. Where `locality` proves that the middle of a
conversation has no say in its end, the middle is left out, and each message is rendered a bounded number of times.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from batchwright.data.records import Conversation
from batchwright.encoding.chat.locality import reach_of
from batchwright.encoding.chat.replies import Replies, Reply
from batchwright.encoding.chat.template import Refusal

ReplyAfter = Callable[[Sequence[int], int], Reply]
"""From the indices of the messages to render before a turn, and the turn's own."""

_FEWEST_LEFT_OUT = 8


class Continuation(NamedTuple):
    turn: int
    reply: Reply
    added: str | None
    """The prompt from the previous reply's end token on. None where it does not extend that; it is whole then."""


class Excerpts:
    def __init__(self, replies: Replies) -> None:
        self._replies = replies

    def through(self, conversation: Conversation, reply_after: ReplyAfter) -> Iterator[Continuation]:
        gap, earlier, previous = range(0), 0, Reply("", "", "")  # the previous reply is as it reads with that gap
        for turn in learned_turns(conversation):
            wanted, added = self._gap(earlier, gap), None
            if wanted:
                with suppress(Refusal):  # it may be due to the gap, and only the whole conversation tells
                    before = previous if wanted == gap else reply_after(_around(wanted, earlier), earlier)
                    reply = reply_after(_around(wanted, turn), turn)
                    added = self._added(before, reply)
            if added is None:
                before = reply_after(range(earlier), earlier) if gap else previous
                reply, wanted = reply_after(range(turn), turn), range(0)
                added = self._added(before, reply)
            yield Continuation(turn, reply, added)
            gap, earlier, previous = wanted, turn, reply

    def _gap(self, earlier: int, present: range) -> range:
        """The messages to leave out. Each was rendered among all its neighbours by the time of the `earlier` turn."""
        if earlier < 2 * _FEWEST_LEFT_OUT or self._reach is None:
            return range(0)
        start = 2 * self._reach
        widest = range(start, start + (earlier - 2 * start - 1) // 2 * 2)
        return widest if len(widest) >= len(present) + _FEWEST_LEFT_OUT else present

    def _added(self, before: Reply, reply: Reply) -> str | None:
        so_far = before.prompt + before.text
        continues = before.end in self._replies.marks.anchors and reply.prompt.startswith(so_far)
        return reply.prompt[len(so_far) - len(before.end) :] if continues else None

    @cached_property
    def _reach(self) -> int | None:
        return reach_of(self._replies.template)


def learned_turns(conversation: Conversation) -> list[int]:
    """A first turn has no prompt, so it cannot be learned."""
    return [index for index, turn in enumerate(conversation.turns) if turn.learned and index]


def _around(gap: range, turn: int) -> list[int]:
    return [*range(gap.start), *range(gap.stop, turn)]
