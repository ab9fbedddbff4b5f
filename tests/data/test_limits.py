import json
import tracemalloc

import pyarrow.parquet
import pytest

from batchwright.data import names
from batchwright.data.formats import json_scanner
from batchwright.data.rows import MOST_CHARACTERS, MOST_LEVELS
from batchwright.errors import BatchwrightError
from support import swollen
from support.reading import examples, table, values, write

ROW = '{"prompt": "a", "completion": "b"}'


def nested(levels):
    return f'{{"prompt": {"[" * (levels - 1)}1{"]" * (levels - 1)}}}'


@pytest.mark.parametrize("levels", [MOST_LEVELS + 1, 100_000])
def test_a_row_nested_too_deep_is_refused(tmp_path, levels):
    rows = values(table(write(tmp_path / "a.jsonl", f"{nested(MOST_LEVELS)}\n{nested(levels)}\n")))
    assert isinstance(rows[0], dict) and "line 2: the row is nested deeper" in rows[1]
    with pytest.raises(BatchwrightError, match="nested deeper"):
        values(table(write(tmp_path / "a.json", f"[\n{ROW},\n{nested(levels)}]")))


def test_a_python_row_that_holds_itself_is_refused():
    row = {"prompt": "a"}
    row["more"] = row
    assert "nested deeper" in values(table([row]))[0]


@pytest.mark.parametrize(
    "form", ['{0}\n{{"prompt": "{1}"}}\n', '[{0},\n{{"prompt": "{1}"}}]', "prompt,completion\n{1},b\n"]
)
def test_a_row_that_is_too_large_is_refused_with_its_line(tmp_path, form):
    path = write(tmp_path / "a", form.format(ROW, "x" * MOST_CHARACTERS))
    with pytest.raises(BatchwrightError, match="line 2: the row is larger than the limit of 16,000,000"):
        values(table(path))


def test_a_python_row_that_is_too_large_is_refused():
    assert "larger than the limit" in values(table([{"text": "x" * MOST_CHARACTERS}]))[0]


@pytest.mark.parametrize("form", ["jsonl", "wrapped", "csv"])
def test_reading_holds_a_small_part_of_the_file_in_memory(tmp_path, monkeypatch, form):
    monkeypatch.setattr(json_scanner, "_CHUNK", 10_000)
    rows = [{"prompt": "word " * 200, "completion": "b"}] * 3000
    content = {
        "jsonl": "\n".join(map(json.dumps, rows)),
        "wrapped": json.dumps({"data": rows}),
        "csv": "prompt,completion\n" + "".join(f"{row['prompt']},b\n" for row in rows),
    }[form]
    opened = table(write(tmp_path / "a", content))
    tracemalloc.start()
    count = sum(1 for _ in opened)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 3000 and peak < len(content) / 10


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (swollen.huge_cell, "larger than the limit of 16,000,000"),
        (swollen.endless_cells, "larger than the limit of 16,000,000"),
        (swollen.far_row, "past row 1,048,576"),
        (swollen.endless_styles, "styles.xml unpacks from"),
        (swollen.packed_parquet_block, "fewer rows in each block"),
        (swollen.equal_parquet_items, "a block of rows unpacks"),
        (swollen.packed_arrow_block, "fewer rows in each block"),
        (swollen.endless_quoted_cells, "line 402: the row is larger than the limit"),
        (swollen.endless_sentence, "line 1: the sentence goes on"),
    ],
)
def test_a_small_file_that_would_fill_the_memory_is_refused(tmp_path, make, message):
    make(tmp_path / "a")
    with pytest.raises(BatchwrightError, match=message):
        examples(tmp_path / "a")


@pytest.mark.parametrize("make", [swollen.equal_parquet_rows, swollen.equal_arrow_rows, swollen.large_gzipped_rows])
def test_the_first_of_many_large_rows_is_read_without_the_others(tmp_path, make):
    make(tmp_path / "a")
    tracemalloc.start()
    found, sample = (
        examples(tmp_path / "a", max_rows=1, encoding="utf-8"),
        table(tmp_path / "a", encoding="utf-8").sample,
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found == [("word " * 200_000, "b")] and len(sample) < 30 and peak < 100 * 2**20


def test_a_wide_table_is_judged_by_its_first_columns(tmp_path, monkeypatch):
    swollen.wide_table(path := tmp_path / "a.csv")
    judged = []
    monkeypatch.setattr(names, "is_known", judged.append)
    with pytest.raises(BatchwrightError, match="40,000 columns"):
        examples(path)
    assert len(judged) < 40_000
    assert examples(path, input="c5", target="c39999", first_row="header", task="generate")[0] == ("x5", "x39999")


def test_long_lists_of_ordinary_values_are_no_swelling(tmp_path):
    rows = [{"turns": [{"role": "user", "text": f"{row} {n} " * 20} for n in range(300)]} for row in range(20)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a")
    assert values(table(tmp_path / "a")) == rows


def test_a_table_of_hundreds_of_columns_is_judged_by_fewer_rows(tmp_path):
    lines = [",".join(f"{letter}{number}" for number in range(900)) for letter in "c" + "pq" * 100]
    wide = table(write(tmp_path / "a.csv", "\n".join(lines)))
    assert 30 <= len(wide.sample) < 100 and len(values(wide)) == 200


def repeated(count, size):
    return pyarrow.DictionaryArray.from_arrays([1] * count, ["b", "a" * size])


@pytest.mark.parametrize(
    "items",
    [
        repeated,
        lambda count, size: pyarrow.StructArray.from_arrays([repeated(count, size)], ["text"]),
        lambda count, size: pyarrow.MapArray.from_arrays(range(count + 1), ["k"] * count, repeated(count, size)),
        lambda count, size: pyarrow.RunEndEncodedArray.from_arrays([count], ["a" * size]),
    ],
)
def test_an_arrow_list_that_repeats_a_huge_value_is_a_bad_row_before_it_is_written_out(tmp_path, items):
    lists = pyarrow.ListArray.from_arrays([0, 2, 402], items(402, 1_000_000))
    with pyarrow.ipc.new_file(tmp_path / "a", (stored := pyarrow.table({"text": lists})).schema) as file:
        file.write(stored)
    tracemalloc.start()
    sound, bad = values(table(tmp_path / "a"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(sound["text"]) == 2 and "row 2: the row is larger than the limit" in bad and peak < 50 * 2**20
