"""The answers to a question, as stretches of its passage."""

from typing import Any

from batchwright.data import names
from batchwright.data.values import BadValue, as_label, as_number, is_blank, shown, unpacked

STARTS = ("answer_start", "answer_starts", "start", "start_char")
LEFT_BLANK = (("", 0),)
"""The spans of a row that neither gives an answer nor says that there is none."""


def read_spans(value: Any, starts: Any, passage: str) -> tuple[tuple[str, int], ...]:
    """`value` is SQuAD's list of objects, the hub's object of lists, or texts whose `starts` are another column's.

    A row has no answer where its list is empty, or where a blank text starts at -1.
    """
    listed = _listed(unpacked(value), unpacked(starts))
    if listed and all(is_blank(text) and str(start).strip() not in ("-1", "-1.0") for text, start in listed):
        return LEFT_BLANK
    found = []
    for text, start in listed:
        if is_blank(text):
            continue
        text = text if isinstance(text, str) else as_label(text)
        start = passage.find(text) if is_blank(start) else int(as_number(start, None))
        if start < 0 or not passage.startswith(text, start):
            raise _disagreement(text, start, passage)
        found.append((text.strip(), start + len(text) - len(text.lstrip())))
    return tuple(found)


def _listed(value: Any, starts: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, dict):
        if (text := names.find(value, "text", "answer")) is None:
            raise BadValue(f"the answer has no text: {shown(value)}", 'Write {"text": …, "answer_start": …}.')
        return _listed(value[text], value.get(names.find(value, *STARTS)))
    if not isinstance(value, list):
        return [(value, starts[0] if isinstance(starts, list) and starts else starts)]
    starts = starts if isinstance(starts, list) else [starts, *[None] * len(value)][: len(value)]
    if len(starts) != len(value):
        raise BadValue(f"there are {len(value)} answers but {len(starts)} offsets", "Give each answer its own.")
    return [pair for item, start in zip(value, starts, strict=True) for pair in _listed(item, start)]


def _disagreement(text: str, start: int, passage: str) -> BadValue:
    if (true_start := passage.find(text)) < 0:
        cure = "Copy it from the passage, or use a model that writes its answers."
        return BadValue(f"the passage does not hold the answer {shown(text)}", cure)
    there = passage[start : start + len(text)]
    return BadValue(
        f"the answer is {shown(text)}, but at character {start} the passage has {shown(there)}",
        f"Count characters from 0. The answer first stands at {true_start}.",
    )
