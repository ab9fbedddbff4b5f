"""What must be known of a workbook's XML before openpyxl reads it: that it fits in memory, and its merged cells."""

import posixpath
import re
import zipfile
from collections.abc import Iterator
from xml.etree import ElementTree

from batchwright.data.rows import MOST_CHARACTERS
from batchwright.errors import BatchwrightError

MOST_ROWS = 1_048_576  # Excel's own limit
_MOST_TAGS = 250_000  # in one row, which has at most 16,384 cells
_CHUNK = 1 << 18
_ITEM = re.compile(rb"<(?:\w+:)?(?:row|si|mergeCell|hyperlink)[\s/>]")
_MERGED = re.compile(rb"""mergeCell ref=["']([A-Z]{1,3})(\d{1,7}):[A-Z]{1,3}(\d{1,7})["']""")

Merged = dict[int, list[tuple[str, int]]]
"""By their first row, the column and the last row of cells that span several rows."""


def survey(archive: zipfile.ZipFile, name: str) -> dict[str, Merged]:
    """By sheet title. Sheets stream, so only each row must be small; every other part is held whole."""
    merged = {}
    sheets = dict(_sheet_parts(archive, name))
    for part in archive.infolist():
        if part.filename in sheets:
            title = sheets[part.filename]
            merged[title] = _scan(archive, part, f"{name}, sheet {title!r}")
        elif part.filename.endswith((".xml", ".rels")):
            if "sharedStrings" in part.filename and part.file_size > MOST_CHARACTERS:
                _scan(archive, part, name, most_bytes=2 * MOST_CHARACTERS)
            _refuse_swollen(part, name)
    return merged


def too_many_rows(name: str) -> BatchwrightError:
    cause = f"{name} goes on past row {MOST_ROWS:,}, the last that a sheet can have."
    return BatchwrightError(cause, "Save the rows as CSV, JSONL or Parquet.")


def _refuse_swollen(part: zipfile.ZipInfo, name: str) -> None:
    if part.file_size > 100 * part.compress_size + 2**20:
        cause = f"In {name}, {part.filename} unpacks from {part.compress_size:,} to {part.file_size:,} bytes."
        raise BatchwrightError(f"{cause} It would have to be held in memory whole.", "Save the rows as CSV.")


def _sheet_parts(archive: zipfile.ZipFile, name: str) -> Iterator[tuple[str, str]]:
    trees = []
    for path in ("xl/_rels/workbook.xml.rels", "xl/workbook.xml"):
        _refuse_swollen(archive.getinfo(path), name)
        trees.append(ElementTree.fromstring(archive.read(path)))
    paths = {link.get("Id"): posixpath.join("/xl", link.get("Target", "")).lstrip("/") for link in trees[0]}
    for sheet in trees[1].iterfind("{*}sheets/{*}sheet"):
        link = next((value for key, value in sheet.items() if key.endswith("}id")), None)
        yield paths.get(link, ""), sheet.get("name", "")


def _scan(archive: zipfile.ZipFile, part: zipfile.ZipInfo, name: str, most_bytes: float = float("inf")) -> Merged:
    merged: Merged = {}
    size = tags = items = 0
    tail = b""
    with archive.open(part) as stream:
        while stream.tell() < most_bytes and (chunk := stream.read(_CHUNK)):
            found = len(_ITEM.findall(chunk))
            size, tags = (0, 0) if found else (size + len(chunk), tags + chunk.count(b"<"))
            if size > MOST_CHARACTERS or tags > _MOST_TAGS:
                cause = f"{name}: a row is larger than the limit of {MOST_CHARACTERS:,} characters."
                raise BatchwrightError(cause, "Split it into smaller rows.")
            if (items := items + found) > 3 * MOST_ROWS:
                raise too_many_rows(name)
            for column, first, last in _MERGED.findall(tail + chunk):
                merged.setdefault(int(first), []).append((column.decode(), int(last)))
            tail = chunk[-50:]
    return merged
