"""`batchwright.predict`: a model's answer for each row."""

import glob
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from batchwright.data import names
from batchwright.inference import writing
from batchwright.inference.writing import Line
from batchwright.options.data import DataOptions
from batchwright.options.declare import refuse_unknown
from batchwright.options.inference import InferenceOptions
from batchwright.reports.console import print_notice
from batchwright.training.versions import refuse_old_libraries


def predict(
    model: Any,
    data: Any = None,
    *,
    text: str | Sequence[str] | None = None,
    output: str | Path | None = None,
    overwrite: bool = False,
    tokenizer: Any = None,
    **options: Any,
) -> list[Line] | None:
    """Give each row of `data`, in order, a "prediction". Rows need no target.

    `model` is a run's folder, whose own columns, template and lengths are used, or any other model: a hub name, a
    folder, or a loaded model with its `tokenizer`. In place of `data`, `text` is one input (or one for each field of
    it). Returns the rows; with `output`, they are streamed to that file instead. The options are the command line's,
    with underscores.
    """
    refuse_unknown(options, [DataOptions, InferenceOptions], ("text", "output", "overwrite", "tokenizer"))
    if output is not None:
        writing.check_output(Path(output), _files_of(data), overwrite=overwrite)
    lines = stream(model, data, text, tokenizer, options)
    if output is None:
        return list(lines)
    writing.write_file(Path(output), lines, lines.columns)
    print_notice(f"Wrote {output}.")
    return None


def stream(model: Any, data: Any, text: str | Sequence[str] | None, tokenizer: Any, options: dict[str, Any]) -> Any:
    refuse_old_libraries()  # before the imports that old libraries would break
    from batchwright.api.predictions import Predictions

    return Predictions(model, data, text, tokenizer, options)


def _files_of(data: Any) -> Iterator[Path]:
    """Every file that DATA may stand for. In a folder, an earlier output is not among them."""
    if not isinstance(data, str | Path):
        return
    path = Path(data)
    if path.is_dir():
        files = [file for file in path.rglob("*") if file.is_file()]
        in_splits = [file for file in files if names.split_in(file.relative_to(path).as_posix())]
        yield from in_splits or files
    else:
        yield from [path] if path.exists() else map(Path, glob.glob(str(data), recursive=True))  # noqa: PTH207
