"""Time the preparation of rows, beside TRL's SFTTrainer, and see how time and memory grow with the rows.

    python benchmarks/prepare_speed.py [--rows 100000] [--large 1000000] [--peer-workers N] [--model NAME]

Both sides start from the same JSONL file and an empty cache, and end with tokens on disk. Each measurement has a
process of its own. Its imports and loading the tokenizer are not timed; the start of workers is. Private memory is the
peak of resident memory less mapped files, with the imports, summed over the process and its workers. Pages that forked
workers share count for each.
"""

import argparse
import json
import multiprocessing
import os
import platform
import random
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

import joblib
import psutil


class Writer:
    """Seeded text whose words are as varied as a language's, since encoding a word again is cheaper than at first."""

    def __init__(self, model):
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(model)
        self.draw = random.Random(0)
        pieces = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
        common = [piece.strip() for piece in pieces if piece.strip().isalpha()]
        rare = ["".join(self.draw.choices(common, k=2)) for _ in range(200_000)]
        self.words = common + rare
        self.odds = list(accumulate(1 / rank for rank in range(1, len(self.words) + 1)))  # Zipf's law

    def text(self, fewest, most):
        words = self.draw.choices(self.words, cum_weights=self.odds, k=self.draw.randint(fewest, most))
        return " ".join(words) + f" {self.draw.randrange(10**6)}."

    def completion(self):
        return {"prompt": f"{self.text(30, 150)}\nAnswer:", "completion": " " + self.text(8, 50)}

    def chat(self):
        messages = [{"role": "system", "content": self.text(8, 20)}]
        for _ in range(self.draw.randint(1, 4)):
            messages.append({"role": "user", "content": self.text(5, 30)})
            messages.append({"role": "assistant", "content": self.text(8, 50)})
        return {"messages": messages}


def write_rows(path, make_row, count):
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(make_row()) + "\n" for _ in range(count))


def ours(model, path, scratch):
    os.environ["BATCHWRIGHT_CACHE"] = scratch
    from batchwright.dataset.dataset import prepare_dataset
    from batchwright.model.files.source import ModelSource
    from batchwright.options import DataOptions

    info = ModelSource.open(model)

    def prepare():
        prepared = prepare_dataset(info, path, DataOptions())
        return prepared.train.tokens + (prepared.eval.tokens if prepared.eval else 0)

    return prepare, lambda tokens: tokens


def trl(model, path, scratch, workers):
    import datasets
    import pyarrow.compute as pc
    import transformers
    from trl import SFTConfig, SFTTrainer

    datasets.disable_progress_bars()
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    # The trainer needs a model, whose size plays no part in preparing rows.
    size = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    tiny = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **size))
    config = SFTConfig(output_dir=scratch, use_cpu=True, bf16=False, report_to=[], dataset_num_proc=workers)

    def prepare():
        rows = datasets.load_dataset("json", data_files=path, split="train", cache_dir=scratch)
        return SFTTrainer(model=tiny, args=config, train_dataset=rows, processing_class=tokenizer).train_dataset

    return prepare, lambda rows: pc.sum(pc.list_value_length(rows.data["input_ids"])).as_py()


def private_memory(process):
    total = 0
    for each in (process, *process.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            memory = each.memory_info()
            total += memory.rss - getattr(memory, "shared", 0)
    return total


def measure(set_up, model, path, scratch, *more):
    prepare, count_tokens = set_up(model, str(path), scratch, *more)
    process = psutil.Process()
    peak = 0
    done = threading.Event()

    def watch():
        nonlocal peak
        while not done.wait(0.25):
            peak = max(peak, private_memory(process))

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    result = prepare()
    seconds = time.perf_counter() - start
    done.set()
    return seconds, max(peak, private_memory(process)) / 2**30, count_tokens(result)


def run(label, set_up, model, path, *more):
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(1, context) as pool:
        seconds, memory, tokens = pool.submit(measure, set_up, model, path, scratch, *more).result()
    print(f"  {label:<36}{seconds:8.1f} s {memory:6.2f} GiB private {tokens:14,} tokens", flush=True)
    return seconds


def compare(make_row, arguments, path):
    model = arguments.model
    rows = arguments.rows
    write_rows(path, make_row, rows)
    seconds = run(f"batchwright, {rows:,} rows", ours, model, path)
    peer = [
        run(f"TRL, dataset_num_proc={workers}", trl, model, path, workers if workers > 1 else None)
        for workers in arguments.peer_workers or sorted({1, joblib.cpu_count()})
    ]
    print(f"  {min(peer) / seconds:.1f} times as fast as TRL at its best")
    if arguments.large:
        write_rows(path, make_row, arguments.large)
        large = run(f"batchwright, {arguments.large:,} rows", ours, model, path)
        print(f"  {arguments.large / rows:.0f} times the rows take {large / seconds:.1f} times as long")


def main():
    kinds = ["completion", "chat"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--large", type=int, default=1_000_000, help="rows in the test of growth; 0 leaves it out")
    parser.add_argument("--kind", choices=kinds, action="append", help="default: both")
    parser.add_argument("--peer-workers", type=int, action="append", help="default: 1, and one for each core")
    arguments = parser.parse_args()
    print(f"{arguments.model}, {joblib.cpu_count()} cores, {platform.system()} {platform.machine()}")
    with tempfile.TemporaryDirectory() as folder:
        for kind in arguments.kind or kinds:
            print(f"{kind} rows")
            compare(getattr(Writer(arguments.model), kind), arguments, Path(folder) / f"{kind}.jsonl")


if __name__ == "__main__":
    main()
