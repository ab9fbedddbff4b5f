"""A module of the user's own around a backbone, a Dataset class, argparse and GradScaler."""

import argparse

import torch
from corpus import MOODS, REVIEWS
from torch import nn
from torch.utils.data import DataLoader, Dataset, SubsetRandomSampler
from transformers import AutoModel, AutoTokenizer

parser = argparse.ArgumentParser()
parser.add_argument("fault", nargs="?")
parser.add_argument("--batch-size", type=int, default=8)
options = parser.parse_args()
assert torch.cuda.is_available(), "needs a GPU"
device = torch.device("cuda:0")
print(torch.cuda.get_device_name(0))
tokenizer = AutoTokenizer.from_pretrained("models/bert")


class Reviews(Dataset):
    def __len__(self):
        return len(REVIEWS)

    def __getitem__(self, index):
        encoded = tokenizer(REVIEWS[index], padding="max_length", max_length=24, return_tensors="pt")
        shape = (1, -1) if options.fault == "unflattened" else (-1,)
        mood = 2 if options.fault == "late-label" and index == 33 else MOODS[index]
        mood = float(mood) if options.fault == "float-label" else mood
        ids, mask = encoded["input_ids"].view(shape), encoded["attention_mask"].view(shape)
        return {"text": REVIEWS[index], "ids": ids, "mask": mask, "target": torch.tensor(mood)}


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        dtype = torch.bfloat16 if options.fault == "half-backbone" else torch.float32
        self.encoder, self.head = AutoModel.from_pretrained("models/bert", torch_dtype=dtype), nn.Linear(32, 2)

    def forward(self, ids, mask):
        _, pooled = self.encoder(ids, None if options.fault == "no-mask" else mask, return_dict=False)
        return self.head(pooled)


model, data = Classifier().to(device), Reviews()
if options.fault == "frozen-backbone":
    model.encoder.requires_grad_(False)
optimizer = torch.optim.AdamW((Classifier() if options.fault == "other-model" else model).parameters())
train_loader = DataLoader(data, options.batch_size, sampler=SubsetRandomSampler(range(40)), pin_memory=True)
valid_loader = DataLoader(data, options.batch_size, sampler=SubsetRandomSampler(range(40, 48)))
scaler, correct = torch.amp.GradScaler("cuda"), 0
for batch in train_loader:
    with torch.autocast("cuda"):
        scores = model(batch["ids"].to(device), batch["mask"].to(device))
        loss = nn.functional.cross_entropy(scores, batch["target"].to(device))
    correct += (torch.max(scores, dim=1)[1] == batch["target"].to(device)).sum().item()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
