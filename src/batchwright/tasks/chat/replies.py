"""One assistant's turn as the prompt that inference gives, and the text that the model should write after it.

The prompt is always the template's own, with `add_generation_prompt`. The reply is what the template adds to that
prompt when the turn is appended. Thinking models need more, because their prompt may open or close a block of reasoning
that the finished turn lacks; each further form is tried only where the plain one fails.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from batchwright.tasks.chat.endings import ending_of_call, ending_of_text
from batchwright.tasks.chat.marks import Marks
from batchwright.tasks.chat.template import (
    ANSWER,
    FOLLOW_UP,
    QUESTION,
    REASONING_FIELDS,
    Message,
    Refusal,
    Template,
    Tools,
    reasoning_of,
)

THINK, END_THINK = "<think>", "</think>"
_STAND_IN = "ZqThoughtqZ"


class Reply(NamedTuple):
    prompt: str
    text: str
    """With its end-of-turn token."""
    end: str


class Replies:
    def __init__(self, template: Template, tokenizer: Any) -> None:
        self.template = template
        self.sample = template.render([QUESTION, ANSWER, FOLLOW_UP], prompt=True)
        whole = template.render([QUESTION, ANSWER], prompt=False)
        self.marks = Marks(tokenizer, template.source + self.sample + whole)
        self.text_ending = ending_of_text(template, self.marks, tokenizer.eos_token)
        self.call_ending = ending_of_call(template, self.marks, self.text_ending)
        prompt, header = template.render([QUESTION], prompt=True), whole.partition(ANSWER["content"])[0]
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
