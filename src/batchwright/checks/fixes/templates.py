"""Find a script's templates: match its texts to the rows that it read, and put the columns' names for their values."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

_TEXTS_MATCHED = 6
_ITEMS_REACHED = 8
Fields = dict[str, Any]
Parts = tuple[str, ...]
"""A template: its own words, and paths of columns."""


class _ColumnPath(str):
    """A column's path, among a template's own words."""


def flattened(value: object, path: str = "") -> Iterator[tuple[str, object]]:
    """Every value in a row, by its dotted path."""
    if not isinstance(value, dict):
        yield path, value
    if isinstance(value, dict | list):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value[:_ITEMS_REACHED]):
            yield from flattened(part, f"{path}.{key}" if path else str(key))


def template_of(texts: Sequence[str], rows: list[Fields], specials: Sequence[str]) -> Parts | None:
    """The one that explains most of a few texts."""
    votes: Counter[Parts] = Counter()
    texts = list(dict.fromkeys(texts))[:_TEXTS_MATCHED]
    for text in texts:
        for special in specials:
            text = text.removeprefix(special).removesuffix(special)
        held = ({name: v for name, v in row.items() if isinstance(v, str) and v and v in text} for row in rows)
        values = max(held, key=lambda found: sum(map(len, found.values())))
        votes.update([_split(text, values)] if values else [])
    best, count = votes.most_common(1)[0] if votes else ((), 0)
    return best if count >= 2 and count > len(texts) / 2 else None


def _split(text: str, values: dict[str, str]) -> Parts:
    if not (inside := [name for name, value in values.items() if value in text]):
        return (text,) if text else ()
    name = max(inside, key=lambda name: len(values[name]))
    before, _, after = text.partition(values[name])
    others = {other: value for other, value in values.items() if other != name}
    return (*_split(before, others), _ColumnPath(name), *_split(after, others))


def paths_in(template: Parts) -> list[str]:
    return [part for part in template if isinstance(part, _ColumnPath)]


def opens(short: Parts, long: Parts) -> bool:
    own = paths_in(short)
    other = paths_in(long)
    return len(own) < len(other) and other[: len(own)] == own


def cut_before_last_column(template: Parts) -> tuple[Parts, Parts]:
    last = max(index for index, part in enumerate(template) if isinstance(part, _ColumnPath))
    return template[:last], template[last:]


def filled(template: Parts, row: Fields) -> str:
    return "".join(str(row.get(part)) if isinstance(part, _ColumnPath) else part for part in template)


def spelt(template: Parts) -> str:
    """As `--input` and `--target` take it."""
    if len(template) == 1:
        return str(template[0])
    escapes = str.maketrans({"\\": "\\\\", "\n": "\\n", "\t": "\\t", "{": "{{", "}": "}}"})
    return "".join(f"{{{part}}}" if isinstance(part, _ColumnPath) else part.translate(escapes) for part in template)
