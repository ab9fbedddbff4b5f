import pickle

import pytest
import torch
import transformers
from torch.utils.data import DataLoader

from batchwright import BatchwrightError, Collator
from support import tiny
from support.oracle import gradient, one_at_a_time_gradient, relative_error, step_examples


@pytest.fixture(scope="module")
def collate():
    return Collator(tiny.tokenizer("llama"))  # it has no pad token


def rows(objective):
    return [{"input_ids": example.input_ids, "labels": example.labels} for example in step_examples(objective)]


def test_padding_is_masked_by_position_so_a_real_eos_is_still_learned(collate):
    batch = collate(
        [{"input_ids": [0, 7, 8, 1], "labels": [-100, -100, 8, 1]}, {"input_ids": [0, 1], "labels": [-100, 1]}]
    )
    assert {name: value.tolist() for name, value in batch.items()} == {
        "input_ids": [[0, 7, 8, 1], [0, 1, 1, 1]],
        "labels": [[-100, -100, 8, 1], [-100, 1, -100, -100]],
        "attention_mask": [[1, 1, 1, 1], [1, 1, 0, 0]],
    }


@pytest.mark.parametrize(
    ("labels", "expected", "dtype"),
    [
        ([2, 0], [2, 0], torch.long),
        ([1, 0.5], [1.0, 0.5], torch.float32),
        ([[1.0, 0.0], [0.0, 1.0]], [[1.0, 0.0], [0.0, 1.0]], torch.float32),
        ([[4], [4, 5, 6]], [[4, -100, -100], [4, 5, 6]], torch.long),
    ],
)
def test_labels_of_every_task_keep_their_values(collate, labels, expected, dtype):
    batch = collate([{"input_ids": [5] * (i + 4), "label": label} for i, label in enumerate(labels)])
    assert (batch["labels"].tolist(), batch["labels"].dtype) == (expected, dtype)


def test_a_given_mask_and_extra_fields_are_kept():
    example = {"input_ids": [5, 0], "attention_mask": [1, 0], "token_type_ids": [1, 1], "weight": 0.5}
    batch = Collator(tiny.tokenizer("bert"), pad_to_multiple_of=4)([example])
    assert [batch[name].tolist() for name in example] == [[[5, 0, 0, 0]], [[1, 0, 0, 0]], [[1, 1, 0, 0]], [0.5]]


@pytest.mark.parametrize(
    ("example", "message"),
    [
        ({"input_ids": [[5, 6]], "labels": 1}, r"'input_ids' has shape \(1, 2\)"),
        ({"input_ids": [], "labels": 1}, r"'input_ids' has shape \(0,\)"),
        ({"input_ids": [5], "labels": [[5]]}, r"'labels' has shape \(1, 1\)"),
        ({"input_ids": [5], "labels": [1, 2]}, r"'labels' has shape \(2,\)"),
        ({"input_ids": [5], "labels": "spam"}, "'labels' is not a number"),
        ({"input_ids": [5]}, r"differ in the fields \['labels'\]"),
        ({"text": "raw"}, "has no input_ids"),
        (([5], 1), "is a tuple"),
    ],
)
def test_a_malformed_example_is_refused_by_field_and_shape(collate, example, message):
    with pytest.raises(BatchwrightError, match=message):
        collate([{"input_ids": [5, 6], "labels": 0}, example])


@pytest.mark.parametrize("objective", ["causal", "seq2seq", "classify", "regress"])
def test_every_tensor_splits_along_dimension_zero_as_data_parallel_does(collate, objective):
    for count in (1, 4):
        for tensor in collate(rows(objective)[:count]).values():
            assert sum(len(part) for part in tensor.chunk(2, dim=0)) == count


def test_a_pickled_collator_serves_a_data_loader_with_workers(collate):
    loader = DataLoader(rows("seq2seq"), batch_size=4, collate_fn=pickle.loads(pickle.dumps(collate)), num_workers=1)
    assert torch.equal(next(iter(loader))["labels"], collate(rows("seq2seq")[:4])["labels"])


@pytest.mark.parametrize(("kind", "objective", "prefix"), [("llama", "causal", ""), ("t5", "seq2seq", "Seq2Seq")])
def test_a_stock_trainer_takes_the_one_at_a_time_step(tmp_path, kind, objective, prefix):
    model = tiny.model(kind)
    expected = one_at_a_time_gradient(model, step_examples(objective), objective)
    model.zero_grad()
    found = []

    class Watch(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            found.append(gradient(model))

    arguments = getattr(transformers, f"{prefix}TrainingArguments")(
        tmp_path, max_steps=1, per_device_train_batch_size=16, max_grad_norm=0, report_to="none", use_cpu=True
    )
    getattr(transformers, f"{prefix}Trainer")(
        model, arguments, Collator(tiny.tokenizer(kind)), rows(objective), callbacks=[Watch]
    ).train()
    assert relative_error(found[0], expected) < 1e-5
