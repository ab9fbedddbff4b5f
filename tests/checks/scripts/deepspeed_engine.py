"""A loop on `deepspeed.initialize`."""

import deepspeed
from corpus import FAULT, MOODS, REVIEWS
from transformers import AutoModelForSequenceClassification, AutoTokenizer, DataCollatorWithPadding

tokenizer = AutoTokenizer.from_pretrained("models/bert")
model = AutoModelForSequenceClassification.from_pretrained("models/bert")
rows = [{**tokenizer(text), "labels": mood} for text, mood in zip(REVIEWS, MOODS, strict=True)]
config = {"train_batch_size": 6 if FAULT == "sums" else 8, "train_micro_batch_size_per_gpu": 4}
engine, _, loader, _ = deepspeed.initialize(
    model=model, training_data=rows, collate_fn=DataCollatorWithPadding(tokenizer), config=config
)
for batch in loader:
    engine.backward(engine(**batch.to(engine.device)).loss)
    engine.step()
