"""Files, folders and rows that must be regrouped before they are examples."""

import json
import zipfile

import datasets
import pytest

from batchwright.data.target_kind import TargetKind
from batchwright.data.targets import with_spelling_of
from batchwright.errors import BatchwrightError
from batchwright.tasks import reader_for
from support.reading import columns, examples, records, splits, table, values, write

LABELLED = [("A fine day out", ("good",)), ("A poor show", ("bad",)), ("Very nice work", ("good",))]
TAGGED = [(("Ann", "is", "here"), ("B-PER", "O", "O")), (("In", "Rome"), ("O", "B-LOC"))]


def lines(form, rows=LABELLED):
    return "".join(form.format(text, label) + "\n" for text, (label,) in rows)


def word_lines(form, between=""):
    sentences = (
        [form.format(*pair, n=n, first=f"s{n}" * (not i)) for i, pair in enumerate(zip(*row, strict=True))]
        for n, row in enumerate(TAGGED)
    )
    return f"\n{between}".join("\n".join(sentence) for sentence in sentences) + "\n"


def files(root, contents):
    for name, content in contents.items():
        write(root / name, content)
    return root


@pytest.mark.parametrize(
    "content",
    [
        "sentence_id,word,label\n" + word_lines("{n},{},{}"),
        "Sentence #\tWord\tTag\n" + word_lines("{first}\t{}\t{}"),
        "token,tag\n" + word_lines("{},{}", ",\n"),
        word_lines("{1}\t{0}", "\n"),
        word_lines('"{1}";"{0}"', "\n"),
        word_lines("{} {} 0", "\n"),
        "#\tweb\t[2020]\n" + word_lines("{}\t{}", "\n#\tweb\t[2021]\n"),
        "tokens,tags\n['Ann' 'is' 'here'],\"['B-PER' 'O'\n 'O']\"\n['In' 'Rome'],['O' 'B-LOC']\n",
    ],
)
def test_every_layout_of_tagged_words_gives_the_same_sentences(tmp_path, content):
    assert examples(write(tmp_path / "a.txt", content), "encoder") == TAGGED


def test_one_odd_tag_does_not_turn_the_tags_into_words(tmp_path):
    path = write(tmp_path / "a.bio", word_lines("{1}\t{0}", "\n").replace("B-PER", "b-per"))
    assert examples(path, "encoder")[1] == TAGGED[1]


def test_tags_may_be_joined_by_spaces():
    rows = [{"text": " ".join(words), "labels": " ".join(tags)} for words, tags in TAGGED * 2]
    assert examples(rows, "encoder") == TAGGED * 2


def test_tagged_words_with_no_sentences_are_not_classified_one_by_one(tmp_path):
    with pytest.raises(BatchwrightError, match="without its sentence"):
        columns(write(tmp_path / "a.csv", "text,label\n" + word_lines("{},{}")), "encoder")


