"""A conversation's prompt, cut to fit.

Whole turns go first, oldest first: rounds that start with a user's turn, then a last round's oldest tool calls with
their results. System turns stay. If that is not enough, the longest texts lose their middles; the system turn is among
them only where it would fill most of the example. Each cut is made in the messages and then rendered, so that the
template's own words survive and the prompt is still the template's. The least cut that fits is found by bisection.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache

from batchwright.data.records import Conversation, Turn
from batchwright.encoding.chat.control_tokens import ChatCodec, ControlTokens, as_typed
from batchwright.encoding.chat.delimiters import Delimiters
from batchwright.encoding.chat.omissions import Shape, placeholder_conversation, refuse_lost_context, shape_of
from batchwright.encoding.chat.template import ChatTemplate, Refusal
from batchwright.encoding.encoder import Cut

# In characters: what a turn keeps where that is possible, and what it keeps in any case.
A_SENTENCE = 80
_LEAST = 2
MOST_FOR_A_PROMPT = 0.75
"""Of an example whose answer cannot stay whole, or for a system turn that is to stay whole."""
_UNITS_KEPT = 4096


@dataclass(frozen=True)
class Fitted:
    conversation: Conversation
    text: str
    ids: list[int]
    cuts: list[Cut]


class Fitter:
    def __init__(
        self,
        template: ChatTemplate,
        delimiters: Delimiters,
        controls: ControlTokens,
        codec: ChatCodec,
        max_length: int | None,
        *,
        opens_a_turn: bool = True,
    ) -> None:
        """With `opens_a_turn`, the text ends where the assistant is to write. Otherwise it ends with the last turn."""
        self._opens_a_turn = opens_a_turn
        self._controls = controls
        self._template = template
        self._delimiters = delimiters
        self._codec = codec
        self._max_length = max_length
        self._unit_ids = lru_cache(_UNITS_KEPT)(lambda unit: codec.ids([unit])[0])
        self._check_shape = lru_cache(_UNITS_KEPT)(self._refuse_losses)

    @cached_property
    def of_transcripts(self) -> "Fitter":
        return Fitter(
            self._template, self._delimiters, self._controls, self._codec, self._max_length, opens_a_turn=False
        )

    def whole(self, conversation: Conversation) -> Fitted:
        """The uncut prompt. Refused if the template leaves out any of it."""
        self._check_shape(shape_of(conversation))
        return self._prompt(conversation)

    def within(self, conversation: Conversation, limit: int, *, least: int = _LEAST) -> Fitted:
        """The prompt in `limit` tokens, or as near to that as cutting can bring it."""
        turns = conversation.turns

        @cache
        def without(dropped: tuple[int, ...]) -> Fitted:
            gone = set(dropped)
            return self._prompt(replace(conversation, turns=tuple(t for i, t in enumerate(turns) if i not in gone)))

        count, choice = _droppable(turns)
        dropped = choice(_first_to_fit(count, lambda n: without(choice(n)), limit))
        kept = without(dropped)
        fitted = kept if len(kept.ids) <= limit else self._shortened(kept.conversation, limit, least)
        if not dropped:
            return fitted
        lost = len(without(()).ids) - len(kept.ids)
        at = self._start_of(fitted, dropped[-1] + 1 - len(dropped))
        cut = Cut("turns", as_typed("".join(_transcript(turns[i]) for i in dropped)), lost, at)
        return replace(fitted, cuts=[cut, *fitted.cuts])

    def _start_of(self, prompt: Fitted, turn: int) -> int:
        """The index of the delimiter that opens a turn or, where turns have no delimiters, of its text."""
        texts = [_content(earlier).strip() for earlier in prompt.conversation.turns[: turn + 1]]
        start = end = 0
        for text in texts:
            start = max(prompt.text.find(text, end), end)
            previous_end = end
            end = start + len(text)
        delimiter = start - len(self._delimiters.units(prompt.text[:start])[-1])
        return len(self._ids(prompt.text[: delimiter if delimiter >= max(previous_end, 1) else start]))

    def _shortened(self, conversation: Conversation, limit: int, least: int) -> Fitted:
        longest = max(len(_content(turn)) for turn in conversation.turns)

        def capped(cap: int, spared: str | None) -> Fitted:
            turns = tuple(
                t if t.message["role"] == spared else self._without_middle(t, cap) for t in conversation.turns
            )
            return self._prompt(replace(conversation, turns=turns))

        is_short = len(capped(_LEAST, "system").ids) <= MOST_FOR_A_PROMPT * (self._max_length or limit)
        spared = "system" if is_short or len(capped(A_SENTENCE, "system").ids) <= limit else None
        caps = range(max(longest, least), least - 1, -1)
        fitted = capped(caps[_first_to_fit(len(caps), lambda n: capped(caps[n], spared), limit)], spared)
        pairs = zip(conversation.turns, fitted.conversation.turns, strict=True)
        return replace(fitted, cuts=[self._middle(old, new, fitted.text) for old, new in pairs if old is not new])

    def _without_middle(self, turn: Turn, cap: int) -> Turn:
        text = _content(turn)
        if len(text) <= cap:
            return turn
        head = cap // 2
        content = self._controls.kept_apart(text[:head], text[head - cap :])
        return Turn(turn.message | {"content": content}, learned=False)

    def _middle(self, old: Turn, new: Turn, prompt: str) -> Cut:
        whole = _content(old)
        short = _content(new)
        head = len(short) // 2
        middle = whole[head : head + len(whole) - len(short)]
        at = len(self._ids(prompt[: max(prompt.find(short.strip()), 0)] + short[:head]))
        return Cut("input", as_typed(middle), len(self._codec.ids([middle])[0]), at)

    def _prompt(self, conversation: Conversation) -> Fitted:
        messages = [turn.message for turn in conversation.turns]
        text = self._template.render(messages, conversation.tools, prompt=self._opens_a_turn)
        return Fitted(conversation, text, self._ids(text), [])

    def _ids(self, text: str) -> list[int]:
        return [token for unit in self._delimiters.units(text) for token in self._unit_ids(unit)]

    def _refuse_losses(self, shape: Shape) -> None:
        refuse_lost_context(shape, range(len(shape.turns)), self._prompt(placeholder_conversation(shape)).text)


def no_room(limit: int, needed: int) -> Refusal:
    return Refusal(
        f"the chat template's own words and the tools take {needed} tokens, and the limit is {limit}",
        "Raise --max-length.",
    )


def _first_to_fit(count: int, attempt: Callable[[int], Fitted], limit: int) -> int:
    """The first of `count` ever shorter attempts that fits, or else the last."""
    return bisect_left(range(count - 1), True, key=lambda n: len(attempt(n).ids) <= limit)


def _droppable(turns: Sequence[Turn]) -> tuple[int, Callable[[int], tuple[int, ...]]]:
    """Ever larger sets of turns that can go, starting with none: how many there are, and each by its number."""
    roles = [turn.message["role"] for turn in turns]
    questions = [i for i, role in enumerate(roles) if role == "user"]
    last_question = questions[-1] if questions else -1
    calls = [i for i in range(last_question + 2, len(roles)) if roles[i - 1 : i + 1] == ["tool", "assistant"]]
    starts = (0, *questions, *calls)

    def choice(number: int) -> tuple[int, ...]:
        return tuple(i for i in range(starts[number]) if roles[i] not in ("system", "developer") and i != last_question)

    return len(starts), choice


def _content(turn: Turn) -> str:
    return str(turn.message.get("content") or "")


def _transcript(turn: Turn) -> str:
    calls = "".join(f"{call['function']['name']}(…)" for call in turn.message.get("tool_calls") or ())
    return f"{turn.message['role']}: {_content(turn)}{calls}\n"
