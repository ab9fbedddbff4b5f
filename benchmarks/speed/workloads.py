"""The benchmark's workloads: a model, some rows and the options that make examples of them."""

import csv
import json
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

SMOL = "HuggingFaceTB/SmolLM2-135M"
RANDOM_QWEN = "tokenizers/qwen2.5-0.5b"

Row = dict[str, Any]


@dataclass(frozen=True)
class Workload:
    model: str
    file: str | None
    """Under the data folder; None for generated rows."""
    batch_size: int
    steps: int = 2
    objective: str = "causal"
    options: dict[str, Any] = field(default_factory=dict)
    lora: int | None = None
    keep: Callable[[Row], bool] = bool
    lent: bool = False
    """Compare a stock Trainer with and without `speed_up`, not `train` with its peer."""


WORKLOADS = {
    "geoquery": Workload(SMOL, "geoquery/train.jsonl", 32),
    "cnn_dailymail": Workload(
        SMOL,
        "cnn_dailymail/train.csv",
        8,
        options={"input": "{article}\nSummary: ", "target": "highlights"},
        keep=lambda row: len(row["article"]) < 2600,
    ),
    "chat": Workload(f"{SMOL}-Instruct", "chat/train.jsonl", 8),
    "banking77": Workload(
        "google-bert/bert-base-uncased", "classify/banking77/train.csv", 32, 8, "classify", {"task": "classify"}
    ),
    "xsum": Workload(
        "google-t5/t5-small",
        "xsum/train.jsonl",
        8,
        4,
        "seq2seq",
        {"input": "summarize: {document}", "target": "summary"},
    ),
    "sql": Workload(SMOL, "sql/train.jsonl", 8),
    "geoquery-lora": Workload(SMOL, "geoquery/train.jsonl", 16, lora=16),
    "geoquery-qwen": Workload(RANDOM_QWEN, "geoquery/train.jsonl", 4),
    "geoquery-speed-up": Workload(SMOL, "geoquery/train.jsonl", 32, lent=True),
    "polite": Workload(f"{SMOL}-Instruct", "preference/polite/train.jsonl", 16, objective="prefer"),
    "generated": Workload(SMOL, None, 16),
}


def write_rows(workload: Workload, data: Path | None, count: int, destination: Path) -> None:
    """A seeded sample of the workload's rows, as JSON Lines."""
    if workload.file is None or data is None:
        rows = _generated(count)
    else:
        with (data / workload.file).open(encoding="utf-8", newline="") as file:
            every = csv.DictReader(file) if workload.file.endswith(".csv") else map(json.loads, file)
            rows = random.Random(0).sample([row for row in every if workload.keep(row)], count)
    destination.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


def model_folder(workload: Workload, data: Path | None, scratch: Path) -> str:
    """The model's name, or for Qwen a folder of random weights made from its config."""
    if workload.model != RANDOM_QWEN or data is None:
        return workload.model
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    source, folder = data / workload.model, scratch / "qwen"
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(source)).save_pretrained(folder)
    AutoTokenizer.from_pretrained(source).save_pretrained(folder)
    return str(folder)


def _generated(count: int) -> list[Row]:
    """Questions about one made-up schema, which every prompt repeats."""
    rng = random.Random(0)
    words = ["order", "city", "price", "stock", "owner", "route", "year", "score", "weight", "label"]
    tables = {f"{word}s": rng.sample(words, 5) for word in words[:6]}
    schema = "\n".join(f"CREATE TABLE {name} ({' TEXT, '.join(columns)} TEXT);" for name, columns in tables.items())
    rows = []
    for _ in range(count):
        table = rng.choice(list(tables))
        (shown, tested), value = rng.sample(tables[table], 2), rng.randrange(1000)
        question = f"What is the {shown} of the {table} whose {tested} is {value}?"
        answer = f"SELECT {shown} FROM {table} WHERE {tested} = {value};"
        rows.append({"prompt": f"{schema}\nQuestion: {question}\n", "completion": answer})
    return rows