def test_a_word_list_with_labels_stays_a_row_a_word():
    rows = [{"id": n // 2, "word": word, "label": "noun"} for n, word in enumerate(["cat", "dog", "owl", "elk"])]
    assert examples(rows, "encoder")[0] == ("cat", ("noun",))


def test_cells_as_datasets_writes_them_to_csv_are_read_back(tmp_path):
    chat = [{"role": "user", "content": 'It\'s "here"'}, {"role": "assistant", "content": "Yes,\nit is"}]
    for rows in ([{"messages": chat}], [{"tokens": ["it's", *"abcdefghij" * 4], "tags": [1, *[0] * 40]}]):
        datasets.Dataset.from_list(rows).to_csv(tmp_path / "a.csv")
        (found,), (wanted,) = records(tmp_path / "a.csv"), records(rows)
        assert all(
            getattr(found, part, None) == getattr(wanted, part, None) for part in ("conversation", "words", "labels")
        )


def choice(text, label):
    return {
        "data": {"text": text},
        "annotations": [{"result": [{"from_name": "m", "value": {"choices": list(label)}}]}],
    }


BY_LABEL = {"good": ["A fine day out", "Very nice work"], "bad": ["A poor show"]}
REJECTED = {"text": "Not this one", "label": "good", "answer": "reject"}


@pytest.mark.parametrize(
    ("contents", "options"),
    [
        ({"a.txt": lines("__label__{1} {0}")}, {}),
        ({"a.txt": lines("{0} __label__{1}")}, {}),
        ({"a.json": json.dumps({"intents": [{"tag": tag, "patterns": texts} for tag, texts in BY_LABEL.items()]})}, {}),
        ({"a.json": json.dumps(BY_LABEL)}, {}),
        ({"a.json": json.dumps([choice(*row) for row in LABELLED])}, {}),
        (
            {"a.json": json.dumps([REJECTED, *({"text": t, "label": c, "answer": "accept"} for t, (c,) in LABELLED)])},
            {},
        ),
        ({"train_text.txt": lines("{0}"), "train_labels.txt": lines("{1}") + "\n"}, {}),
        ({f"train/{label}/{n}.txt": text + "\n" for n, (text, (label,)) in enumerate(LABELLED)}, {"task": "classify"}),
        ({f"{label}/{n}": text for n, (text, (label,)) in enumerate(LABELLED)}, {}),
        ({"train.csv": "1,A fine day out\n2,A poor show\n1,Very nice work\n", "classes.txt": "good\nbad\n"}, {}),
    ],
)
@pytest.mark.parametrize("zipped", [False, True])
def test_every_layout_of_labelled_texts_gives_the_same_examples(tmp_path, contents, options, zipped):
    data = files(tmp_path / "rows", contents)
    if zipped:
        with zipfile.ZipFile(data := tmp_path / "rows.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in {**contents, "../x.csv": "a,b", "__MACOSX/._a.txt": "\0"}.items():
                archive.writestr(f"rows/{name}", content)
    assert sorted(examples(data, "encoder", **options)) == sorted(LABELLED)
    assert table(data, **options).fingerprint()


def test_several_fasttext_labels_are_multilabel(tmp_path):
    path = write(tmp_path / "a.txt", "__label__a __label__b One text\n__label__a Another text\n")
    assert examples(path, "encoder") == [("One text", ("a", "b")), ("Another text", ("a",))]


def test_lines_that_start_with_a_label_are_read_once_the_task_is_named(tmp_path):
    path = write(tmp_path / "a.txt", "1 a fine day\n0 a poor show\n" * 3)
    assert examples(path, "encoder", task="classify")[:2] == [("a fine day", ("1",)), ("a poor show", ("0",))]


def test_subfolders_stay_running_text_with_a_note_of_the_other_reading(tmp_path):
    files(tmp_path, {"poems/a.txt": "Some verse here", "prose/b.txt": "Some prose here", "cover.png": "x"})
    said = " ".join(table(tmp_path).notices)
    assert columns(tmp_path).task == "text" and "--task classify" in said and "not read: cover.png" in said


def test_ids_that_count_from_1_do_so_in_a_file_that_lacks_the_last(tmp_path):
    files(
        tmp_path, {"train.csv": "text,label\nA b,1\nC d,2\n", "test.csv": "text,label\nE f,1\n", "classes.txt": "x\ny"}
    )
    held_out = splits(tmp_path).eval
    assert reader_for(with_spelling_of(held_out, columns(tmp_path, "encoder"), TargetKind.CLASS)).record(
        held_out.sample[0]
    ).labels == ("x",)


def test_files_side_by_side_are_columns_and_must_agree_in_length(tmp_path):
    files(
        tmp_path,
        {
            f"{split}.{side}": f"{split} {side} 1\n{split} {side} 2\n"
            for split in ("train", "dev")
            for side in ("en", "de")
        },
    )
    assert values(splits(tmp_path).eval)[1] == {"de": "dev de 2", "en": "dev en 2"}
    with pytest.raises(BatchwrightError, match="--input en --target de"):
        columns(tmp_path, "seq2seq")
    write(tmp_path / "train.de", "only\ntoo\nmany\n")
    with pytest.raises(BatchwrightError, match="differ in length"):
        splits(tmp_path)


def test_unnamed_columns_that_end_in_a_letter_are_multiple_choice(tmp_path):
    path = write(tmp_path / "a.csv", "What is 1 + 1?,1,2,3,B\nWhat is 1 + 2?,1,2,3,C\n")
    assert examples(path)[0] == ("What is 1 + 1?\nA. 1\nB. 2\nC. 3\nAnswer: ", "B")


def test_the_numbers_that_pandas_writes_as_a_header_are_no_row(tmp_path):
    path = write(tmp_path / "a.csv", ",0,1\n0,Who is it?,It is me.\n1,Why so late?,It rained.\n")
    assert examples(path) == [("Who is it?", "It is me."), ("Why so late?", "It rained.")]


def test_regrouping_stands_aside_for_a_field_that_it_would_remove():
    rows = [{"chat_id": n // 2, "Role": ("user", "assistant")[n % 2], "content": f"Say {n} now"} for n in range(4)]
    assert len(records(rows)) == 2 and examples(rows, target="role", task="classify")[1] == (
        "Say 1 now",
        ("assistant",),
    )


def test_few_rows_of_a_hub_data_set_are_streamed_once_at_the_revision_asked_for(monkeypatch):
    fetched, asked = [], []

    def endless():
        for number in range(10**9):
            fetched.append(number)
            yield {"prompt": f"Say {number} now", "completion": "b"}

    class Split:
        features, __iter__ = None, staticmethod(endless)

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **how: asked.append(how) or {"train": Split()})
    opened = table("acme/pairs", max_rows=3, data_revision="v2")
    assert len(values(opened)) == len(values(opened)) == 3 and opened.fingerprint()
    assert asked == [{"revision": "v2", "streaming": True}] and fetched == list(range(500))


def test_a_real_streamed_data_set_keeps_its_label_names(tmp_path, monkeypatch):
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["no", "yes"]))
    datasets.Dataset.from_dict({"text": ["a b", "c d", "e f"], "label": [1, 0, 1]}, features).to_parquet(
        tmp_path / "train.parquet"
    )
    load = datasets.load_dataset
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **how: load(str(tmp_path), **how))
    assert table("acme/pairs", max_rows=2).streamed
    assert examples("acme/pairs", "encoder", max_rows=2) == [("a b", ("yes",)), ("c d", ("no",))]


def test_a_revision_is_refused_for_a_file(tmp_path):
    with pytest.raises(BatchwrightError, match="--data-revision is for hub data sets"):
        table(write(tmp_path / "a.txt", "x"), data_revision="v2")
