"""Text to token ids, a batch at a time, and the frame of special tokens that a tokenizer puts around them.

Calls go straight to the Rust tokenizer, which skips transformers' per-row Python and, unless offsets are asked for,
the tracking of offsets. A tokenizer written in Python works too, more slowly and with estimated offsets.
"""

from __future__ import annotations

import json
import unicodedata
from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from batchwright.encoding.encoder import Part, Unknown
from batchwright.encoding.long_texts import LONG_TEXT, in_slices
from batchwright.errors import BatchwrightError
from batchwright.model.files.source import ModelSource

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Encode = Callable[[Sequence[str]], list[list[int]]]
Offsets = Sequence[tuple[int, int]]

_USUAL = b"\n" + bytes(range(ord(" "), ord("~") + 1))
_TEXTS_A_CALL = 512  # the tokenizer's results are large, and few enough of them stay in the processor's cache


class Codec:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, *, target: bool = False) -> None:
        """`target`: encode a seq2seq model's answers, which may have a vocabulary of their own."""
        self.tokenizer = tokenizer
        self.argument = "text_target" if target else "text"
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        unknown = tokenizer.unk_token_id
        # Byte-level tokenizers never need an unknown token, and name their end token as one.
        self._unknown_id = None if unknown in (tokenizer.eos_token_id, tokenizer.bos_token_id) else unknown
        self._lost: dict[str, bool] = {}

    def ids(self, texts: Sequence[str]) -> list[list[int]]:
        if self._backend is not None:
            return self._encode(texts)
        batch = {self.argument: list(texts)}
        return self.tokenizer(**batch, add_special_tokens=False, verbose=False)["input_ids"] if texts else []

    def continuation_ids(self, texts: Sequence[str]) -> list[list[int]]:
        """For text that follows other text: without the space that SentencePiece puts at a start."""
        if self._backend is not None:
            return self._encode_continuation(texts)
        anchor, *anchored = self.ids(["\n", *("\n" + text for text in texts)])
        return [
            ids[len(anchor) :] if ids[: len(anchor)] == anchor else self.ids([text])[0]
            for text, ids in zip(texts, anchored, strict=True)
        ]

    def spans(self, texts: Sequence[str]) -> list[tuple[list[int], Offsets]]:
        """Ids, and the characters that each token covers."""
        if self._backend is None:
            return [(ids, _even_offsets(len(text), len(ids))) for text, ids in zip(texts, self.ids(texts), strict=True)]
        backend = _unlimited(self._backend)
        encodings = backend.encode_batch(_without_long_ones(texts), add_special_tokens=False)
        return [
            in_slices(backend, text) if len(text) > LONG_TEXT else (encoding.ids, encoding.offsets)
            for text, encoding in zip(texts, encodings, strict=True)
        ]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def unknown(self, part: Part, text: str, ids: Sequence[int]) -> list[Unknown]:
        """The characters of `text` that `ids` do not hold. None is named where a whole word was unknown."""
        if self._unknown_id is not None and self._unknown_id in ids:
            typed = text.count(self.tokenizer.unk_token)
            if ids.count(self._unknown_id) > typed:
                return [Unknown(part, self._lost_among(text.replace(self.tokenizer.unk_token, "")))]
        elif self.is_exact and (odd := _unusual(text)) and (dropped := self._lost_among(odd)):
            # A byte-level vocabulary that lacks some bytes drops them without a trace.
            return [Unknown(part, dropped)]
        return []

    @cached_property
    def is_exact(self) -> bool:
        """Whether case and white space survive encoding."""
        sample = "A  b\nc"
        return self.decode(self.ids([sample])[0]).strip() == sample

    def _lost_among(self, text: str) -> str:
        characters = set(text)
        for character in characters.difference(self._lost):
            (ids,) = self.ids([character])
            self._lost[character] = self._unknown_id in ids or (
                self.is_exact and _plain(self.decode(ids)) != _plain(character)
            )
        return "".join(sorted(character for character in characters if self._lost[character]))

    @cached_property
    def _encode(self) -> Encode:
        return partial(_fast_ids, self._backend)

    @cached_property
    def _encode_continuation(self) -> Encode:
        from tokenizers import Tokenizer

        assert self._backend is not None
        if not self.tokenizer.convert_ids_to_tokens(self.ids(["a"])[0][0]).startswith(("▁", "Ġ")):
            return self._encode
        description = json.loads(self._backend.to_str())
        for stage in ("normalizer", "pre_tokenizer"):
            description[stage] = _without_leading_space(description[stage])
        edited = Tokenizer.from_str(json.dumps(description))
        # A tokenizer that throws white space away marks every word's start itself, and must go on doing so.
        return partial(_fast_ids, edited) if _fast_ids(edited, [" a b"]) == self.ids(["a b"]) else self._encode


def _fast_ids(backend: object, texts: Sequence[str]) -> list[list[int]]:
    encode = partial(_unlimited(backend).encode_batch_fast, add_special_tokens=False)
    if max(map(len, texts), default=0) > LONG_TEXT:
        short = zip(texts, _fast_ids(backend, _without_long_ones(texts)), strict=True)
        return [in_slices(backend, text)[0] if len(text) > LONG_TEXT else ids for text, ids in short]
    slices = (list(texts[start : start + _TEXTS_A_CALL]) for start in range(0, len(texts), _TEXTS_A_CALL))
    return [encoding.ids for some in slices for encoding in encode(some)]


def _without_long_ones(texts: Sequence[str]) -> list[str]:
    return ["" if len(text) > LONG_TEXT else text for text in texts]


