"""An example as text again, with what is learned, what is only context, and what was cut told apart."""

from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from typing import Any, Literal

from batchwright.example import IGNORE, Example, Objective
from batchwright.tasks.base import Cut
from batchwright.tasks.codec import Codec

Kind = Literal["context", "learned", "cut"]
Segment = tuple[Kind, str]

_ARROW: Segment = ("context", "\n→ ")
# Decoded after a few of the tokens before it, a stretch keeps its leading space.
_LEAD_IN = 4


def mark(
    example: Example, cuts: Sequence[Cut], objective: Objective, tokenizer: Any, labels: Sequence[str] = ()
) -> list[Segment]:
    """`cuts` are this example's own. A target that is not part of the sequence follows an arrow."""
    segments = _segments(example, cuts, objective, Codec(tokenizer), labels)
    runs = groupby((segment for segment in segments if segment[1]), key=lambda segment: segment[0])
    return [(kind, "".join(text for _, text in run)) for kind, run in runs]


def _segments(
    example: Example, cuts: Sequence[Cut], objective: Objective, codec: Codec, names: Sequence[str]
) -> Iterator[Segment]:
    ids, target = example.input_ids, example.labels
    nothing = [False] * len(ids)
    if objective in ("classify", "multilabel", "regress"):
        yield from (*_stretches(ids, nothing, cuts, codec), _ARROW, ("learned", _verdict(example, objective, names)))
        return
    assert isinstance(target, list)
    wanted = [int(label) for label in target]
    if objective == "causal":
        yield from _stretches(ids, [label != IGNORE for label in wanted], cuts, codec)
    elif objective == "seq2seq":
        yield from (*_stretches(ids, nothing, [cut for cut in cuts if cut.part != "answer"], codec), _ARROW)
        yield from _stretches(wanted, [True] * len(wanted), [cut for cut in cuts if cut.part == "answer"], codec)
    else:
        asked = {position: label for position, label in enumerate(wanted) if label != IGNORE}
        if objective == "masked":
            notes = {position + 1: f"({codec.decode([label]).strip()})" for position, label in asked.items()}
        else:
            notes = {position: f" {names[label]}:" for position, label in asked.items()}
        yield from _stretches(ids, nothing, cuts, codec, notes)


def _stretches(
    ids: list[int], learned: list[bool], cuts: Sequence[Cut], codec: Codec, notes: dict[int, str] | None = None
) -> Iterator[Segment]:
    """`notes` are learned text to show before a position."""
    notes = notes or {}
    gaps = [(min(cut.at, len(ids)), cut.text) for cut in cuts]
    changes = (position for position in range(1, len(ids)) if learned[position] != learned[position - 1])
    edges = sorted({0, len(ids), *changes, *notes, *(at for at, _ in gaps)})
    for start, end in pairwise([*edges, len(ids)]):
        yield from (("cut", text) for at, text in gaps if at == start)
        yield "learned", notes.get(start, "")
        if start < end:
            lead_in = ids[max(0, start - _LEAD_IN) : start]
            before, both = codec.decode(lead_in), codec.decode(lead_in + ids[start:end])
            text = both[len(before) :] if both.startswith(before) else codec.decode(ids[start:end])
            yield "learned" if learned[start] else "context", text


def _verdict(example: Example, objective: Objective, names: Sequence[str]) -> str:
    if isinstance(example.labels, list):
        return ", ".join(name for name, present in zip(names, example.labels, strict=True) if present) or "(no label)"
    return names[int(example.labels)] if objective == "classify" else str(example.labels)
