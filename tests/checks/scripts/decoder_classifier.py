"""A classifier, or a regressor, on a causal backbone, from a data frame."""

import pandas as pd
from corpus import FAULT, MOODS, REVIEWS
from datasets import Dataset
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments

tokenizer = AutoTokenizer.from_pretrained("models/llama")
tokenizer.pad_token = None if FAULT == "no-pad" else tokenizer.eos_token
labels = {"names": ["bad", "good"] * 24, "scores": [i / 48 for i in range(48)], "gap": [*MOODS[:-1], None]}
frame = pd.DataFrame({"text": REVIEWS, "label": labels.get(FAULT, MOODS)})
data = Dataset.from_pandas(frame).map(
    lambda rows: tokenizer(rows["text"], padding="max_length", max_length=40), batched=True
)
data = data.train_test_split(test_size=8, seed=0)
model = AutoModelForSequenceClassification.from_pretrained("models/llama", num_labels=1 if FAULT == "scores" else 2)
model.config.pad_token_id = 7 if FAULT == "other-pad" else tokenizer.pad_token_id
train = {"all-splits": data, "frame": frame}.get(FAULT, data["train"])
Trainer(model=model, args=TrainingArguments("out"), train_dataset=train, eval_dataset=data["test"]).train()
