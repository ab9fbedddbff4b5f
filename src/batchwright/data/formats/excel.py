"""Excel workbooks. Cells become the text that was typed: 007 formatted as 000 is "007", and a date is ISO."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any

from batchwright.data import names
from batchwright.data.files import DataFile
from batchwright.data.formats.grid import LINES_TO_JUDGE, Grid, Line, find_grid, known_names
from batchwright.data.rows import UNSPLIT, Parts, Rows, Table
from batchwright.errors import BatchwrightError, require


def recognises(file: DataFile) -> bool:
    if not file.magic.startswith(b"PK\x03\x04"):
        return False
    try:
        with file.binary() as stream, zipfile.ZipFile(stream) as archive:
            return "xl/workbook.xml" in archive.namelist()
    except zipfile.BadZipFile as error:
        raise _damaged(file, error) from error


def read(file: DataFile) -> Parts:
    with _workbook(file) as workbook:
        wanted = file.reading.subset
        shown = [sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible" or wanted]
        starts = {sheet.title: list(islice(_lines(sheet), LINES_TO_JUDGE)) for sheet in shown}
    grids = {title: find_grid(lines, f"{file.name}, sheet {title!r}", file.reading) for title, lines in starts.items()}
    grids = {title: grid for title, grid in grids.items() if grid.columns}
    if not grids:
        raise BatchwrightError(f"{file.name} is empty.", "Give data with at least one row.")
    chosen = _choose_sheets(file, grids)
    left = ", ".join(repr(title) for title in grids if title not in chosen.values())
    notices = (f"{file.name}: these sheets are not read: {left}. --subset chooses one.",) if left and not wanted else ()
    return {split: _table(file, title, grids[title], notices) for split, title in chosen.items()}


def _choose_sheets(file: DataFile, grids: dict[str, Grid]) -> dict[str, str]:
    """Sheet titles by split."""
    cure = "Pass one of: " + ", ".join(f'--subset "{title}"' for title in grids)
    if file.reading.subset is not None:
        if (title := names.find(grids, file.reading.subset)) is None:
            raise BatchwrightError(f"{file.name} has no sheet {file.reading.subset!r} with rows.", cure)
        return {UNSPLIT: title}
    splits = [(split, title) for title in grids if (split := names.split_in(title))]
    if "train" in dict(splits) and len(dict(splits)) == len(splits):
        return dict(splits)
    likely = [title for title, grid in grids.items() if known_names(list(grid.columns), file.reading)]
    likely = likely or [title for title, grid in grids.items() if len(grid.columns) > 1] or list(grids)
    if len(likely) > 1:
        raise BatchwrightError(f"{file.name} has several sheets with rows.", cure)
    return {UNSPLIT: likely[0]}


def _table(file: DataFile, title: str, grid: Grid, notices: tuple[str, ...]) -> Table:
    return Table(
        name=file.name,
        read=partial(_rows, file, title, grid),
        digest=file.digest,
        reading=(title, grid.columns, grid.first_line),
        notices=notices + grid.notices,
        header=grid.columns,
        headerless=grid.header_cells is None,
    )


def _rows(file: DataFile, title: str, grid: Grid) -> Rows:
    with _workbook(file) as workbook:
        width = len(grid.columns)
        lines = ((number, cells + [""] * (width - len(cells))) for number, cells in _lines(workbook[title]))
        # A note beside the table shifts no cell, as a stray comma in a CSV file would.
        yield from grid.rows(
            ((number, cells[:width]) for number, cells in lines), f"{file.name}, sheet {title!r}", "row"
        )


@contextmanager
def _workbook(file: DataFile) -> Iterator[Any]:
    openpyxl = require("openpyxl", package="openpyxl", purpose="Reading an Excel workbook")
    with file.binary() as stream:
        try:
            with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which we do not use
                workbook = openpyxl.load_workbook(stream, read_only=True, data_only=True)
            yield workbook
        except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError) as error:
            raise _damaged(file, error) from error


def _damaged(file: DataFile, error: Exception) -> BatchwrightError:
    return BatchwrightError(f"{file.name} is a damaged workbook or zip archive: {error}.", "Save or download it again.")


def _lines(sheet: Any) -> Iterator[Line]:
    sheet.reset_dimensions()  # some programs state a wrong size
    for number, cells in enumerate(sheet.iter_rows(), 1):
        yield number, [_typed(cell) for cell in cells]


def _typed(cell: Any) -> str:
    value = cell.value
    if value is None or cell.data_type == "e":  # a formula's error, such as #REF!, is no value
        return ""
    if isinstance(value, str):
        return value.replace("_x000D_", "\r").replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if not isinstance(value, int | float):
        return str(value)
    text = str(value) if isinstance(value, int) else f"{value:.15g}"  # all the digits that Excel keeps
    if zeros := re.fullmatch(r"0+(?:\.(0+))?", cell.number_format or ""):
        padded = f"{value:0{len(zeros[0])}.{len(zeros[1] or '')}f}"
        return padded if float(padded) == float(text) else text
    return text
