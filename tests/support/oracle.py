"""The promise's other side: the plain model, one example at a time, with its own loss."""

import random
from contextlib import contextmanager

import torch

from batchwright.batching.grouping import group_examples
from batchwright.batching.layouts import micro_batch
from batchwright.example import IGNORE, Example


def step_examples(objective, seed=0, vocabulary=90, classes=3):
    """Common prefixes, a duplicate, an example that is a prefix of another, and one longer than any tile or window."""
    rng = random.Random(seed)

    def tokens(count):
        return [rng.randrange(5, vocabulary) for _ in range(count)]

    schema, long = tokens(21), tokens(150)
    rows = [schema + tokens(n) for n in (9, 4, 17)] + [tokens(3), tokens(12), schema[:2] + long, schema[:7] + tokens(5)]
    rows += [rows[0], rows[2][:30]]

    def example(ids):
        if objective == "causal":
            start = rng.randrange(1, len(ids))
            return Example(ids, [IGNORE] * start + ids[start:])
        if objective == "seq2seq":
            return Example([*ids, 2], [*tokens(rng.randrange(1, 20)), 2])
        if objective in ("masked", "tag"):
            limit = vocabulary if objective == "masked" else classes
            return Example(ids, [rng.randrange(limit) if i % 3 == 1 else IGNORE for i in range(len(ids))])
        if objective == "multilabel":
            return Example([*ids, 2], [float(rng.random() < 0.5) for _ in range(classes)])
        return Example([*ids, 2], rng.randrange(classes) if objective == "classify" else rng.random())

    return [example(ids) for ids in rows]


def one_at_a_time_gradient(model, examples, objective):
    model.zero_grad()
    total = sum(_items(example, objective) for example in examples)
    for example in examples:
        inputs = {"input_ids": example.input_ids, "labels": example.labels, "token_type_ids": example.token_type_ids}
        tensors = {name: torch.tensor([v], device=model.device) for name, v in inputs.items() if v is not None}
        with _as_freshly_loaded(model):
            (model(**tensors).loss * _items(example, objective) / total).backward()
    return gradient(model)


@contextmanager
def _as_freshly_loaded(model):
    """A short example would turn BigBird to full attention for all later ones."""
    sparse = next((m for m in model.modules() if getattr(m, "attention_type", None) == "block_sparse"), None)
    layers = [(module, module.self) for module in model.modules() if sparse and hasattr(module, "self")]
    yield
    if sparse:
        sparse.set_attention_type("block_sparse")
        for module, attention in layers:
            module.self = attention


def lay_out(examples, plan, max_tokens):
    return [micro_batch(group, plan) for group in group_examples(examples, plan, max_tokens)]


def laid_out_gradient(module, examples, plan, max_tokens):
    module.zero_grad()
    total = sum(plan.head.items(example) for example in examples)
    for batch in lay_out(examples, plan, max_tokens):
        (module(batch) / total).backward()
    return gradient(module.model)


def gradient(model):
    parts = [p.grad if p.grad is not None else torch.zeros_like(p) for p in model.parameters() if p.requires_grad]
    return torch.cat([part.flatten() for part in parts])


def relative_error(found, expected):
    assert expected.norm() > 0
    return max(
        float((found - expected).norm() / expected.norm()), float((found - expected).abs().max() / expected.abs().max())
    )


def _items(example, objective):
    """Counted here, so that the oracle does not lean on the code under test."""
    if objective in ("classify", "multilabel", "regress"):
        return 1
    return sum(label != IGNORE for label in example.labels[objective == "causal" :])
