"""Inputs and targets are shifted by the collator; the loss is masked after it is computed."""

import torch
from corpus import FAULT, PAIRS
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained("models/llama")
model = AutoModelForCausalLM.from_pretrained("models/llama").train()
sequences = [torch.tensor([*tokenizer.encode(p + a), tokenizer.eos_token_id]) for p, a in PAIRS]


def collate(rows):
    ids = pad_sequence(rows, batch_first=True, padding_value=tokenizer.eos_token_id)
    mask = pad_sequence([torch.ones(len(row)) for row in rows], batch_first=True)
    return ids[:, :-1], ids[:, 1:], mask


def train_step(x, y, mask):
    logits = model(x, attention_mask=mask[:, :-1]).logits
    if FAULT == "gather":
        losses = -logits.log_softmax(-1).gather(-1, y.unsqueeze(-1)).squeeze(-1)
    else:
        losses = torch.nn.CrossEntropyLoss(reduction="none")(logits.transpose(1, 2), y)
    weights = torch.ones_like(losses) if FAULT == "unmasked" else mask[:, 1:]
    ((losses * weights).sum() / weights.sum()).backward()


optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
batches, step = iter(torch.utils.data.DataLoader(sequences, batch_size=6, collate_fn=collate, drop_last=True)), 0
while step < 5:
    train_step(*next(batches))
    optimizer.step()
    optimizer.zero_grad()
    step += 1
