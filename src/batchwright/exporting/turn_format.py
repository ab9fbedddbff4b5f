"""The fixed words of a Jinja chat template, found by rendering chats with marked texts.

A format is accepted only if it gives the template's own text for every shape of chat below.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle

from batchwright.encoding.chat.template import ChatTemplate, Message, Refusal
from batchwright.errors import BatchwrightError

SYSTEM = "ZqSystemqZ"
"""Stands for the system prompt inside a format's words."""
_TURN = re.compile(r"ZqTurn\dqZ")
_ROLES = ("system", "user", "assistant")
_TRIED_TEXTS = (
    'Is "a" < b & {c}?\n\nSay /so/, 12 times.',
    "Oui, ça l'est.",
    "<b>Why</b>?",
    "- x\n- y",
    "ok",
    "1",
    "Bye",
)
_REASONED = "<think>\nHm.\n</think>\n\nYes."


@dataclass(frozen=True)
class TurnWords:
    """Those around the turns of a chat, either with a system prompt or without."""

    opening_alone: str
    """Before the only question."""
    opening: str
    """Before the first question of several."""
    before_answer: str
    before_question: str
    before_last_question: str
    closing: str

    def around(self, texts: Sequence[str], system: str) -> str:
        """`texts` are questions and answers in turn, and end with a question."""
        between = [self.before_answer, self.before_question] * (len(texts) // 2)
        words = [self.opening, *between[:-1], self.before_last_question] if between else [self.opening_alone]
        pairs = zip([*words, self.closing], [*texts, ""], strict=True)
        return "".join(fixed.replace(SYSTEM, system) + text for fixed, text in pairs)


@dataclass(frozen=True)
class TurnFormat:
    without_system: TurnWords
    with_system: TurnWords
    trimmed: frozenset[str]
    """The roles whose text loses the white space at its ends."""
    notes: tuple[str, ...] = ()
    """What the template does and this format does not."""

    def render(self, messages: Sequence[Message]) -> str:
        texts = [m["content"].strip() if m["role"] in self.trimmed else m["content"] for m in messages]
        if messages[0]["role"] == "system":
            return self.with_system.around(texts[1:], texts[0])
        return self.without_system.around(texts, "")


def derive_format(template: ChatTemplate) -> TurnFormat:
    without_system = _words(template, None)
    takes_system = SYSTEM in (_rendered(template, _chat(["a"], SYSTEM)) or "")
    with_system = _words(template, SYSTEM) if takes_system else without_system
    bare = TurnFormat(without_system, with_system, frozenset())
    for system in (None, 'Be "brief".\nVery.') if takes_system else (None,):
        for turns in (1, 3, 5, 7):
            if not _agrees(bare, template, _chat(_TRIED_TEXTS[:turns], system)):
                shape = f"{turns} turn{'s' if turns > 1 else ''}, {'with' if system else 'without'} a system prompt"
                raise _underivable(f"its words change with the text or its place in the chat ({shape})")
    roles = _ROLES if takes_system else _ROLES[1:]
    found = replace(bare, trimmed=frozenset(role for role in roles if not _agrees(bare, template, _padded(role))))
    limits = {
        "The model's template takes no system prompt, so Ollama leaves one out.": not takes_system,
        "The model's template trims white space in a way of its own, which Ollama's does not follow.": not all(
            _agrees(found, template, _padded(role)) for role in roles
        ),
        "The model's template rewrites the reasoning in earlier answers; Ollama's leaves it as it is.": not _agrees(
            found, template, _chat(["a", _REASONED, "b"], None)
        ),
    }
    return replace(found, notes=tuple(note for note, applies in limits.items() if applies))


def _words(template: ChatTemplate, system: str | None) -> TurnWords:
    marks = [f"ZqTurn{index}qZ" for index in range(5)]
    alone, several = (_rendered(template, _chat(marks[:turns], system)) for turns in (1, 5))
    if alone is None or several is None:
        raise _underivable("it refuses a chat of several turns")
    if _TURN.findall(alone) != marks[:1] or _TURN.findall(several) != marks:
        raise _underivable("it does not write each turn's text once, and in order")
    opening, before_answer, before_question, _, before_last_question, closing = _TURN.split(several)
    return TurnWords(_TURN.split(alone)[0], opening, before_answer, before_question, before_last_question, closing)


def _chat(texts: Sequence[str], system: str | None) -> list[Message]:
    turns = [{"role": role, "content": text} for role, text in zip(cycle(_ROLES[1:]), texts)]
    return [{"role": "system", "content": system}, *turns] if system else turns


def _padded(role: str) -> list[Message]:
    chat = _chat(["a", "b", "c"], "d" if role == "system" else None)
    return [turn | {"content": f"\n {turn['content']} \n"} if turn["role"] == role else turn for turn in chat]


def _rendered(template: ChatTemplate, messages: Sequence[Message]) -> str | None:
    try:
        return template.render(messages, prompt=True)
    except Refusal:
        return None


def _agrees(found: TurnFormat, template: ChatTemplate, messages: Sequence[Message]) -> bool:
    return found.render(messages) == _rendered(template, messages)


def _underivable(reason: str) -> BatchwrightError:
    return BatchwrightError(
        f"No template for Ollama can be derived from the model's chat template: {reason}.",
        "Use --format gguf, which keeps the Jinja template for llama.cpp.",
    )
