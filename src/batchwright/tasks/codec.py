"""Text to token ids, a batch at a time and with no special tokens added.

Calls go straight to the Rust tokenizer, which skips transformers' per-row Python and, unless offsets are asked for,
the tracking of offsets. A tokenizer written in Python works too, more slowly and with estimated offsets.
"""

import json
import unicodedata
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

from batchwright.tasks.base import Part, Unknown
from batchwright.tasks.word_cache import Encode, WordCache, splits_at_spaces

Offsets = list[tuple[int, int]]

_USUAL = b"\n" + bytes(range(ord(" "), ord("~") + 1))


class Codec:
    def __init__(self, tokenizer: Any, *, target: bool = False) -> None:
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
        encodings = _unlimited(self._backend).encode_batch(list(texts), add_special_tokens=False)
        return [(encoding.ids, encoding.offsets) for encoding in encodings]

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
        return _encoder(self._backend)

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
        return _encoder(edited) if _fast_ids(edited, [" a b"]) == self.ids(["a b"]) else self._encode


def _encoder(backend: Any) -> Encode:
    encode = partial(_fast_ids, backend)
    return WordCache(encode) if splits_at_spaces(backend) else encode


def _fast_ids(backend: Any, texts: Sequence[str]) -> list[list[int]]:
    encodings = _unlimited(backend).encode_batch_fast(list(texts), add_special_tokens=False)
    return [encoding.ids for encoding in encodings]


def _unlimited(backend: Any) -> Any:
    """A saved file or an earlier call may have left these on. transformers sets them anew on each of its calls."""
    backend.no_truncation()
    backend.no_padding()
    return backend


def _without_leading_space(stage: dict[str, Any] | None) -> dict[str, Any] | None:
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
