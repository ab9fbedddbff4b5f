"""How large and how deep a row may be. Far above real data, so only a wrong file meets them."""

from typing import Any

from batchwright.data.rows import BadRow, Place

MOST_CHARACTERS = 16_000_000
MOST_LEVELS = 100


def too_large(place: Place) -> BadRow:
    cure = "Split it into smaller rows, or look for a lost line break, bracket or closing quote."
    return BadRow(place, f"the row is larger than the limit of {MOST_CHARACTERS:,} characters", cure)


def too_deep(place: Place) -> BadRow:
    return BadRow(place, f"the row is nested deeper than the limit of {MOST_LEVELS} levels", "Flatten it.")


def beyond_limits(value: Any, place: Place) -> BadRow | None:
    level, size = [value], 0
    for _ in range(MOST_LEVELS + 1):
        below: list[Any] = []
        for item in level:
            if isinstance(item, str):
                size += len(item)
            elif isinstance(item, dict | list | tuple):
                size += len(item)
                below += item.values() if isinstance(item, dict) else item
            if size > MOST_CHARACTERS:
                return too_large(place)
        if not below:
            return None
        level = below
    return too_deep(place)
