import json
import subprocess
import sys

import datasets
import numpy
import pandas
import pyarrow
import pytest

from batchwright.errors import BatchwrightError
from batchwright.tasks import reader_for
from support.reading import brief, columns, examples, records, splits, table, values, write

PAIRS = [{"prompt": "a", "completion": "b"}, {"prompt": "c", "completion": "d"}]


def folder(root, *files):
    """Each file holds one row, whose prompt is the file's name."""
    for name in files:
        write(root / name, json.dumps({"prompt": name, "completion": "x"}))
    return root


def prompts(both):
    return [part and [row["prompt"] for row in values(part)] for part in (both.main, both.eval)]


@pytest.mark.parametrize(
    ("train", "held_out", "others"),
    [
        (["train.jsonl"], ["eval.jsonl"], ["README.md", "db.sqlite", "test.jsonl", ".train.jsonl"]),
        (["train.jsonl"], ["dev.json"], ["old_train.jsonl", "notes.txt", "train (1).jsonl"]),
        (["data/train-2-of-10.jsonl", "data/train-10-of-10.jsonl"], ["data/validation-1-of-1.jsonl"], []),
        (["train/a.jsonl", "train/b.jsonl"], ["test/c.jsonl"], []),
        (["sqlTrain.jsonl"], ["questions_val.jsonl"], ["run/batchwright.json", "run/metrics.jsonl"]),
        (["contest.jsonl"], ["test.jsonl"], []),
        (["a.jsonl", "b.jsonl"], None, ["LICENSE.txt"]),
    ],
)
def test_a_folder_gives_its_splits_and_never_merges_them(tmp_path, train, held_out, others):
    assert prompts(splits(folder(tmp_path, *train, *held_out or [], *others))) == [train, held_out]


def test_files_and_splits_that_are_left_out_are_named(tmp_path):
    said = " ".join(table(folder(tmp_path, "train.json", "old_train.json", "eval.json", "test.json")).notices)
    assert "not read: old_train.json" in said and "not read: test" in said


def test_rival_training_files_need_a_subset_or_a_glob(tmp_path):
    folder(tmp_path, "train_v1.jsonl", "train_v2.jsonl", "eval_v2.jsonl")
    with pytest.raises(BatchwrightError, match="--subset v1, --subset v2"):
        splits(tmp_path)
    assert prompts(splits(tmp_path, subset="v2")) == [["train_v2.jsonl"], ["eval_v2.jsonl"]]
    assert prompts(splits(str(tmp_path / "*.jsonl"))) == [["train_v1.jsonl", "train_v2.jsonl"], ["eval_v2.jsonl"]]


def test_a_subset_may_be_a_subfolder_named_by_digits(tmp_path):
    folder(tmp_path, "2.0.0/train.jsonl", "3.0.0/train.jsonl", "3.0.0/eval.jsonl")
    assert prompts(splits(tmp_path, subset="3.0.0")) == [["3.0.0/train.jsonl"], ["3.0.0/eval.jsonl"]]


def test_files_that_do_not_belong_together_are_not_joined(tmp_path):
    with pytest.raises(BatchwrightError, match="the same rows twice"):
        splits(folder(tmp_path / "twice", "train.json", "train.jsonl"))
    write(folder(tmp_path / "unlike", "a.jsonl") / "b.csv", "text,label\nx,y\n")
    with pytest.raises(BatchwrightError, match=r"but .*b.csv has text, label"):
        splits(tmp_path / "unlike")


def test_split_max_rows_and_eval_data_select(tmp_path):
    folder(tmp_path, "train.jsonl", "dev.jsonl", "test.jsonl")
    assert prompts(splits(tmp_path, split="test")) == [["test.jsonl"], None]
    assert prompts(splits(tmp_path, split="train")) == [["train.jsonl"], ["dev.jsonl"]]
    assert prompts(splits(PAIRS, eval_data=tmp_path)) == [["a", "c"], ["dev.jsonl"]]
    assert prompts(splits(PAIRS, eval_data=PAIRS[::-1], max_rows=1)) == [["a"], ["c"]]
    for data, options in (
        (tmp_path, {"split": "tset"}),
        (PAIRS, {"split": "test"}),
        (tmp_path / "dev.jsonl", {"subset": "x"}),
    ):
        with pytest.raises(BatchwrightError, match=r"has no (split|subset)"):
            splits(data, **options)


