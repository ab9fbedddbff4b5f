"""Control tokens that someone typed into a message, such as `<|im_end|>`. They stay text, and so open no turn.

Each gets a `BREAK` after its first character. The template copies it like any character, nothing finds the token any
more, and `ChatCodec` tokenizes the two sides apart.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from batchwright.data.conversations import END_THINK, THINK
from batchwright.data.records import Conversation, Turn
from batchwright.encoding.chat.delimiters import Delimiters, any_of
from batchwright.encoding.chat.template import ANSWER, FOLLOW_UP, QUESTION, ChatTemplate
from batchwright.encoding.codec import Codec
from batchwright.encoding.encoder import Part, Unknown

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

BREAK = "\udfff"
"""A lone surrogate, which no row's text may hold."""
_TAG = re.compile(r"[<\[].+[>\]]")


class ControlTokens:
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        template: ChatTemplate,
        delimiters: Delimiters,
        stop_token_ids: Collection[int],
    ) -> None:
        self._special = {
            token.content
            for token in tokenizer.added_tokens_decoder.values()
            if token.special and token.content.strip()
        }
        dialogue = template.render([QUESTION, ANSWER, FOLLOW_UP], prompt=True)
        # Some tokenizers do not call their turns' delimiters special. Those recur, unlike a default prompt's tags.
        of_turns = {
            delimiter for delimiter in delimiters.ids if _TAG.fullmatch(delimiter) and dialogue.count(delimiter) > 1
        }
        of_turns |= {token for token in self._special if token in dialogue}
        self._any = any_of({*self._special, *delimiters.ids})
        self._in_a_prompt = _starts_of((self._special | of_turns) - {THINK, END_THINK})
        self._in_an_answer = _starts_of(of_turns - {THINK, END_THINK})
        self._stops = tuple(delimiter for delimiter, number in delimiters.ids.items() if number in stop_token_ids)

    def occur_in(self, conversation: Conversation) -> bool:
        texts = [_text_of(turn.message) for turn in conversation.turns]
        return self._any.search(" ".join([*texts, str(conversation.tools or "")])) is not None

    def as_text(self, conversation: Conversation) -> Conversation:
        """An assistant keeps the tokens that do not delimit turns, since it may have to write them."""
        turns = []
        for turn in conversation.turns:
            escape = self._escaped_answer if turn.message["role"] == "assistant" else self._escaped_prompt
            turns.append(Turn(_with_texts_changed(turn.message, escape), turn.learned))
        tools = _with_texts_changed(conversation.tools, self._escaped_prompt)
        return replace(conversation, turns=tuple(turns), tools=tools)

    def typed_in(self, conversation: Conversation) -> list[str]:
        """Those that the model reads as tokens. An assistant may write ordinary tags, such as `<think>`."""
        texts = [(turn.message["role"], _text_of(turn.message)) for turn in conversation.turns]
        found = [
            token
            for role, text in (*texts, ("system", str(conversation.tools or "")))
            for token in self._any.findall(text)
            if role != "assistant" or token in self._special
        ]
        return list(dict.fromkeys(found))

    def kept_apart(self, head: str, tail: str) -> str:
        """The two ends of a text that lost its middle. Together they may not spell a control token."""
        whole = head + tail
        spans = (found.span() for found in self._any.finditer(whole))
        return head + BREAK + tail if any(start < len(head) < end for start, end in spans) else whole

    def _escaped_prompt(self, text: str) -> str:
        return self._in_a_prompt.sub(rf"\g<0>{BREAK}", text)

    def _escaped_answer(self, text: str) -> str:
        """An end token at the very end is meant as one."""
        end = len(text) - next((len(stop) for stop in self._stops if text.endswith(stop)), 0)
        return self._in_an_answer.sub(rf"\g<0>{BREAK}", text[:end]) + text[end:]


class ChatCodec(Codec):
    """For text that may hold a `BREAK`."""

    def ids(self, texts: Sequence[str]) -> list[list[int]]:
        return self._in_parts(texts, super().ids)

    def continuation_ids(self, texts: Sequence[str]) -> list[list[int]]:
        return self._in_parts(texts, super().continuation_ids)

    def unknown(self, part: Part, text: str, ids: Sequence[int]) -> list[Unknown]:
        return super().unknown(part, as_typed(text), ids)

    def _in_parts(self, texts: Sequence[str], encode: Callable[[Sequence[str]], list[list[int]]]) -> list[list[int]]:
        broken = [index for index, text in enumerate(texts) if BREAK in text]
        if not broken:
            return encode(texts)
        ids = encode([text.partition(BREAK)[0] for text in texts])
        for index in broken:
            later = super().continuation_ids(texts[index].split(BREAK)[1:])
            ids[index] = [token for part in (ids[index], *later) for token in part]
        return ids


def as_typed(text: str) -> str:
    return text.replace(BREAK, "")


def _starts_of(tokens: Collection[str]) -> re.Pattern[str]:
    """Matches the first character of each, also where one begins inside another."""
    return re.compile(f"(?={any_of(tokens).pattern}).", re.DOTALL)


def _with_texts_changed(value: object, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, list):
        return [_with_texts_changed(item, change) for item in value]
    if isinstance(value, dict):
        return {_with_texts_changed(key, change): _with_texts_changed(item, change) for key, item in value.items()}
    return value


def _text_of(message: dict[str, Any]) -> str:
    return str(message.get("content") if len(message) == 2 and "content" in message else message)
