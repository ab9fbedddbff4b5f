"""Question answering and multiple choice, whose labels and shapes follow other conventions."""

from corpus import FAULT, PAIRS
from transformers import (
    AutoModelForMultipleChoice,
    AutoModelForQuestionAnswering,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
)

tokenizer = AutoTokenizer.from_pretrained("models/bert")
padded = {"padding": "max_length", "max_length": 48}
if FAULT == "choices":
    model = AutoModelForMultipleChoice.from_pretrained("models/bert")
    rows = [{**tokenizer([q, q, q], [a, "bad", "good"], **padded), "label": 0} for q, a in PAIRS]
else:
    model = AutoModelForQuestionAnswering.from_pretrained("models/bert")
    rows = [{**tokenizer(q, a, **padded), "start_positions": 12, "end_positions": 13} for q, a in PAIRS]
Trainer(model, TrainingArguments("out"), train_dataset=rows[:40], eval_dataset=rows[40:]).train()
