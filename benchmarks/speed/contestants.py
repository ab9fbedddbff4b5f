"""One timed run in this process: `python contestants.py JOB.json CONTESTANT`. Writes its result beside the job.

Everyone gets the same rows, fused AdamW on fp32 weights, clipping at 1 and the model's own dropout. The peer gets our
very tokens and labels. Its `padded` and `single` settings take our steps; `grouped` and `packing` are free to regroup.
A contestant is `ours` or one of those, then a slash and its arithmetic, as in `single/bf16`.
"""

import json
import math
import os
import sys
import time
from pathlib import Path
from typing import Any

import psutil
from workloads import head_named

PACK_LENGTH = 1024


def ours(job: dict[str, Any], scratch: Path) -> dict[str, Any]:
    import batchwright

    settings = {"batch_size": job["batch_size"], "max_steps": job["steps"], "lora": job["lora"]}
    settings |= {"precision": job["precision"], "eval_fraction": 0, "output_dir": scratch / "ours", "overwrite": True}
    folder = batchwright.train(job["model"], job["rows"], **job["options"], **settings).output_dir
    steps = [json.loads(line) for line in (folder / "metrics.jsonl").read_text(encoding="utf-8").splitlines()]
    seconds = [step["seconds"] + step.get("reference_seconds", 0) for step in steps]
    return {"seconds": seconds, "computed_tokens": sum(s["computed_tokens"] for s in steps)}


def peer(job: dict[str, Any], scratch: Path, setting: str) -> dict[str, Any]:
    import transformers

    seconds: list[float] = []

    class Clock(transformers.TrainerCallback):  # type: ignore[misc]
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            self.last = time.perf_counter()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            seconds.append(time.perf_counter() - self.last)
            self.last = time.perf_counter()

    trainer = _trainer(job, scratch, setting)
    trainer.add_callback(Clock)
    trainer.train()
    return {"seconds": seconds}


def _trainer(job: dict[str, Any], scratch: Path, setting: str) -> Any:
    import datasets
    import torch
    import transformers

    import batchwright

    model = load_model(job)
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["model"])
    size = job["batch_size"]
    micro = {"single": 1, "packing": 1, "grouped": max(2, size // 4), "grouped-whole": size}.get(setting, size)
    accumulation = size // micro
    if setting == "packing":
        accumulation = math.ceil(job["tokens"] / (0.9 * PACK_LENGTH) / job["steps"])
    arguments = {
        "output_dir": scratch / "peer",
        "num_train_epochs": 1,
        "per_device_train_batch_size": micro,
        "gradient_accumulation_steps": accumulation,
        "train_sampling_strategy": "group_by_length" if setting.startswith("grouped") else "sequential",
        "optim": "adamw_torch_fused",
        "gradient_checkpointing": False,
        "bf16": job["precision"] == "bf16",
        "use_cpu": not torch.cuda.is_available(),
        "save_strategy": "no",
        "report_to": "none",
    }
    if job["objective"] == "prefer":
        return preference_trainer(job, model, arguments)
    examples = datasets.Dataset.from_list(job["examples"])
    if setting in ("trainer", "speed_up") or job["objective"] != "causal":
        model = batchwright.speed_up(model) if setting == "speed_up" else model
        collator = batchwright.Collator(tokenizer)
        return transformers.Trainer(model, transformers.TrainingArguments(**arguments), collator, examples)
    import trl

    longest = max(PACK_LENGTH, *(len(example["input_ids"]) for example in job["examples"]))
    config = trl.SFTConfig(**arguments, packing=setting == "packing", max_length=longest)
    return trl.SFTTrainer(model, config, train_dataset=examples, processing_class=tokenizer)


def preference_trainer(job: dict[str, Any], model: Any, arguments: dict[str, Any]) -> Any:
    """It runs its reference inside each step. It cannot group by length, so `grouped` only takes quarters of a step."""
    import datasets
    import trl

    from batchwright.model.files.source import ModelSource

    tokenizer = ModelSource.open(job["model"]).tokenizer
    rows = []
    for sides in zip(job["examples"][::2], job["examples"][1::2], strict=True):
        start = sides[0]["labels"].count(-100)
        parts = (sides[0]["input_ids"][:start], *(side["input_ids"][start:] for side in sides))
        rows.append(dict(zip(("prompt", "chosen", "rejected"), map(tokenizer.decode, parts), strict=True)))
    config = trl.DPOConfig(**arguments | {"train_sampling_strategy": "sequential"})
    pairs = datasets.Dataset.from_list(rows)
    return trl.DPOTrainer(model, load_model(job), config, train_dataset=pairs, processing_class=tokenizer)


def load_model(job: dict[str, Any], dtype: Any = None) -> Any:
    import torch

    from batchwright.model.weights.loading import auto_class

    head = {"num_labels": 1 + max(e["labels"] for e in job["examples"])} if job["objective"] == "classify" else {}
    options = {"dtype": dtype or torch.float32, "attn_implementation": job["attention"] or None, **head}
    model = auto_class(head_named(job["objective"])).from_pretrained(job["model"], **options)
    if not job["lora"]:
        return model
    import peft

    return peft.get_peft_model(
        model, peft.LoraConfig(r=job["lora"], target_modules="all-linear", task_type="CAUSAL_LM")
    )


def _peak_bytes() -> int:
    status = Path("/proc/self/status")
    if status.exists():  # getrusage would also count the parent's peak
        return 1024 * int(status.read_text().partition("VmHWM:")[2].split()[0])
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


if __name__ == "__main__":
    job_file = Path(sys.argv[1])
    (setting, _, arithmetic) = sys.argv[2].partition("/")
    precision, _, attention = arithmetic.partition("-")
    job = json.loads(job_file.read_text(encoding="utf-8")) | {"precision": precision, "attention": attention}
    if setting == "ours-stock-products":
        os.environ["BATCHWRIGHT_ONEDNN"] = "0"
    result = ours(job, job_file.parent) if setting.startswith("ours") else peer(job, job_file.parent, setting)
    job_file.with_name("result.json").write_text(json.dumps(result | {"peak_bytes": _peak_bytes()}), encoding="utf-8")
