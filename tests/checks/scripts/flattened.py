"""Examples joined into one sequence by the collator."""

from corpus import FAULT, PAIRS
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorWithFlattening, Trainer, TrainingArguments

tokenizer = AutoTokenizer.from_pretrained("models/llama")
model = AutoModelForCausalLM.from_pretrained("models/llama", use_cache=False)
rows = []
for prompt, answer in PAIRS:
    head, tail = tokenizer.encode(prompt), tokenizer.encode(answer + "</s>", add_special_tokens=False)
    rows.append({"input_ids": head + tail, "labels": [-100] * len(head) + tail})


def collate(features):
    batch = DataCollatorWithFlattening(return_position_ids=FAULT != "no-positions")(features)
    return batch | ({"attention_mask": batch["input_ids"] >= 0} if FAULT == "with-mask" else {})


Trainer(model, TrainingArguments("out"), collate, rows).train()
