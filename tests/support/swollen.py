"""Small files that stand for very large rows or tables. Each maker writes one at the path."""

import gzip
import zipfile

import openpyxl
import pyarrow
import pyarrow.feather
import pyarrow.parquet

_SHEET = "xl/worksheets/sheet1.xml"


def _workbook(path, change):
    """`change(name, content)` rewrites each part of a sound workbook."""
    book = openpyxl.Workbook()
    for row in (["prompt", "completion"], ["PROMPT", "b"], ["c", "d"]):
        book.active.append(row)
    book.save(sound := path.with_name("sound.xlsx"))
    with zipfile.ZipFile(sound) as old, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, change(name, old.read(name)))


def huge_cell(path):
    _workbook(path, lambda _, content: content.replace(b"PROMPT", b"word " * 4_000_000))


def far_row(path):
    _workbook(path, lambda _, content: content.replace(b'<row r="3"', b'<row r="2000000000"'))


def endless_cells(path):
    _workbook(path, lambda _, content: content.replace(b"</row>", b"<c/>" * 3_000_000 + b"</row>", 1))


def endless_styles(path):
    _workbook(path, lambda _, content: content.replace(b"</fonts>", b"<font/>" * 2_000_000 + b"</fonts>"))


def wide_table(path):
    lines = ([f"{letter}{number}" for number in range(40_000)] for letter in "cxyz")
    path.write_text("".join(",".join(cells) + "\n" for cells in lines))


def _equal_rows(count):
    prompts = pyarrow.DictionaryArray.from_arrays([0] * count, ["word " * 200_000])
    return pyarrow.table({"prompt": prompts, "completion": ["b"] * count})


def equal_parquet_rows(path):
    pyarrow.parquet.write_table(_equal_rows(4000), path, compression="zstd", store_schema=False)


def equal_arrow_rows(path):
    pyarrow.feather.write_feather(_equal_rows(4000), path, compression="zstd")


def equal_parquet_items(path):
    items = pyarrow.ListArray.from_arrays([0, 4000], _equal_rows(4000)["prompt"].chunk(0))
    pyarrow.parquet.write_table(pyarrow.table({"text": items}), path, compression="zstd", store_schema=False)


def packed_parquet_block(path):
    table = pyarrow.table({"prompt": ["word " * 200_000] * 80, "completion": ["b"] * 80})
    pyarrow.parquet.write_table(table, path, compression="zstd", use_dictionary=False)


def packed_arrow_block(path):
    table = pyarrow.table({"prompt": ["word " * 200_000] * 80, "completion": ["b"] * 80})
    pyarrow.feather.write_feather(table, path, compression="zstd")


def large_gzipped_rows(path):
    row = gzip.compress(b"word " * 200_000 + b"\tb\n", mtime=0)
    path.write_bytes(gzip.compress(b"prompt\tcompletion\n", mtime=0) + row * 1000)


def endless_quoted_cells(path):
    cells = gzip.compress((b'"' + b"word " * 200 + b'\n",') * 1000, mtime=0)
    path.write_bytes(gzip.compress(b"prompt,completion\n" + b"a,b\n" * 400, mtime=0) + cells * 1000)


def endless_sentence(path):
    path.write_bytes(gzip.compress(b"Rome B-LOC\n" * 100_000, mtime=0) * 100)
