"""A loop written for torchrun, on tuples from a TensorDataset or on dicts from `datasets`."""

import os

import torch
from corpus import FAULT, MOODS, REVIEWS
from datasets import Dataset
from torch.utils.data import DataLoader, DistributedSampler
from transformers import AutoModelForSequenceClassification, AutoTokenizer

torch.distributed.init_process_group("nccl")
rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(rank)
tokenizer = AutoTokenizer.from_pretrained("models/bert")
column = "mood" if FAULT == "other-name" else "labels"
data = Dataset.from_dict({**tokenizer(REVIEWS, padding=FAULT != "unpadded"), column: MOODS})
data = data if FAULT == "lists" else data.with_format("torch")
loader = DataLoader(data, batch_size=8, sampler=DistributedSampler(data))
model = AutoModelForSequenceClassification.from_pretrained("models/bert").to(rank)
model = torch.compile(torch.nn.parallel.DistributedDataParallel(model, device_ids=[rank]))
optimizer = torch.optim.AdamW(model.parameters())
for epoch in range(2):
    loader.sampler.set_epoch(epoch)
    for batch in loader:
        batch = {name: value.to(rank, non_blocking=True) for name, value in batch.items()}
        loss = model(batch["input_ids"], attention_mask=batch["attention_mask"], labels=batch.get("labels")).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.distributed.all_reduce(loss.detach())
