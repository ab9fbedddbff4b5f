"""How long `batchwright check` takes beyond the script's own set-up, and how much memory it needs.

    python benchmarks/check_speed.py [--rows 100000] [--tokens 256] [--style trainer|loop]

The script under check loads tokenized rows from disk and hands them to DataCollatorForSeq2Seq, in batches of 8. The
clock runs from its last line of set-up to the finished report. Memory is the process's private memory, sampled as the
rows go by; the memory-mapped data set is not part of it.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
from datasets import Dataset

from batchwright.checks.observations import CheckOptions
from batchwright.checks.script.run import check_script
from batchwright.reports.progress import ProgressDisplay

SET_UP = """
import sys, time, torch
from datasets import load_from_disk
from transformers import AutoTokenizer, DataCollatorForSeq2Seq, LlamaConfig, LlamaForCausalLM
from transformers import Trainer, TrainingArguments

tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M", pad_token="<|endoftext|>")
sizes = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2)
model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes))
rows, collator = load_from_disk(sys.argv[1]), DataCollatorForSeq2Seq(tokenizer)
time.set_up_ended = time.perf_counter(), time.process_time()
"""
STYLES = {
    "trainer": 'Trainer(model, TrainingArguments(sys.argv[1] + "-out"), collator, rows).train()',
    "loop": """
for batch in torch.utils.data.DataLoader(rows, batch_size=8, shuffle=True, collate_fn=collator):
    model(**batch).loss.backward()
""",
}


def write_rows(folder: Path, rows: int, tokens: int) -> None:
    ids = np.random.default_rng(0).integers(100, 40_000, (rows, tokens), dtype=np.int32)
    ids[:, tokens // 2 - 1] = 42
    ids[:, -1] = 0  # a cue, and the end token
    labels = np.where(np.arange(tokens) < tokens // 2, -100, ids).astype(np.int64)
    offsets = pa.array(np.arange(rows + 1, dtype=np.int32) * tokens)
    columns = {"input_ids": ids, "attention_mask": np.ones_like(ids, dtype=np.int8), "labels": labels}
    table = pa.table({name: pa.ListArray.from_arrays(offsets, values.ravel()) for name, values in columns.items()})
    Dataset(table, fingerprint="check-speed").save_to_disk(folder)


def private_mib() -> float:
    memory = psutil.Process().memory_info()
    return (memory.rss - getattr(memory, "shared", 0)) / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--style", choices=STYLES, default="trainer")
    given = parser.parse_args()
    memory = {}
    with tempfile.TemporaryDirectory() as folder, ProgressDisplay() as display:

        def on_progress(split: str, done: int, total: int | None) -> None:
            display.update(split, done, total)
            if (tenth := done * 10 // given.rows) not in memory:
                memory[tenth] = private_mib()

        write_rows(Path(folder, "rows"), given.rows, given.tokens)
        script = Path(folder, "train.py")
        script.write_text(SET_UP + STYLES[given.style], encoding="utf-8")
        report = check_script(script, [str(Path(folder, "rows"))], CheckOptions(on_progress=on_progress))
        wall, cpu = np.subtract((time.perf_counter(), time.process_time()), time.set_up_ended)
    print(*report.covered, *(finding.message for finding in report.findings), report.failure or "", sep="\n")
    print(f"{wall:.1f} s ({cpu:.1f} s of CPU, {os.cpu_count()} cores) for {given.rows:,} rows of {given.tokens} tokens")
    print(f"private memory after a tenth of the rows: {memory[1]:.0f} MiB; after all: {memory[10]:.0f} MiB")


if __name__ == "__main__":
    main()
