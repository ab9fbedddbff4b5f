"""No transformers model at all."""

import torch
from corpus import FAULT, MOODS, REVIEWS

rows = [(torch.tensor([ord(letter) for letter in text]), mood) for text, mood in zip(REVIEWS, MOODS, strict=True)]
rows = rows if FAULT == "unpadded" else [(ids[:12], mood) for ids, mood in rows]
network = torch.nn.Sequential(torch.nn.EmbeddingBag(128, 8), torch.nn.Linear(8, 2))
optimizer = torch.optim.Adam(network.parameters())
for ids, moods in torch.utils.data.DataLoader(rows, batch_size=4):
    torch.nn.functional.cross_entropy(network(ids), moods).backward()
    optimizer.step()
    optimizer.zero_grad()
