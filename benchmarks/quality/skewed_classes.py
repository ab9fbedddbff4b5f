"""What --balance and a weighted loss do for rare classes.

    python benchmarks/quality/skewed_classes.py DATA/classify/banking77

Of the first eight classes with 130 rows or more, four keep 130 training rows and four keep 5. Every eval row of those
classes is scored.
"""

import argparse
import csv
import tempfile
from collections import Counter
from pathlib import Path

import batchwright

COMMON = 130
RARE = 5
WAYS = {"balance": {"balance": True}, "weight": {"weight": "rarity"}, "plain": {}}


def read(path: Path) -> list[dict]:
    with path.open(encoding="utf-8", newline="") as file:
        return [{"text": text, "label": label} for text, label in list(csv.reader(file))[1:]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--steps", type=int, default=30)
    arguments = parser.parse_args()
    rows = read(arguments.data / "train.csv")
    classes = [label for label, count in Counter(row["label"] for row in rows).items() if count >= COMMON][:8]
    train = [
        row | {"rarity": 1 / kept}
        for label, kept in zip(classes, [COMMON, RARE] * 4, strict=True)
        for row in [row for row in rows if row["label"] == label][:kept]
    ]
    held_out = [row for row in read(arguments.data / "eval.csv") if row["label"] in classes]
    for name, options in WAYS.items():
        with tempfile.TemporaryDirectory() as folder:
            options = options | {"input": "text", "target": "label", "max_steps": arguments.steps, "eval_fraction": 0}
            batchwright.train(arguments.model, train, output_dir=folder, **options)
            scores = batchwright.evaluate(folder, held_out)
        print(f"{name}: macro F1 {scores['f1']:.3f}, accuracy {scores['accuracy']:.3f}", flush=True)


if __name__ == "__main__":
    main()
