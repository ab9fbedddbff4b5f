import random

import pytest
import torch
from torch.utils.data import DataLoader
from transformers import DataCollatorForLanguageModeling, DataCollatorForSeq2Seq, Trainer, TrainingArguments

import batchwright
from support import tiny


@pytest.fixture
def parts():
    tokenizer = tiny.tokenizer("llama")
    tokenizer.pad_token = tokenizer.eos_token
    texts = [f"<b>the {'city ' * (i % 3)}{i}</b> answer: good</s>" for i in range(12)]
    return tiny.model("llama"), tokenizer, [{"input_ids": ids, "labels": ids} for ids in tokenizer(texts).input_ids]


def trainer_for(parts, collator, folder):
    model, _, rows = parts
    arguments = TrainingArguments(folder, max_steps=2, gradient_accumulation_steps=2, report_to="none", use_cpu=True)
    return Trainer(model, arguments, collator, rows[:8], rows[8:])


def test_a_trainer_trains_to_the_same_weights_after_a_check(parts, tmp_path):
    weights = []
    for checked in (False, True):
        model = tiny.model("llama", attention_dropout=0.5)
        trainer = trainer_for((model, *parts[1:]), DataCollatorForSeq2Seq(parts[1]), tmp_path)
        if checked:
            states = random.getstate(), torch.get_rng_state()
            assert batchwright.check(trainer).findings == ()
            assert random.getstate() == states[0] and torch.get_rng_state().equal(states[1])
            assert all(parameter.grad is None for parameter in model.parameters())
        trainer.train()
        weights.append(torch.nn.utils.parameters_to_vector(model.parameters()))
    assert weights[0].equal(weights[1])


def test_the_report_prints_and_renders_with_the_users_text_kept_as_text(parts, tmp_path):
    report = batchwright.check(trainer_for(parts, DataCollatorForLanguageModeling(parts[1], mlm=False), tmp_path))
    assert report.exit_code == 1
    assert "error: eos-not-learned" in str(report)
    assert "&lt;b&gt;the" in report._repr_html_()
    assert "<b>" not in report._repr_html_()


def test_a_model_and_a_loader_are_checked(parts):
    model, tokenizer, rows = parts
    sound = DataLoader(rows, batch_size=4, collate_fn=DataCollatorForSeq2Seq(tokenizer))
    report = batchwright.check(model=model, dataloader=sound, tokenizer=tokenizer)
    assert report.findings == ()
    assert any("backward" in note for note in report.covered)
    report = batchwright.check(model=model, dataloader=DataLoader(rows, batch_size=4), tokenizer=tokenizer)
    assert [finding.rule for finding in report.errors] == ["ragged-batch"]


@pytest.mark.parametrize("arguments", [{}, {"trainer": "train.py"}, {"model": torch.nn.Linear(1, 1), "dataloader": []}])
def test_a_wrong_call_is_told_what_to_pass(arguments):
    with pytest.raises(batchwright.BatchwrightError, match="check"):
        batchwright.check(**arguments)
