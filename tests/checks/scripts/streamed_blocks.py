"""Running text from an endless stream, in blocks, with an end token between documents."""

import itertools

from corpus import FAULT, REVIEWS
from datasets import IterableDataset
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, default_data_collator

tokenizer = AutoTokenizer.from_pretrained("models/llama")
documents = [[*ids, tokenizer.eos_token_id] for ids in tokenizer(REVIEWS).input_ids]


def blocks():
    tokens = itertools.chain.from_iterable(itertools.cycle(documents))
    for number in itertools.count():
        block = list(itertools.islice(tokens, 32))
        block[5] = 9999 if FAULT == "stray-id" and number == 150 else block[5]
        yield {"input_ids": block} | ({} if FAULT == "no-labels" else {"labels": block})


model = AutoModelForCausalLM.from_pretrained("models/llama")
arguments = TrainingArguments("out", max_steps=10**6)
Trainer(model, arguments, default_data_collator, IterableDataset.from_generator(blocks)).train()
