"""Small runs of `train`, and the update that the plain model says they must make."""

import errno
import io
import json
import os
import random
import signal
from contextlib import redirect_stderr
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file

import batchwright
from batchwright.batching.steps import Steps
from batchwright.example import Example
from batchwright.model.files.source import ModelSource
from batchwright.model.weights.loading import load_model
from support import oracle, tiny
from support.heads import HEADS

OBJECTIVE_OF = {"llama": "causal", "t5": "seq2seq", "bert": "classify"}
LABELS = ("bad", "good", "odd")
# A large rate, so that rounding the weights does not hide an error in the update.
RATE = 100.0
PLAIN_SGD = {"optimizer": "sgd", "learning_rate": RATE, "schedule": "constant", "warmup": 0, "weight_decay": 0}
ONE_STEP = PLAIN_SGD | {"max_steps": 1, "max_grad_norm": 0, "eval_fraction": 0}


def rows(kind, count=12, seed=0):
    """Rows of very different lengths, half of which begin alike."""
    rng = random.Random(seed)

    def words(most):
        return " ".join(rng.choices(tiny.WORDS, k=rng.randint(1, most)))

    prefix = words(12)
    texts = [f"{prefix if i % 2 else ''} {words(20)} {i}".strip() for i in range(count)]
    if kind == "bert":
        return [{"text": text, "label": LABELS[i % 3]} for i, text in enumerate(texts)]
    return [{"prompt": f"{text}?", "completion": f" {words(6)}"} for text in texts]


def write_rows(path, table):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in table), encoding="utf-8")
    return str(path)


def save_model(folder, kind, *, lora=False, **overrides):
    """A tiny model with the head that `rows` needs. With `lora`, an adapter on it whose B matrices are not zero."""
    import transformers

    model = tiny.model(kind, **overrides)
    if kind == "bert":
        model.config.id2label = dict(enumerate(LABELS))
        model = transformers.BertForSequenceClassification(model.config)
    base = Path(folder) / "base" if lora else Path(folder)
    model.save_pretrained(base)
    tiny.tokenizer(kind).save_pretrained(base)
    if not lora:
        return str(base)
    from batchwright.model.weights.lora import LoraChoices, add_lora

    adapted = add_lora(_load(base, kind), HEADS[OBJECTIVE_OF[kind]], LoraChoices(4)).model
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.05)
    adapted.save_pretrained(Path(folder) / "adapter")
    tiny.tokenizer(kind).save_pretrained(Path(folder) / "adapter")
    return str(Path(folder) / "adapter")


def _load(folder, kind):
    return load_model(ModelSource.open(folder), HEADS[OBJECTIVE_OF[kind]], LABELS if kind == "bert" else ())


def trained_vector(folder, kind):
    return torch.cat([p.detach().flatten() for p in _load(folder, kind).model.parameters() if p.requires_grad])


def examples(model, data):
    return [Example(row["input_ids"], row["labels"]) for row in batchwright.prepare(model, data)]


def plain_update(model, data, kind, *, batch_size, steps=1, max_grad_norm=0, rate=RATE):
    """What SGD does to the trained weights, one example at a time."""
    plain, encoded = _load(model, kind).model, examples(model, data)
    trained = [parameter for parameter in plain.parameters() if parameter.requires_grad]
    order, update = Steps(len(encoded), batch_size, 0), 0
    for step in range(1, steps + 1):
        gradient = oracle.one_at_a_time_gradient(plain, [encoded[i] for i in order.rows_of(step)], OBJECTIVE_OF[kind])
        if max_grad_norm:
            assert gradient.norm() > max_grad_norm, "clipping would go untested"
            gradient = gradient * max_grad_norm / (gradient.norm() + 1e-6)
        update = update - rate * gradient
        for parameter, part in zip(trained, gradient.split([p.numel() for p in trained]), strict=True):
            parameter.data -= rate * part.view_as(parameter)
    return update


def update_error(model, output, kind, expected):
    return oracle.relative_error(trained_vector(output, kind) - trained_vector(model, kind), expected)


def weights(folder):
    (file,) = Path(folder).glob("*.safetensors")
    return load_file(file)


def same_weights(first, second):
    first, second = weights(first), weights(second)
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def steps(folder, *keys):
    lines = [json.loads(line) for line in (Path(folder) / "metrics.jsonl").read_text(encoding="utf-8").splitlines()]
    return [tuple(line.get(key) for key in keys) for line in lines] if keys else lines


ENGINES = {
    "ddp": {"engine": "ddp"},
    "fsdp": {"engine": "fsdp"},
    "zero1": {"zero_stage": 1},
    "zero2": {"zero_stage": 2},
    "zero3": {"zero_stage": 3},
    "zero2-offload": {"zero_stage": 2, "offload": True},
    "zero3-offload": {"zero_stage": 3, "offload": True},
}


def train(model, data, output, *, stop_after=None, on_gpu=False, **options):
    """Gives the result, or None if it pressed Ctrl-C during step `stop_after`, and what the run printed."""
    from batchwright.training.step_runner import StepRunner

    one_step = StepRunner.train

    def interrupted(passes, step, rows):
        if step == stop_after and passes.ranks.rank == passes.ranks.count - 1:
            signal.raise_signal(signal.SIGINT)
        return one_step(passes, step, rows)

    options.setdefault("metric_rows", 0)
    with (
        mock.patch.object(StepRunner, "train", interrupted),
        mock.patch.dict(os.environ, ACCELERATE_USE_CPU=str(not on_gpu)),
        redirect_stderr(io.StringIO()) as printed,
    ):
        try:
            return batchwright.train(model, data, output_dir=output, **{"metric_rows": 0} | options), printed.getvalue()
        except (KeyboardInterrupt, SystemExit):
            assert stop_after is not None
            return None, printed.getvalue()


def count_encodings(*arguments, **options):
    from batchwright.dataset import data_source

    with mock.patch.object(data_source, "encode_table", side_effect=data_source.encode_table) as write:
        train(*arguments, **options)
    return write.call_count


def train_while_the_disk_is_full(model, data, output, **options):
    """No model can be saved under `output`."""
    import transformers

    save = transformers.PreTrainedModel.save_pretrained

    def save_elsewhere_only(self, folder, **how):
        if Path(folder).is_relative_to(output):
            raise OSError(errno.ENOSPC, "No space left on device")
        save(self, folder, **how)

    with mock.patch.object(transformers.PreTrainedModel, "save_pretrained", save_elsewhere_only):
        return train(model, data, output, **options)
