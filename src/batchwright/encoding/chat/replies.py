"""One assistant's turn as the prompt that inference gives, and the text that the model should write after it.

The prompt is always the template's own, with `add_generation_prompt`. The reply is what the template adds to that
prompt when the turn is appended. Thinking models need more, because their prompt may open or close a block of reasoning
that the finished turn lacks; each further form is tried only where the plain one fails.

The token that ends a turn is found by experiment.
The same answer is rendered as the last turn and as an earlier one. What follows it in both belongs to the turn, and
its last added token is the end of the turn. Templates differ: some add EOS after the last turn, some end it with
another token than earlier ones, and some end a turn only by opening the next.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from os.path import commonprefix
from typing import TYPE_CHECKING, NamedTuple

from batchwright.data.conversations import END_THINK, REASONING_FIELDS, THINK, reasoning_of
from batchwright.data.records import Conversation
from batchwright.encoding.chat.delimiters import Delimiters
from batchwright.encoding.chat.template import (
    ANSWER,
    CALL,
    FOLLOW_UP,
    QUESTION,
    RESULT,
    TOOLS,
    ChatTemplate,
    Message,
    Refusal,
    Tools,
)
from batchwright.errors import BatchwrightError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True)
class TurnEnding:
    written: str
    """How the template's text ends after a last turn."""
    taught: str
    """What is learned in its place. It ends with `token`."""
    token: str
    borrowed: bool = False
    """The template ends a turn with no token of this vocabulary, so EOS stands in."""


def ending_of_text(template: ChatTemplate, delimiters: Delimiters, eos: str | None) -> TurnEnding:
    whole = template.render([QUESTION, ANSWER], prompt=False)
    if ANSWER["content"] not in whole:
        raise BatchwrightError(
            "The chat template leaves out the assistant's turns.", "Give another with --chat-template."
        )
    last = whole.rpartition(ANSWER["content"])[2]
    earlier = _between(template.render([QUESTION, ANSWER, FOLLOW_UP], prompt=True), ANSWER["content"], "ZqFollowqZ")
    common = commonprefix([last, earlier])  # noqa: RUF071 (these are not paths)
    found = list(delimiters.pattern.finditer(common))
    always_prompts = whole == template.render([QUESTION, ANSWER], prompt=True)
    if delimiter := (found[-1] if found and not always_prompts else delimiters.pattern.search(last)):
        return TurnEnding(last[delimiter.start() :], delimiter.group(), delimiter.group())
    if not last.strip() and (delimiter := delimiters.pattern.match(earlier.lstrip())):
        return TurnEnding(last, earlier[: earlier.index(delimiter.group())] + delimiter.group(), delimiter.group())
    if eos is None:
        raise BatchwrightError(
            "The chat template ends the assistant's turn with no token, and the tokenizer has no end token.",
            "Give a template that uses this tokenizer's special tokens, with --chat-template.",
        )
    return TurnEnding(last, (common if always_prompts else last).rstrip() + eos, eos, borrowed=True)


def ending_of_call(template: ChatTemplate, delimiters: Delimiters, of_text: TurnEnding) -> TurnEnding:
    """The end of a turn that calls a tool, which may hand over with a token of its own."""
    try:
        whole = template.render([QUESTION, CALL], TOOLS, prompt=False)
        answered = template.render([QUESTION, CALL, RESULT], TOOLS, prompt=True)
    except Refusal:
        return of_text  # each row with a call is refused, in the template's own words
    if of_text.written and whole.endswith(of_text.written):
        return of_text
    if not of_text.written:
        delimiter = delimiters.pattern.match(answered, len(whole)) if answered.startswith(whole) else None
        return TurnEnding("", delimiter.group(), delimiter.group()) if delimiter else of_text
    found = list(delimiters.pattern.finditer(whole))
    if found and not whole[found[-1].end() :].strip():
        return TurnEnding(whole[found[-1].start() :], found[-1].group(), found[-1].group())
    return TurnEnding("", of_text.token, of_text.token, borrowed=True) if of_text.borrowed else of_text


def _between(text: str, before: str, after: str) -> str:
    return text.rpartition(before)[2].partition(after)[0]


_STAND_IN = "ZqThoughtqZ"


class Reply(NamedTuple):
    prompt: str
    text: str
    """With its end-of-turn token."""
    end: str


