"""Time `predict` beside transformers' batched `generate`, on the same prompts and the same loaded model.

    python benchmarks/generation_speed.py FILE [--rows 32] [--tokens 48] [--precision fp32] [--model NAME]

FILE is JSONL with a "prompt" in each row, which ends with a line break. Both sides go from text to text, are greedy,
and stop at the end token or after --tokens. `generate` gets the prompts sorted by length, and its best batch size
counts. Loading the model and one short warm-up of each side are not timed; the probes that `predict` runs are.
"""

import argparse
import json
import platform
import time
from functools import partial
from itertools import islice
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import batchwright
from batchwright.model.device.hardware import DTYPES


def ours(model, tokenizer, prompts, tokens):
    rows = [{"prompt": prompt} for prompt in prompts]
    answered = batchwright.predict(model, rows, tokenizer=tokenizer, input="prompt", max_target_length=tokens)
    return [row["prediction"].strip() for row in answered]


def generate(model, tokenizer, prompts, tokens, batch_size, cache=None):
    ids = tokenizer(prompts)["input_ids"]
    answers = {}
    order = sorted(range(len(ids)), key=lambda row: len(ids[row]))
    for start in range(0, len(order), batch_size):
        rows = order[start : start + batch_size]
        batch = tokenizer.pad({"input_ids": [ids[row] for row in rows]}, padding_side="left", return_tensors="pt")
        written = model.generate(
            **batch.to(model.device),
            do_sample=False,
            max_new_tokens=tokens,
            pad_token_id=tokenizer.pad_token_id,
            cache_implementation=cache,
        )
        texts = tokenizer.batch_decode(written[:, batch["input_ids"].shape[1] :], skip_special_tokens=True)
        answers.update(zip(rows, texts, strict=True))
    return [answers[row].strip() for row in range(len(ids))]


def timed(label, answer, prompts, tokens):
    start = time.perf_counter()
    answers = answer(prompts, tokens)
    seconds = time.perf_counter() - start
    print(f"  {label:<28}{seconds:7.2f} s", flush=True)
    return seconds, answers


def equal(one, other):
    return f"{sum(a == b for a, b in zip(one, other, strict=True))} of {len(one)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--rows", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=48, help="the most in an answer")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--batch-size", type=int, action="append", help="for generate; default: 8, 16 and 32")
    parser.add_argument("--static", action="store_true", help="give generate a static cache, which it compiles")
    arguments = parser.parse_args()
    with arguments.file.open(encoding="utf-8") as file:
        prompts = [json.loads(line)["prompt"] for line in islice(file, arguments.rows)]
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=DTYPES[arguments.precision])
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    print(
        f"{arguments.model}, {arguments.precision}, {len(prompts)} rows, {model.device.type}, "
        f"{torch.get_num_threads()} threads, {platform.system()} {platform.machine()}"
    )
    ours(model, tokenizer, prompts[:2], 2)
    generate(model, tokenizer, prompts[:2], 2, 2)
    seconds, answers = timed("batchwright", partial(ours, model, tokenizer), prompts, arguments.tokens)
    cache = "static" if arguments.static else None
    results = []
    for size in arguments.batch_size or (8, 16, 32):
        answer = partial(generate, model, tokenizer, batch_size=size, cache=cache)
        if cache:
            answer(prompts, arguments.tokens)  # its compilation is not timed
        results.append(timed(f"generate, {size} rows", answer, prompts, arguments.tokens))
    (best, theirs), *others = sorted(results)
    print(f"  {best / seconds:.1f} times as fast as generate at its best; {equal(answers, theirs)} answers are equal")
    for _, other in others:
        print(f"  generate agrees with itself at another batch size on {equal(theirs, other)}")


if __name__ == "__main__":
    main()
