"""An answer's tokens, for causal and seq2seq models alike."""

from dataclasses import dataclass

from batchwright.data.records import Record, joined
from batchwright.data.rows import BadRow
from batchwright.tasks.base import Cut, TaskSettings
from batchwright.tasks.codec import Codec

_BROKEN_CHARACTER = "\ufffd"
_MOST_BYTES_IN_A_CHARACTER = 4

END_INSIDE = "The answer holds the end token before its end, so the model learns to stop there."


@dataclass(slots=True)
class Answer:
    """`ids` ends with the end token."""

    ids: list[int]
    end_length: int = 1

    def within(self, limit: int | None, codec: Codec, *, start: int = 0) -> tuple[list[int], list[Cut]]:
        """A cut answer has no end token, or the model would learn to stop in mid-sentence."""
        if limit is None or len(self.ids) <= limit:
            return self.ids, []
        body = self.ids[: -self.end_length]
        kept = _whole_characters(body, min(limit, len(body)), codec)
        shown = codec.decode(body[:kept])
        return body[:kept], [Cut("answer", codec.decode(body)[len(shown) :], len(self.ids) - kept, start + kept)]


def prompt_limit(length: int, limit: int, settings: TaskSettings, hard_limit: int | None) -> int:
    """How much of a causal prompt to feed when its answer is unknown.

    A prompt that training could have kept whole stays whole, if the model has positions left for an answer.
    """
    room = settings.longest_answer or settings.max_target_length or limit // 4
    room = max(1, min(room, limit // 2))
    if length < limit and (hard_limit is None or length + room <= hard_limit):
        return length
    return limit - room


def reference(record: Record) -> str | None:
    return None if record.answer is None else joined(record.answer)


def no_tokens(record: Record, part: str) -> BadRow:
    text = record.answer if part == "answer" else next(iter(record.inputs), None)
    column = next((piece.column for piece in text or () if piece.column), None)
    return BadRow(record.place, f"the {part} holds no text that the tokenizer keeps", "Fill it in.", column)


def _whole_characters(ids: list[int], count: int, codec: Codec) -> int:
    """The largest number of tokens, up to `count`, that does not end inside a character."""
    for kept in range(count, max(count - _MOST_BYTES_IN_A_CHARACTER, 0), -1):
        if not codec.decode(ids[:kept]).endswith(_BROKEN_CHARACTER):
            return kept
    return count
