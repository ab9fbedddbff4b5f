"""Any table, written in any supported form, reads back the same."""

import bz2
import csv
import gzip
import io
import json
import lzma

import openpyxl
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchwright.data.formats import json_scanner
from batchwright.errors import BatchwrightError
from support.reading import table, values, write

TRAPS = [
    "01234",
    "NA",
    "None",
    "1.50",
    "2024-01-02",
    "{x}",
    '"',
    '"a" b',
    "a,b",
    "a;b",
    "a\tb",
    "a\nb",
    " a ",
    "\\",
    "é€",
]
CELLS = st.sampled_from(TRAPS) | st.text("ab ,;|\t\n\"'\\{}[]#=1é€", max_size=12)
WIDE_CELLS = CELLS | st.text(st.characters(exclude_categories=["Cs", "Cc"], exclude_characters="\ufeff"), max_size=8)
HEADERS = [("prompt", "completion"), ("id", "text", "label"), ("Question", "Answer", "Notes", "when")]


def tables(cells):
    def with_header(header):
        row = st.fixed_dictionaries(dict.fromkeys(header, cells))
        return st.lists(row.filter(lambda cells: any(map(str.strip, cells.values()))), min_size=1, max_size=6)

    return st.sampled_from(HEADERS).flatmap(with_header)


def delimited(rows, **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def saved(save):
    def form(rows):
        content = io.BytesIO()
        save(rows, content)
        return content.getvalue()

    return form


def workbook(rows, file):
    book = openpyxl.Workbook()
    for cells in (list(rows[0]), *([row[name] for name in rows[0]] for row in rows)):
        book.active.append(cells)
    for row in book.active.iter_rows():
        for cell in row:
            cell.data_type = "s"  # or a leading = would make a formula
    book.save(file)


TEXT_FORMS = {
    "jsonl": lines,
    "array": lambda rows: json.dumps(rows, indent=2),
    "one line": json.dumps,
    "wrapped": lambda rows: json.dumps({"version": 1, "data": rows, "note": "x"}, indent=1),
    "objects in a row": lambda rows: "\n".join(json.dumps(row, indent=2) for row in rows),
    "by columns": lambda rows: json.dumps({name: {i: row[name] for i, row in enumerate(rows)} for name in rows[0]}),
    "csv": lambda rows: delimited(rows, lineterminator="\n"),
    "crlf": lambda rows: delimited(rows, lineterminator="\n").replace("\n", "\r\n"),
    "semicolons": lambda rows: delimited(rows, delimiter=";"),
    "tabs": lambda rows: delimited(rows, delimiter="\t"),
    "all quoted": lambda rows: delimited(rows, quoting=csv.QUOTE_ALL),
    "sep line": lambda rows: "sep=|\r\n" + delimited(rows, delimiter="|"),
    "title": lambda rows: "Export of May\r\n\r\n" + delimited(rows) + "\r\n\r\n",
}
BINARY_FORMS = {
    "parquet": saved(lambda rows, file: pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)),
    "arrow": saved(lambda rows, file: pyarrow.feather.write_feather(pyarrow.Table.from_pylist(rows), file)),
    "xlsx": saved(workbook),
}
PACKINGS = [bytes, gzip.compress, bz2.compress, lzma.compress, lambda raw: pyarrow.compress(raw, "zstd", asbytes=True)]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("forms") / "rows.dat"  # the name gives no hint


@pytest.mark.parametrize("form", TEXT_FORMS)
@given(rows=tables(WIDE_CELLS), encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_a_table_in_a_text_form_reads_back_the_same(path, form, rows, encoding):
    assert values(table(write(path, TEXT_FORMS[form](rows).encode(encoding)))) == rows


@pytest.mark.parametrize("form", BINARY_FORMS)
@given(rows=tables(CELLS))
def test_a_table_in_a_binary_form_reads_back_the_same(path, form, rows):
    assert values(table(write(path, BINARY_FORMS[form](rows)))) == rows


@given(tables(CELLS), st.sampled_from(["jsonl", "csv"]), st.sampled_from(["cp1252", "utf-16", "utf-32"]))
def test_an_encoding_is_found_without_being_told(path, rows, form, encoding):
    assert values(table(write(path, TEXT_FORMS[form](rows).encode(encoding)))) == rows


@given(tables(CELLS), st.sampled_from(["jsonl", "csv"]), st.sampled_from(["utf-16-le", "utf-16-be"]))
def test_utf_16_without_a_byte_order_mark_is_a_guess_that_is_named_and_can_be_overridden(path, rows, form, encoding):
    write(path, TEXT_FORMS[form](rows).encode(encoding))
    try:
        said = " ".join(table(path).notices)
    except BatchwrightError as refusal:
        said = refusal.cure
    assert "--encoding" in said
    assert values(table(path, encoding=encoding)) == rows


@given(tables(CELLS), st.sampled_from(["jsonl", "array", "csv"]), st.sampled_from(PACKINGS))
def test_compression_changes_nothing(path, rows, form, pack):
    assert values(table(write(path, pack(TEXT_FORMS[form](rows).encode())))) == rows


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=6),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)


@given(st.lists(JSON, max_size=6), st.integers(1, 9), st.sampled_from([None, 1]))
def test_the_scanner_agrees_with_json_wherever_its_chunks_end(items, chunk, indent):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_scanner, "_CHUNK", chunk)
        scanner = json_scanner.JsonScanner(io.StringIO(json.dumps(items, indent=indent)), "x")
        assert [value for value, _ in scanner.items()] == items


WORDS = st.sampled_from(["#", '"', ",", "word", "Zürich", "0", "#tag", "B-LOC"])
SENTENCES = st.lists(st.lists(st.tuples(WORDS, st.sampled_from(["O", "B-LOC"])), min_size=1, max_size=4), max_size=4)


@given(SENTENCES, st.sampled_from(["\t", " "]), st.sampled_from(["\n\n", "\n\t\n", "\n\n\n"]))
def test_tagged_sentences_read_back_the_same(path, sentences, gap, between):
    sentences = [[("Paris", "B-LOC")], *sentences]
    text = between.join("\n".join(gap.join(pair) for pair in sentence) for sentence in sentences)
    expected = [{"1": [word for word, _ in sentence], "2": [tag for _, tag in sentence]} for sentence in sentences]
    assert values(table(write(path, text))) == expected
