"""The files that a command reads, none of which it may replace."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from batchwright.data import names
from batchwright.data.several import each_source
from batchwright.run_files import STEP_LOG, written_by_a_run
from batchwright.writing import expand_home

if TYPE_CHECKING:
    from batchwright.model_types import ModelOrName

_OF_A_MODEL = (
    "*config.json",
    "*token*",
    "*vocab*",
    "merges.txt",
    "*.safetensors*",
    "*.bin*",
    "*.model",
    "*.jinja",
    "*.py",
    "batchwright*.json",
    STEP_LOG,
)


def data_files(*sources: object) -> Iterator[Path]:
    """Every file that each DATA, or another option's value, may stand for."""
    for source in chain.from_iterable(map(each_source, sources)):
        if not isinstance(source, str | Path):
            continue
        path = Path(expand_home(source))
        if not os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises for a name that is too long
            yield from [path] if os.path.lexists(path) else map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207
            continue
        by_a_run = written_by_a_run(path)
        files = [file for file in path.rglob("*") if file.is_file() and file.relative_to(path).parts[0] not in by_a_run]
        # Beside named splits, an earlier output is not data.
        yield from [file for file in files if names.split_in(file.relative_to(path).as_posix())] or files


def model_files(model: ModelOrName) -> list[Path]:
    """Those of a model's folder, and of an adapter's base. Pages or predictions beside them are not among them."""
    if not (isinstance(model, str | Path) and os.path.isdir(expand_home(model))):  # noqa: PTH112
        return []
    model = expand_home(model)
    from batchwright.model.files.adapter import Adapter

    folders = [Path(model)]
    adapter = Adapter.at(str(model))
    if adapter and adapter.base:
        folders.append(Path(adapter.base))
    return [file for folder in folders for pattern in _OF_A_MODEL for file in folder.glob(pattern)]
