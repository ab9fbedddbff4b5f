"""Dialogues built by hand: several answers in a row are learned, each closed by the end token and a newline."""

from corpus import FAULT, PAIRS
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

tokenizer = AutoTokenizer.from_pretrained("models/llama", padding_side="left" if FAULT == "left" else "right")
tokenizer.pad_token = tokenizer.eos_token


def encode(row):
    earlier = f"{row['turns'][0]}{row['turns'][1]}</s>\n{row['turns'][2]}"
    limit = 48 if FAULT == "short" else 96
    encoded = tokenizer(earlier + row["turns"][3] + "</s>\n", padding="max_length", truncation=True, max_length=limit)
    labels = [token if real else -100 for token, real in zip(encoded.input_ids, encoded.attention_mask, strict=True)]
    skipped = min(len(tokenizer(earlier).input_ids), limit)
    return {**encoded, "labels": [-100] * skipped + labels[skipped:]}


data = Dataset.from_list([{"turns": [*a, *b]} for a, b in zip(PAIRS[::2], PAIRS[1::2], strict=True)]).map(encode)
Trainer(AutoModelForCausalLM.from_pretrained("models/llama"), TrainingArguments("out"), train_dataset=data).train()
