"""What the usual fixes cost: the same run twice, once with their labels and once with ours.

    python benchmarks/quality/usual_fix.py geoquery DATA_FOLDER --steps 40
    python benchmarks/quality/usual_fix.py xsum DATA_FOLDER --steps 20

geoquery: labels are masked by the pad id, which is also the end token's, so the end is never learned.
xsum: labels are padded with the pad id to the step's longest, so padding is learned.

Nothing else differs: seed, rows, order and settings are the same, and both models are scored on sound labels.
"""

import argparse
import dataclasses
import json
import tempfile
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import execution_accuracy

import batchwright
from batchwright.example import IGNORE
from batchwright.model.files.source import ModelSource
from batchwright.run.folder import RunFolder
from batchwright.tasks.base import Task


def mask_the_end(examples, tokenizer):
    return [
        dataclasses.replace(example, labels=[IGNORE if i == tokenizer.eos_token_id else i for i in example.labels])
        for example in examples
    ]


def pad_the_labels(examples, tokenizer):
    width = max(len(example.labels) for example in examples)
    return [
        dataclasses.replace(example, labels=example.labels + [tokenizer.pad_token_id] * (width - len(example.labels)))
        for example in examples
    ]


JOBS = {
    "geoquery": ("HuggingFaceTB/SmolLM2-135M", {}, mask_the_end),
    "xsum": ("google-t5/t5-small", {"input": "summarize: {document}", "target": "summary"}, pad_the_labels),
}


def train(options, folder, *, spoiled):
    model, columns, spoil = JOBS[options.job]
    model = options.model or model
    of_a_step = Task.examples
    tokenizer = ModelSource.open(model).tokenizer
    spoiling = mock.patch.object(Task, "examples", lambda *arguments: spoil(of_a_step(*arguments), tokenizer))
    with spoiling if spoiled else nullcontext():
        data = options.data / "train.jsonl"
        batchwright.train(model, data, output_dir=folder, max_steps=options.steps, eval_fraction=0, **columns)
    return folder


def evaluate(options, run):
    def queries(predictions, references):
        database = options.data / "geography.sqlite"
        first_statements = [prediction.partition(";")[0] for prediction in predictions]
        return {
            name: execution_accuracy.score(database, answers, references)["execution_accuracy"]
            for name, answers in (("execution_accuracy", predictions), ("cut_at_the_semicolon", first_statements))
        }

    # A model that never stops costs its whole limit for each row, so the limit is no more than training ever needed.
    limit = RunFolder(Path(run)).record().recipe.longest_answer
    metric = queries if options.job == "geoquery" else None
    data = options.data / "eval.jsonl"
    return batchwright.evaluate(run, data, metric=metric, max_rows=options.eval_rows, max_target_length=limit)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("data", type=Path)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--eval-rows", type=int, help="score only the first N")
    parser.add_argument("--model", help="in place of the job's own")
    parser.add_argument("--ours", type=Path, help="a finished run of as many steps, so as not to train it again")
    options = parser.parse_args(arguments)
    if options.ours and RunFolder(Path(options.ours)).record().metrics["steps"] != options.steps:
        raise SystemExit(f"{options.ours} did not run for {options.steps} steps.")
    with tempfile.TemporaryDirectory() as scratch:
        runs = {
            "batchwright": options.ours or train(options, Path(scratch, "ours"), spoiled=False),
            "usual_fix": train(options, Path(scratch, "usual"), spoiled=True),
        }
        scores = {
            name: evaluate(options, run) | {"train_loss": RunFolder(Path(run)).record().metrics["train_loss"]}
            for name, run in runs.items()
        }
    print(json.dumps({"steps": options.steps, **scores}, indent=2))


if __name__ == "__main__":
    main()
