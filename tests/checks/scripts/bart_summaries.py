"""Seq2SeqTrainer on BART, generating at evaluation."""

import numpy as np
from corpus import FAULT, PAIRS
from datasets import Dataset
from transformers import (
    AutoTokenizer,
    BartConfig,
    BartForConditionalGeneration,
    DataCollatorForSeq2Seq,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
)

tokenizer = AutoTokenizer.from_pretrained("models/llama", pad_token="<pad>")
sizes = {f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "attention_heads", "ffn_dim")}
ids = {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": 1, "decoder_start_token_id": 1, "forced_eos_token_id": 1}
model = BartForConditionalGeneration(BartConfig(vocab_size=len(tokenizer), d_model=16, **sizes, **ids))


def encode(row):
    encoded = tokenizer(row["source"], text_target=row["target"] + "</s>")
    if FAULT == "same-step":
        encoded = tokenizer(row["source"], text_target=row["target"] + "</s>", padding="max_length", max_length=48)
        encoded["decoder_input_ids"] = encoded["labels"]
        encoded["labels"] = [-100 if token == tokenizer.pad_token_id else token for token in encoded["labels"]]
    return encoded


def compute_metrics(result):
    clean = (lambda ids: ids) if FAULT == "raw-decode" else (lambda ids: np.where(ids < 0, tokenizer.pad_token_id, ids))
    guesses, answers = (tokenizer.batch_decode(clean(ids)) for ids in (result.predictions, result.label_ids))
    return {"exact": np.mean([guess == answer for guess, answer in zip(guesses, answers, strict=True)])}


data = Dataset.from_list([{"source": s, "target": t} for s, t in PAIRS]).train_test_split(test_size=12, seed=0)
data = data.map(encode)
trainer = Seq2SeqTrainer(
    model,
    Seq2SeqTrainingArguments("out", predict_with_generate=True, generation_max_length=6),
    DataCollatorForSeq2Seq(tokenizer),
    data["train"],
    data["test"],
    compute_metrics=compute_metrics,
)
if FAULT == "baseline":
    print(trainer.evaluate())
trainer.train()