def test_a_column_of_split_names_divides_a_table():
    rows = [{"prompt": name, "completion": "x", "split": name} for name in ("train", "test", "train")]
    assert prompts(splits(rows)) == [["train", "train"], ["test"]]


@pytest.mark.parametrize("held_out", ["Completion,Prompt\nIt is me.,Who is it?\n", "Who is it?,It is me.\n"])
def test_the_eval_file_is_read_with_the_training_files_meaning(tmp_path, held_out):
    both = splits(PAIRS, eval_data=write(tmp_path / "a.csv", held_out))
    assert [brief(reader_for(columns(PAIRS)).record(row)) for row in both.eval] == [("Who is it?", "It is me.")]


def test_a_folders_labels_file_names_the_ids(tmp_path):
    write(tmp_path / "train.csv", "text,label\nfine,1\npoor,0\n")
    write(tmp_path / "labels.txt", "sad\nglad\nmad\n")
    assert examples(tmp_path, "encoder") == [("fine", ("glad",)), ("poor", ("sad",))]
    assert columns(tmp_path, "encoder").label_names == ("sad", "glad", "mad")


def test_a_list_of_label_names_settles_that_a_comma_parts_two_ids(tmp_path):
    write(tmp_path / "train.tsv", "fine day\t1\npoor show\t0,2\nso so\t2\nall of it\t1,2\n")
    write(tmp_path / "labels.txt", "sad\nglad\nmad\n")
    assert examples(tmp_path, "encoder")[1] == ("poor show", ("sad", "mad"))


def test_the_fingerprint_follows_content_and_reading_but_not_the_path(tmp_path):
    content = "prompt,completion\na,b\nc,d\n"
    first = table(write(tmp_path / "a.csv", content)).fingerprint()
    assert table(write(tmp_path / "b.csv", content)).fingerprint() == first
    assert table(tmp_path / "a.csv", max_rows=1).fingerprint() != first
    assert table(tmp_path / "a.csv", first_row="data").fingerprint() != first
    assert table(write(tmp_path / "a.csv", content.replace("d", "e"))).fingerprint() != first
    assert (
        table(PAIRS).fingerprint()
        == table(json.loads(json.dumps(PAIRS))).fingerprint()
        != table(PAIRS[:1]).fingerprint()
    )


@pytest.mark.parametrize(
    "make",
    [
        iter,
        tuple,
        pandas.DataFrame,
        pyarrow.Table.from_pylist,
        lambda rows: datasets.Dataset.from_list(rows[::-1]).select([1, 0]).with_format("numpy"),
        lambda rows: datasets.Dataset.from_list(rows).to_iterable_dataset(),
        lambda rows: {name: numpy.array([row[name] for row in rows]) for name in rows[0]},
        lambda rows: [tuple(row.values()) for row in rows],
    ],
)
def test_python_objects_give_the_same_examples(make):
    data = make(PAIRS)
    opened = table(data)
    meaning = columns([row.values for row in opened]) if iter(data) is data else columns(data)
    assert [brief(reader_for(meaning).record(row)) for row in opened] == [("a", "b"), ("c", "d")]


def test_a_gap_in_a_dataframe_is_a_missing_value_and_not_the_word_nan():
    frame = pandas.DataFrame({"text": ["a", "b", "c"], "label": [1, 0, None]})
    assert examples(frame, "encoder", max_rows=2) == [("a", ("1",)), ("b", ("0",))]
    with pytest.raises(Exception, match="row 3, column 'label': the label is missing"):
        examples(frame, "encoder")


def test_a_saved_dataset_keeps_its_splits_and_label_names(tmp_path):
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["no", "maybe", "yes"]))
    part = datasets.Dataset.from_dict({"text": ["a", "b"], "label": [2, 0]}, features)
    both = datasets.DatasetDict(train=part, test=part.select([1]))
    both.save_to_disk(tmp_path / "saved")
    part.to_parquet(tmp_path / "a.parquet")
    for data in (both, tmp_path / "saved", tmp_path / "a.parquet"):
        assert examples(data, "encoder") == [("a", ("yes",)), ("b", ("no",))]
        assert columns(data, "encoder").label_names == ("no", "maybe", "yes")
    assert len(values(splits(tmp_path / "saved").eval)) == 1


