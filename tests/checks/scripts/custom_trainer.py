"""A Trainer subclass that masks the padding, and weighs the rows, in a loss of its own."""

import torch
from corpus import FAULT, PAIRS
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

tokenizer = AutoTokenizer.from_pretrained("models/llama")
tokenizer.add_special_tokens({"pad_token": "<pad>"})
encoded = tokenizer([p + a + tokenizer.eos_token for p, a in PAIRS], padding=True)
data = Dataset.from_dict({**encoded, "labels": encoded.input_ids, "weight": [1.0, 2.0] * 24})


class Weighing(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, **kwargs):
        labels, weight = inputs.pop("labels"), inputs.pop("weight", torch.ones(1))
        outputs = model(**inputs)
        ignored = -100 if FAULT == "pads-count" else tokenizer.pad_token_id
        loss = torch.nn.functional.cross_entropy(outputs.logits[:, :-1].mT, labels[:, 1:], ignore_index=ignored)
        return (loss * weight.mean(), outputs) if return_outputs else loss * weight.mean()


class Outdated(Weighing):
    def compute_loss(self, model, inputs, return_outputs=False):
        return super().compute_loss(model, inputs, return_outputs)


steps = 2 if FAULT == "accumulates" else 1
arguments = TrainingArguments("out", remove_unused_columns=FAULT == "no-weights", gradient_accumulation_steps=steps)
model = AutoModelForCausalLM.from_pretrained("models/llama")
(Outdated if FAULT == "old-signature" else Weighing)(model, arguments, train_dataset=data).train()
