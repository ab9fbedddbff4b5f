"""Tiny finished runs, trained once for the tests of what comes after training."""

import functools
import json
import random
from pathlib import Path

import batchwright
from support.tiny import WORDS


def sentence(index, words=None):
    draw = random.Random(index)
    return " ".join(draw.choices(WORDS, k=words or draw.randint(3, 9)))


def _mood(index):
    return "good" if index % 2 else "bad"


def _tagged(index):
    words = [*sentence(index).split(), "river", "city"]
    return {"tokens": words, "tags": ["O"] * (len(words) - 2) + ["B-LOC", "I-LOC"]}


def _chat(index):
    turns = [("user", sentence(index)), ("assistant", _mood(index))]
    return {"messages": [{"role": role, "content": content} for role, content in turns]}


# name: (model, row by index, options)
JOBS = {
    "causal": (
        "llama",
        lambda i: {"q": sentence(i), "a": f"{_mood(i)} card"},
        {"input": "what is {q}\nanswer: ", "target": "a"},
    ),
    "seq2seq": ("t5", lambda i: {"q": sentence(i), "a": f"{_mood(i)} card"}, {"input": "summary: {q}", "target": "a"}),
    "chat_lora": ("llama", _chat, {"lora": 4}),
    "classify": ("bert", lambda i: {"text": f"{_mood(i)} {sentence(i)}", "label": _mood(i)}, {}),
    "pair_lora": (
        "bert",
        lambda i: {"premise": sentence(i), "hypothesis": sentence(-i - 99), "label": _mood(i)},
        {"lora": 4},
    ),
    "multilabel": ("bert", lambda i: {"text": sentence(i), "labels": [_mood(i), "card"][: 1 + i % 3]}, {}),
    "regress": ("bert", lambda i: {"text": sentence(i), "score": i / 7}, {}),
    "tag": ("bert", _tagged, {}),
    "masked": ("bert", lambda i: {"text": sentence(i, 12)}, {"task": "text"}),
}


def rows(name, count=12, first=100):
    return [JOBS[name][1](index) for index in range(first, first + count)]


def write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(line) + "\n" for line in lines), encoding="utf-8")
    return path


def read_lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


@functools.cache
def trained(name, tiny_folder):
    """The run's folder, which no test may write to. Beside it, `data` holds its train and eval files."""
    kind, _, options = JOBS[name]
    root = Path(tiny_folder(kind)).parent / "runs" / name
    write_lines(root / "data" / "train.jsonl", rows(name, 32, first=0))
    write_lines(root / "data" / "eval.jsonl", rows(name))
    steps = 25 if name in ("causal", "seq2seq", "classify") else 4
    settings = {"max_steps": steps, "batch_size": 8, "learning_rate": 1e-2, "output_dir": root / "run"}
    return batchwright.train(tiny_folder(kind), root / "data", **settings, **options).output_dir
