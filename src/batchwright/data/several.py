"""Whether DATA is one source of rows, or several."""

import os
import re
from typing import Any

from batchwright.data.values import Cell
from batchwright.writing import expand_home

_HUB_NAME_OR_GLOB = re.compile(r"[\w.-]+/[\w.-]+|\S*\*\S*\.\w+")


class Several(tuple[Any, ...]):
    """DATA that the command line or a config file lists, where a list is never rows."""


def each_source(data: object) -> list[object]:
    """In Python, a list is several DATA if it holds paths, tables or lists of dicts. Any other list is rows."""
    if isinstance(data, Several):
        return list(data)
    if not isinstance(data, list | tuple) or not data:
        return [data]
    names_a_file = isinstance(data[0], str | os.PathLike) and os.path.isfile(expand_home(data[0]))  # noqa: PTH113
    return list(data) if names_a_file or all(map(_is_source, data)) else [data]


def _is_source(item: Cell) -> bool:
    if isinstance(item, list):  # a conversation is a list of dicts too
        return bool(item) and isinstance(item[0], dict) and not item[0].keys() & {"role", "from", "content"}
    if isinstance(item, str):
        return bool(_HUB_NAME_OR_GLOB.fullmatch(item)) or os.path.exists(expand_home(item))  # noqa: PTH110
    return isinstance(item, os.PathLike) or hasattr(item, "columns") or hasattr(item, "column_names")
