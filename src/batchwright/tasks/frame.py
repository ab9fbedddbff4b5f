"""The special tokens that a tokenizer puts around a text or a pair, found by asking it once."""

from collections.abc import Sequence, Sized
from dataclasses import dataclass, replace

from batchwright.errors import BatchwrightError
from batchwright.model_info import ModelInfo
from batchwright.tasks.codec import Codec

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
    def around(cls, codec: Codec, rows: Sequence[Sized]) -> "Frame":
        """For rows of one text each, or of two."""
        return cls.around_pair(codec) if rows and len(rows[0]) == 2 else cls.around_text(codec)

    @classmethod
    def around_text(cls, codec: Codec) -> "Frame":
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
    def around_pair(cls, codec: Codec) -> "Frame":
        framed = codec.tokenizer("a", "b", return_token_type_ids=True)
        first, second = codec.ids(["a", "b"])
        head, rest = _split(framed["input_ids"], first)
        middle, tail = _split(rest, second)
        types = framed["token_type_ids"][len(head)], framed["token_type_ids"][-len(tail) - 1]
        # A causal model's tokenizer runs the two together, or starts the second with another BOS.
        if not middle or (middle == head and not tail):
            middle = codec.continuation_ids(["\n"])[0]
        return cls(codec, head, tail, middle, types)

    def open_ended(self) -> "Frame":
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


def end_token(info: ModelInfo) -> int:
    """The token that ends an answer or a document."""
    configured = getattr(info.config.get_text_config(), "eos_token_id", None)
    configured = configured[0] if isinstance(configured, list) and configured else configured
    for token in (info.tokenizer.eos_token_id, configured, info.tokenizer.sep_token_id):
        if isinstance(token, int):
            return token
    raise BatchwrightError(
        f"{info.name} has no end token, so it cannot learn where to stop.",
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
