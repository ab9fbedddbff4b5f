"""Rows whose reasoning would be learned wrongly, or not at all."""

from batchwright.data.conversations import END_THINK, reasoning_of
from batchwright.data.records import Record
from batchwright.data.rows import BadRow
from batchwright.encoding.chat.omissions import REASONING_LOST
from batchwright.encoding.encoder import Encoded


def spoilt_trace(record: Record, encoded: Encoded) -> BadRow | None:
    if REASONING_LOST in encoded.warnings:
        return BadRow(
            record.place,
            "an assistant's turn has a reasoning field, and the chat template has no place for it",
            "Pass --reasoning inline to learn it as <think>…</think> before the answer, or --reasoning drop.",
        )
    lost = [cut for cut in encoded.cuts if cut.part == "answer"]
    if not lost:
        return None
    ends = [END_THINK, *_answers_after_reasoning(record)]
    for cut in lost:
        if any(end in cut.text for end in ends):
            return BadRow(
                record.place,
                "the length limit cuts the reasoning before its answer, so the model would learn never to give one",
                f"Raise --max-length, and --max-target-length if it is set, by {cut.tokens:,} or more.",
            )
    return None


def _answers_after_reasoning(record: Record) -> list[str]:
    """Not every template ends reasoning with a tag that is known here."""
    messages = [turn.message for each in record.conversations for turn in each.turns if turn.learned]
    return [each["content"].strip() for each in messages if reasoning_of(each) and each["content"].strip()]