class Replies:
    def __init__(self, template: ChatTemplate, tokenizer: PreTrainedTokenizerBase) -> None:
        self.template = template
        self.sample = template.render([QUESTION, ANSWER, FOLLOW_UP], prompt=True)
        whole = template.render([QUESTION, ANSWER], prompt=False)
        self.delimiters = Delimiters(tokenizer, template.source + self.sample + whole)
        self.text_ending = ending_of_text(template, self.delimiters, tokenizer.eos_token)
        self.call_ending = ending_of_call(template, self.delimiters, self.text_ending)
        prompt = template.render([QUESTION], prompt=True)
        header = whole.partition(ANSWER["content"])[0]
        self._prefill = prompt.removeprefix(header) if prompt.startswith(header) else ""
        self.opens_reasoning = prompt.rstrip().endswith(THINK)
        self._closes_reasoning = prompt.rstrip().endswith(END_THINK)
        # Closing an empty block is no guess only where the template or the vocabulary knows the closing tag.
        knows_tag = END_THINK in template.source or END_THINK in tokenizer.get_added_vocab()
        self.needs_inline_reasoning = self.opens_reasoning and not knows_tag

    def reply(self, before: Sequence[Message], message: Message, tools: Tools) -> Reply:
        prompt = self.template.render(before, tools, prompt=True)
        text = next((text for text in self._forms(prompt, before, message, tools) if text is not None), None)
        if text is None:
            raise self._refusal(message)
        endings = (self.call_ending, self.text_ending) if message.get("tool_calls") else (self.text_ending,)
        for ending in endings:
            if text.endswith(ending.written):
                return Reply(prompt, text.removesuffix(ending.written) + ending.taught, ending.token)
        raise Refusal(f"the chat template does not end turn {len(before) + 1} with {endings[0].token}")

    def _forms(self, prompt: str, before: Sequence[Message], message: Message, tools: Tools) -> Iterator[str | None]:
        def after(start: str, turn: Message) -> str | None:
            return _following(start, self.template.render([*before, turn], tools, prompt=False), before[-1])

        content = message.get("content") or ""
        thought, closed, visible = content.rpartition(END_THINK)
        inline = thought.lstrip().removeprefix(THINK).strip()
        reasoning = reasoning_of(message) or inline
        bare = {key: value for key, value in message.items() if key not in REASONING_FIELDS} | {"content": visible}

        plain = after(prompt, message)
        if not closed or (plain and inline in plain and plain.count(END_THINK) == content.count(END_THINK)):
            yield plain
        # The template's own form for reasoning, with the turn's reasoning or none in it.
        thinking = {"content": visible.lstrip() if closed else visible, "reasoning_content": _STAND_IN}
        apart = after(prompt, bare | thinking)
        if apart and _STAND_IN in apart:
            yield apart.replace(_STAND_IN, reasoning)
        # The template prints no reasoning: the turn's own goes between the prompt and the rest.
        rest = after(prompt.removesuffix(self._prefill), bare)
        if rest is None:
            return
        if not self.opens_reasoning:
            if not reasoning:
                yield rest
            elif not self._prefill and not self._closes_reasoning:
                yield thought + closed + rest
        elif closed:
            yield thought.lstrip().removeprefix(self._prefill).removeprefix(THINK) + closed + rest
        elif not self.needs_inline_reasoning:
            yield reasoning + END_THINK + rest

    def _refusal(self, message: Message) -> Refusal:
        if reasoning_of(message) or END_THINK in (message.get("content") or ""):
            return Refusal(
                "the chat template's prompt leaves no room for the reasoning in an assistant's turn",
                "Remove the reasoning, or give a template that has thinking switched on with --chat-template.",
            )
        if self.opens_reasoning:
            return Refusal(
                f"the chat template's prompt opens {THINK}, and an assistant's turn does not close it",
                f"Start each answer with {THINK}…{END_THINK}, or give another template with --chat-template.",
            )
        return Refusal("the chat template writes an assistant's turn that does not follow its own generation prompt")


def _following(prompt: str, whole: str, previous: Message) -> str | None:
    if whole.startswith(prompt):
        return whole[len(prompt) :]
    # Some templates move the system turn or the tools to the newest question, so only the prompt's end recurs.
    question = (previous.get("content") or "").strip()
    if not question or question not in prompt:
        return None
    end = prompt[prompt.rindex(question) :]
    return whole.rpartition(end)[2] if whole.count(end) == prompt.count(end) else None


def learned_turns(conversation: Conversation) -> list[int]:
    """List them by index. A first turn has no prompt, so it cannot be learned."""
    return [index for index, turn in enumerate(conversation.turns) if turn.learned and index]