def _unlimited(backend: Any) -> Any:
    """A saved file or an earlier call may have left these on. transformers sets them anew on each of its calls."""
    backend.no_truncation()
    backend.no_padding()
    return backend


def _without_leading_space(stage: dict[str, Any] | None) -> dict[str, object] | None:
    if stage is None or stage["type"] == "Prepend":
        return None
    if stage["type"] == "Sequence":
        key = "normalizers" if "normalizers" in stage else "pretokenizers"
        return stage | {key: [step for step in map(_without_leading_space, stage[key]) if step]}
    if stage["type"] == "Metaspace":
        return stage | {"prepend_scheme": "never"}
    return stage | {"add_prefix_space": False} if "add_prefix_space" in stage else stage


def _even_offsets(characters: int, tokens: int) -> Offsets:
    return [(characters * i // tokens, characters * (i + 1) // tokens) for i in range(tokens)]


def _unusual(text: str) -> str:
    """What is not plain ASCII."""
    return text.encode().translate(None, _USUAL).decode()


def _plain(text: str) -> str:
    return unicodedata.normalize("NFKC", text).strip()


# How far from an end, in tokens of white space, a typed special token still counts as standing at that end.
_REACH = 4


@dataclass(frozen=True)
class Frame:
    codec: Codec
    head: list[int]
    tail: list[int]
    middle: list[int]
    types: tuple[int, int] = (0, 0)
    """The token type of a pair's first and second half."""

    @classmethod
    def around(cls, codec: Codec, rows: Sequence[Sized]) -> Frame:
        """For rows of one text each, or of two."""
        return cls.around_pair(codec) if rows and len(rows[0]) == 2 else cls.around_text(codec)

    @classmethod
    def around_text(cls, codec: Codec) -> Frame:
        try:
            framed = codec.tokenizer(**{codec.argument: "a"})["input_ids"]
        except (TypeError, ValueError, KeyError) as error:
            raise BatchwrightError(
                f"The tokenizer cannot encode a plain text: {error}",
                "A multilingual one needs its languages: load it with src_lang= and tgt_lang=, and save it again.",
            ) from error
        head, tail = _split(framed, codec.ids(["a"])[0])
        return cls(codec, head, tail, [])

    @classmethod
    def around_pair(cls, codec: Codec) -> Frame:
        framed = codec.tokenizer("a", "b", return_token_type_ids=True)
        first, second = codec.ids(["a", "b"])
        head, rest = _split(framed["input_ids"], first)
        middle, tail = _split(rest, second)
        types = framed["token_type_ids"][len(head)], framed["token_type_ids"][-len(tail) - 1]
        # A causal model's tokenizer runs the two together, or starts the second with another BOS.
        if not middle or (middle == head and not tail):
            middle = codec.continuation_ids(["\n"])[0]
        return cls(codec, head, tail, middle, types)

    def open_ended(self) -> Frame:
        """For a causal model's prompt, which its answer follows."""
        return replace(self, tail=[])

    def wrap(self, bodies: Sequence[list[int]]) -> list[int]:
        if len(bodies) == 1:
            return self.head + self.bare(bodies[0]) + self.tail
        return self.head + self.bare(bodies[0]) + self.middle + self.bare(bodies[1]) + self.tail

    def start_of(self, bodies: Sequence[list[int]], side: int) -> int:
        """The index at which `wrap` puts the first (0) or second (1) text."""
        return len(self.head) + side * (len(self.bare(bodies[0])) + len(self.middle))

    def token_types(self, bodies: Sequence[list[int]], length: int) -> list[int]:
        first = self.start_of(bodies, 1)
        return [self.types[0]] * first + [self.types[1]] * (length - first)

    def bare(self, body: list[int]) -> list[int]:
        """Without the frame's own tokens, where the user typed them at an end."""
        for token in self.head:
            body = self.without_leading(token, body)
        for token in reversed(self.tail):
            body = self.without_trailing(token, body)
        if not self.head and len(body) > 1 and body[0] == body[1] == self.codec.tokenizer.bos_token_id:
            return [body[0], *self.without_leading(body[0], body)]
        return body

    def without_leading(self, token: int, body: list[int]) -> list[int]:
        while token in body[:_REACH] and self._is_blank(body[: body.index(token)]):
            body = body[body.index(token) + 1 :]
        return body

    def without_trailing(self, token: int, body: list[int]) -> list[int]:
        return self.without_leading(token, body[::-1])[::-1] if token in body[-_REACH:] else body

    def _is_blank(self, ids: list[int]) -> bool:
        return not ids or not self.codec.decode(ids).strip()


def end_token(source: ModelSource) -> int:
    """The token that ends an answer or a document."""
    configured = getattr(source.config.get_text_config(), "eos_token_id", None)
    configured = configured[0] if isinstance(configured, list) and configured else configured
    for token in (source.tokenizer.eos_token_id, configured, source.tokenizer.sep_token_id):
        if isinstance(token, int):
            return token
    raise BatchwrightError(
        f"{source.name} has no end token, so it cannot learn where to stop.",
        "Set tokenizer.eos_token to one of its tokens, and save the tokenizer beside the model.",
    )


def _split(ids: list[int], body: list[int]) -> tuple[list[int], list[int]]:
    """What comes before and after `body`."""
    for start in range(len(ids) - len(body) + 1):
        if ids[start : start + len(body)] == body:
            return ids[:start], ids[start + len(body) :]
    raise BatchwrightError(
        "The tokenizer changes a text's own tokens when it adds its special ones, which is not supported.",
        "Choose a model with an ordinary tokenizer.",
    )
