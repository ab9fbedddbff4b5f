import json
import math

import datasets
import pytest
import transformers

import batchwright
from support import tiny
from support.encoding import questions

LABELLED = [{"text": f"city {number}", "label": ("good", "bad")[number % 2]} for number in range(12)]


def test_every_row_comes_back_in_order(tiny_folder):
    dataset = batchwright.prepare(tiny_folder("llama"), questions(30))
    assert isinstance(dataset, datasets.Dataset) and dataset.column_names == ["input_ids", "labels"]
    decoded = tiny.tokenizer("llama").batch_decode(list(dataset["input_ids"]))
    assert decoded == [f"<s>question {number}:\nanswer {number}</s>" for number in range(30)]


def test_a_loaded_model_and_a_dataset_or_frame_give_the_same_examples(tiny_folder):
    expected = batchwright.prepare(tiny_folder("t5"), questions(5)).to_list()
    rows = datasets.Dataset.from_list(questions(5))
    for data in (rows, rows.to_pandas()):
        assert batchwright.prepare(tiny.model("t5"), data, tokenizer=tiny.tokenizer("t5")).to_list() == expected


def test_the_dataset_can_be_mapped_split_and_saved(tiny_folder, tmp_path):
    dataset = batchwright.prepare(tiny_folder("bert"), LABELLED).map(lambda row: {"length": len(row["input_ids"])})
    dataset.train_test_split(0.5, stratify_by_column="labels")["test"].save_to_disk(tmp_path / "saved")
    saved = datasets.load_from_disk(tmp_path / "saved")
    assert len(saved) == 6
    assert saved.features["labels"].names == json.loads(saved.info.description)["labels"] == ["bad", "good"]


def test_pairs_come_with_token_types(tiny_folder):
    rows = [{"a": "city", "b": "river", "score": 3.8}]
    (example,) = batchwright.prepare(tiny_folder("bert"), rows, input=["a", "b"], target="score", task="regress")
    assert (example["token_type_ids"], example["labels"]) == ([0, 0, 0, 1, 1], 3.8)


def test_asking_for_eval_rows_gives_both_sides_with_the_same_label_ids(tiny_folder):
    given = batchwright.prepare(tiny_folder("bert"), LABELLED, eval_data=LABELLED[:1])
    assert (len(given["train"]), given["eval"][0]["labels"]) == (12, 1)
    split = batchwright.prepare(tiny_folder("bert"), LABELLED, eval_fraction=0.25)
    assert split.num_rows == {"train": 9, "eval": 3}


def test_cuts_are_reported_on_standard_error(tiny_folder, capsys):
    batchwright.prepare(tiny_folder("llama"), questions(3), max_target_length=2)
    printed = capsys.readouterr()
    assert "answer was cut in 3 of the 3 rows" in printed.err and not printed.out


def test_a_misspelt_option_is_refused(tiny_folder):
    with pytest.raises(batchwright.BatchwrightError, match="max_length"):
        batchwright.prepare(tiny_folder("llama"), questions(3), max_lenght=5)


@pytest.mark.parametrize(
    ("kind", "head", "rows"),
    [
        ("llama", "AutoModelForCausalLM", questions(12)),
        ("t5", "AutoModelForSeq2SeqLM", questions(12)),
        ("bert", "AutoModelForSequenceClassification", LABELLED),
        ("bert", "AutoModelForMaskedLM", [{"text": row["text"]} for row in LABELLED]),
    ],
)
def test_a_stock_trainer_takes_the_dataset(tiny_folder, tmp_path, kind, head, rows):
    folder = tiny_folder(kind)
    arguments = transformers.TrainingArguments(
        str(tmp_path), max_steps=2, use_cpu=True, report_to=[], save_strategy="no", disable_tqdm=True
    )
    trainer = transformers.Trainer(
        getattr(transformers, head).from_pretrained(folder),
        arguments,
        train_dataset=batchwright.prepare(folder, rows),
        data_collator=batchwright.Collator(tiny.tokenizer(kind)),
    )
    assert 0 < trainer.train().training_loss < math.inf
