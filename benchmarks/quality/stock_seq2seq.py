"""XSum with the stock `Seq2SeqTrainer`, under the settings of one of our runs, and both models' ROUGE.

    python benchmarks/quality/stock_seq2seq.py DATA_FOLDER RUN_FOLDER

The stock side has its own tokenization, collator, sampler, loss and optimizer. Both models, and the one they began
with, are scored by `batchwright.evaluate` with the same greedy decoding. This compares quality, not speed: to spare
CPU time the stock side takes rows one at a time, which avoids padding, and borrows our CPU kernels.

"ours_minus_stock" is each ROUGE's mean difference, with a 95% interval from resampling the eval rows in pairs. It shows
how far the choice of rows could move the difference, and says nothing of another seed.
"""

import argparse
import json
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import transformers

import batchwright
from batchwright import metrics
from batchwright.model.cpu.allocator import keep_freed_memory
from batchwright.model.cpu.dispatch import use_cpu_kernels
from batchwright.model.patching import Patches
from batchwright.run.folder import RunFolder

PROMPT = "summarize: {document}"
ROUGES = ("rouge1", "rouge2", "rougeL")
RESAMPLES = 10_000


def train_stock(record, rows, rows_at_once, folder):
    settings = record.settings
    lengths = record.recipe
    tokenizer = transformers.AutoTokenizer.from_pretrained(record.model)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(record.model)

    def encode(row):
        source = tokenizer(PROMPT.format(**row), truncation=True, max_length=lengths.max_length)
        target = tokenizer(text_target=row["summary"], truncation=True, max_length=lengths.max_target_length)
        return {**source, "labels": target["input_ids"]}

    arguments = transformers.Seq2SeqTrainingArguments(
        folder,
        per_device_train_batch_size=rows_at_once,
        gradient_accumulation_steps=settings["batch_size"] // rows_at_once,
        lr_scheduler_type=settings["schedule"].replace("constant", "constant_with_warmup"),
        warmup_steps=settings["warmup"],
        save_strategy="no",
        logging_steps=10,
        disable_tqdm=True,
        **{name: settings[name] for name in ("max_steps", "learning_rate", "weight_decay", "max_grad_norm", "seed")},
    )
    trainer = transformers.Seq2SeqTrainer(
        model,
        arguments,
        train_dataset=list(map(encode, rows)),
        data_collator=transformers.DataCollatorForSeq2Seq(tokenizer, model),
        processing_class=tokenizer,
    )
    kernels = Patches(model)
    use_cpu_kernels(kernels, model, model.device)
    with kernels.applied(), keep_freed_memory():
        trainer.train()
    trainer.save_model()


def score(model, record, file):
    """The model's metrics, and those of each row alone."""
    recipe = record.recipe
    by_row = []

    def keep_rows(predictions, references):
        by_row.extend(
            metrics.compute([metrics.rouge], [a], [b])[0] for a, b in zip(predictions, references, strict=True)
        )
        return {}

    lengths = {"max_length": recipe.max_length, "max_target_length": recipe.answer_limit()}
    return batchwright.evaluate(model, file, input=PROMPT, target="summary", metric=keep_rows, **lengths), by_row


def paired_difference(ours, theirs, name):
    differences = np.array([a[name] - b[name] for a, b in zip(ours, theirs, strict=True)])
    means = np.random.default_rng(0).choice(differences, (RESAMPLES, len(differences))).mean(axis=1)
    return {"mean": differences.mean(), "interval": np.percentile(means, [2.5, 97.5]).tolist()}


def _refuse_unlike(record, rows, rows_at_once):
    settings = record.settings
    conditions = {
        f"--input {PROMPT!r}": record.data_options["input"] == [PROMPT],
        "all of train.jsonl": record.summary["train"]["rows"] == len(rows),
        "full fine-tuning with AdamW": settings["optimizer"] == "adamw" and not settings["lora"],
        "a batch size that --rows-at-once divides": settings["batch_size"] % rows_at_once == 0,
    }
    if unmet := [condition for condition, met in conditions.items() if not met]:
        raise SystemExit(f"For a fair comparison the run needs {'; '.join(unmet)}.")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("run", type=Path)
    parser.add_argument("--rows-at-once", type=int, default=1, help="the stock side's micro-batch")
    options = parser.parse_args(arguments)
    record = RunFolder(Path(options.run)).record()
    with (options.data / "train.jsonl").open(encoding="utf-8") as file:
        rows = [json.loads(line) for line in file]
    _refuse_unlike(record, rows, options.rows_at_once)

    scores = {}
    by_row = {}
    with tempfile.TemporaryDirectory() as stock, redirect_stdout(sys.stderr):
        train_stock(record, rows, options.rows_at_once, stock)
        for name, model in {"before": record.model, "batchwright": options.run, "stock": stock}.items():
            scores[name], by_row[name] = score(model, record, options.data / "eval.jsonl")
    settings = {name: record.settings[name] for name in ("max_steps", "batch_size", "learning_rate", "warmup")}
    differences = {name: paired_difference(by_row["batchwright"], by_row["stock"], name) for name in ROUGES}
    print(json.dumps({"settings": settings, **scores, "ours_minus_stock": differences}, indent=2))


if __name__ == "__main__":
    main()