def test_arrow_adds_no_arguments_to_a_tool_call(tmp_path):
    def row(arguments):
        call = {"role": "assistant", "content": "", "tool_calls": [{"name": "f", "arguments": arguments}]}
        return {"messages": [{"role": "user", "content": "Go"}, call]}

    rows = [row({"a": 1}), row({"b": "x"})]
    dataset = datasets.Dataset.from_list(rows)
    dataset.to_parquet(tmp_path / "a.parquet")
    for data in (dataset, tmp_path / "a.parquet"):
        assert [record.conversation for record in records(data)] == [record.conversation for record in records(rows)]


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Stands in for the hub, and lists what was asked of it."""
    asked = []

    def load_dataset(name, subset, revision, streaming):
        asked.append((name, subset))
        if name != "acme/pairs":
            raise FileNotFoundError(f"Dataset {name!r} doesn't exist")
        parts = {"test_sft": PAIRS[1:], "train_sft": PAIRS[:1], "unsupervised": PAIRS}
        return datasets.DatasetDict({split: datasets.Dataset.from_list(rows) for split, rows in parts.items()})

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    monkeypatch.chdir(folder(tmp_path, "reviews/train.jsonl", "rows.jsonl"))
    return asked


def test_a_hub_name_goes_through_datasets(hub):
    assert prompts(splits("acme/pairs", subset="en")) == [["a"], ["c"]]
    assert prompts(splits("hf://datasets/acme/pairs", split="unsupervised")) == [["a", "c"], None]
    assert hub == [("acme/pairs", "en"), ("acme/pairs", None)]
    with pytest.raises(BatchwrightError, match=r"no such file or folder as acme/none.*doesn't exist"):
        splits("acme/none")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("reviews/trian.jsonl", "train.jsonl"),
        ("reviews/train", "train.jsonl"),
        ("reveiws/train.jsonl", "reviews"),
        ("reveiws", "reviews"),
        ("rows.csv", "rows.jsonl"),
        ("rows", "rows.jsonl"),
        ("other.jsnol", "Check the path"),
        ("reviews/*.csv", "No file matches"),
    ],
)
def test_a_mistyped_path_gets_near_names_and_never_reaches_the_hub(hub, typed, meant):
    with pytest.raises(BatchwrightError, match=meant):
        splits(typed)
    assert hub == []


def test_reading_a_text_file_imports_no_heavy_library(tmp_path):
    script = (
        "import sys; from batchwright.data import sources; from batchwright.options import DataOptions\n"
        "list(sources.open_splits(sys.argv[1], DataOptions(), sources.reading_of(DataOptions(), None)).main)\n"
        "print({'datasets', 'pandas', 'pyarrow', 'numpy', 'torch'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", script, folder(tmp_path, "train.jsonl")]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip() == "set()"


@pytest.mark.parametrize(
    ("names", "main", "following"),
    [
        (["train_r1", "dev_r1", "test_r1", "train_r3", "test_r3", "dev_r3"], "train_r3", "dev_r3"),
        (["train_sft", "test_sft", "train_gen", "test_gen"], "train_gen", "test_gen"),
        (["train_sft", "test_sft", "train_gen"], "train_gen", ""),
        (["train", "validation_matched", "test"], "train", "validation_matched"),
    ],
)
def test_a_split_is_evaluated_on_its_own_family(names, main, following):
    parts = datasets.DatasetDict({name: datasets.Dataset.from_list(PAIRS) for name in names})
    assert splits(parts, split=main).eval_name == following


def test_an_unused_image_column_is_the_same_in_every_reading():
    image = pytest.importorskip("PIL.Image").new("RGB", (2, 2))
    features = {"prompt": datasets.Value("string"), "completion": datasets.Value("string"), "image": datasets.Image()}
    rows = [row | {"image": image, "more": [image]} for row in PAIRS]
    dataset = datasets.Dataset.from_list(rows, datasets.Features(features, more=datasets.List(datasets.Image())))
    opened = table(dataset)
    held = values(opened)  # so that the next reading's objects lie elsewhere
    assert repr(held) == repr(values(opened)) and examples(dataset) == [("a", "b"), ("c", "d")]
