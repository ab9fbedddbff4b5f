"""No DataLoader: batches are cut from a list, and the loss is computed outside the model."""

import random

import torch
import torch.nn.functional as F
from corpus import FAULT, PAIRS
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

tok = AutoTokenizer.from_pretrained("models/llama", padding_side="left" if FAULT == "left" else "right")
tok.pad_token = tok.eos_token
model = GPT2LMHeadModel(GPT2Config(vocab_size=len(tok), n_embd=16, n_layer=1, n_head=2, n_positions=64)).cuda()
optimizer = torch.optim.Adam(model.parameters())
texts = [prompt + answer + tok.eos_token for prompt, answer in PAIRS]
if FAULT == "long-row":
    texts[37] = "the city " * 50 + texts[37]

for epoch in range(1000):
    random.Random(epoch).shuffle(texts)
    for start in range(0, len(texts), 4):
        batch = tok(texts[start : start + 4], padding=True, return_tensors="pt").to("cuda")
        labels = batch.input_ids.clone()
        labels[labels == tok.pad_token_id if FAULT == "by-id" else batch.attention_mask == 0] = -100
        logits = model(**batch).logits
        if FAULT != "no-shift":
            logits, labels = logits[:, :-1].contiguous(), labels[:, 1:].contiguous()
        loss = F.cross_entropy(logits.view(-1, logits.size(-1)), labels.view(-1))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(loss.item(), (logits.argmax(-1) == labels).float().mean())
    torch.save(model.state_dict(), f"epoch{epoch}.pt")
