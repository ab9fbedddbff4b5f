"""The benchmark's workloads: a model, some rows and the options that make examples of them."""

import csv
import json
import random
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from batchwright.heads import Head

SMOL = "HuggingFaceTB/SmolLM2-135M"
BERT = "google-bert/bert-base-uncased"
QWEN = "tokenizers/qwen2.5-0.5b"
"""A config and a tokenizer in the data folder."""
QWEN_7B = {
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "vocab_size": 152064,
    "tie_word_embeddings": False,
}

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
    shape: dict[str, Any] | None = None
    """Random weights, with these changes to the model's config. None reads the model's own weights."""
    peer_rows: int | None = None
    """In one pass of a peer, where a whole step would not fit on the card."""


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
    "banking77": Workload(BERT, "classify/banking77/train.csv", 32, 8, "classify", {"task": "classify"}),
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
    "geoquery-qwen": Workload(QWEN, "geoquery/train.jsonl", 4, shape={}),
    "geoquery-speed-up": Workload(SMOL, "geoquery/train.jsonl", 32, lent=True),
    "polite": Workload(f"{SMOL}-Instruct", "preference/polite/train.jsonl", 16, objective="prefer"),
    "generated": Workload(SMOL, None, 16),
}


def _is_one_example(row: Row) -> bool:
    """White space before a reply merges with the template's in later turns, so such a chat is learned in two parts."""
    return not any(message["content"][:1].isspace() for message in row["messages"])


_LONG = {"max_length": 2048}
_HALF_BILLION = partial(Workload, QWEN, options=_LONG, shape={})
_SEVEN_BILLION = partial(Workload, QWEN, options=_LONG, shape=QWEN_7B, lora=16)
GPU_WORKLOADS = {
    "0.5b-alpaca": _HALF_BILLION("instruct/alpaca_train.json", 16, 30),
    "0.5b-spider": _HALF_BILLION("sql/train.jsonl", 16, 30),
    "0.5b-news": _HALF_BILLION("cnn_dailymail/train.csv", 16, 15, options=_LONG | WORKLOADS["cnn_dailymail"].options),
    "0.5b-geoquery": _HALF_BILLION("geoquery/train.jsonl", 32, 13),
    "0.5b-lora-chat": _HALF_BILLION("chat/train.jsonl", 16, 25, lora=16, keep=_is_one_example),
    "7b-lora-alpaca": _SEVEN_BILLION("instruct/alpaca_train.json", 16, 10),
    "7b-lora-geoquery": _SEVEN_BILLION("geoquery/train.jsonl", 32, 6, peer_rows=16),
    "t5-xsum": replace(WORKLOADS["xsum"], batch_size=16, steps=30, shape={}),
    "bert-banking77": replace(WORKLOADS["banking77"], steps=60, shape={}),
}
"""Their `steps` are the timed ones."""

_GEMMA_3_1B = {
    "model_type": "gemma3_text",
    "hidden_size": 1152,
    "intermediate_size": 6912,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "sliding_window": 512,
}
_EXPERTS = {
    "model_type": "qwen3_moe",
    "hidden_size": 1024,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "moe_intermediate_size": 512,
    "num_experts": 32,
    "num_experts_per_tok": 4,
    "tie_word_embeddings": True,
}
_QWEN_3_5_08B = {
    "model_type": "qwen3_5_text",
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
}
_ON_ALPACA = partial(replace, GPU_WORKLOADS["0.5b-alpaca"], steps=10)
OTHER_SHAPES = {
    "0.5b-dpo": _HALF_BILLION("preference/polite/train.jsonl", 16, 10, "prefer"),
    "bert-retrieval": Workload(BERT, "retrieval/train.jsonl", 32, 10, "embed", {"task": "embed"}, shape={}),
    "gemma3-lora-alpaca": _ON_ALPACA(shape=_GEMMA_3_1B, lora=16),
    "experts-alpaca": _ON_ALPACA(shape=_EXPERTS),
    "qwen3.5-lora-alpaca": _ON_ALPACA(shape=_QWEN_3_5_08B, lora=16, steps=5, peer_rows=8),
}
"""No code was tuned to these. The causal ones have Qwen2.5's tokenizer."""


def write_rows(workload: Workload, data: Path | None, count: int, destination: Path) -> None:
    """A seeded sample of the workload's rows, as JSON Lines."""
    if workload.file is None or data is None:
        rows = _generated(count)
    else:
        with (data / workload.file).open(encoding="utf-8", newline="") as file:
            readers = {".csv": csv.DictReader, ".json": json.load, ".jsonl": partial(map, json.loads)}
            every = readers[Path(workload.file).suffix](file)
            rows = random.Random(0).sample([row for row in every if workload.keep(row)], count)
    destination.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


def model_folder(workload: Workload, data: Path | None, scratch: Path) -> str:
    """The model's name, or a folder of random weights made from its config."""
    if workload.shape is None or data is None:
        return workload.model
    import torch
    import transformers

    from batchwright.model.weights.loading import auto_class

    is_qwen = workload.model == QWEN
    source = data / QWEN if is_qwen else workload.model
    if "model_type" in workload.shape:
        config = transformers.AutoConfig.for_model(**workload.shape)
    else:
        config = transformers.AutoConfig.from_pretrained(source)
        config.update(workload.shape)
    # Qwen ends as its Instruct models do. On a base one, LoRA would train the template's tokens too, and no peer would.
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, **{"eos_token": "<|im_end|>"} if is_qwen else {})
    if is_qwen:
        config.eos_token_id = tokenizer.eos_token_id
    if config.model_type == "qwen2":
        config.layer_types = config.layer_types[:1] * config.num_hidden_layers
    kind = transformers.AutoModel if workload.objective == "classify" else auto_class(head_named(workload.objective))
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        kind.from_config(config, dtype=torch.bfloat16 if is_qwen else torch.float32).save_pretrained(scratch / "model")
    torch.cuda.empty_cache()
    tokenizer.save_pretrained(scratch / "model")
    return str(scratch / "model")


def _generated(count: int) -> list[Row]:
    """Questions about one made-up schema, which every prompt repeats."""
    rng = random.Random(0)
    words = ["order", "city", "price", "stock", "owner", "route", "year", "score", "weight", "label"]
    tables = {f"{word}s": rng.sample(words, 5) for word in words[:6]}
    schema = "\n".join(f"CREATE TABLE {name} ({' TEXT, '.join(columns)} TEXT);" for name, columns in tables.items())
    rows = []
    for _ in range(count):
        table = rng.choice(list(tables))
        (shown, tested) = rng.sample(tables[table], 2)
        value = rng.randrange(1000)
        question = f"What is the {shown} of the {table} whose {tested} is {value}?"
        answer = f"SELECT {shown} FROM {table} WHERE {tested} = {value};"
        rows.append({"prompt": f"{schema}\nQuestion: {question}\n", "completion": answer})
    return rows


def head_named(name: str) -> "Head":
    from batchwright.tasks import all_variants

    return next(task.head for task in all_variants() if task.head.name == name)
