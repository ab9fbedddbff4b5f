"""Summaries in your own PyTorch loop. Batchwright only encodes the rows and pads the batches.

python examples/plain_loop.py google-t5/t5-small EdinburghNLP/xsum runs/plain-loop
"""

import sys

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import batchwright


def main(name, data, output_dir, epochs=1):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForSeq2SeqLM.from_pretrained(name).to(device).train()

    dataset = batchwright.prepare(name, data, input="summarize: {document}", target="summary", max_rows=2000)
    loader = DataLoader(dataset, batch_size=8, shuffle=True, collate_fn=batchwright.Collator(tokenizer))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)

    for _ in range(epochs):
        for batch in loader:
            loss = model(**{key: tensor.to(device) for key, tensor in batch.items()}).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            print(f"loss {loss.item():.4f}")

    model.save_pretrained(output_dir)
    tokenizer.save_pretrained(output_dir)


if __name__ == "__main__":  # Windows and macOS import this file again in each DataLoader worker
    main(*sys.argv[1:])
