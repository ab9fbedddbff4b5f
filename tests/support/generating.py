"""Answers from a `Generator`, and those of the plain model."""

import random

import torch

from batchwright.inference.batches import BatchLimits
from batchwright.inference.generation import Generator
from batchwright.model.patching import evaluating
from support.architectures import build

STOPS = [2, 7, 11, 13]


def lively(model_type, **overrides):
    """Weights large enough that an answer depends on every token of its prompt."""
    model = build(model_type, **overrides)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 2:
                parameter.normal_(std=0.25)
    return model.eval()


def prompts(prefix_length, count=9):
    draw = random.Random(0)
    prefix = draw.choices(range(3, 96), k=prefix_length)
    rows = [prefix + draw.choices(range(96), k=draw.randint(1, 12)) for _ in range(count)]
    return [*rows, rows[0], rows[1][:-1] or rows[1]]


def one_at_a_time(model, prompt, most, start=None):
    """With no cache and no padding."""
    answer = []
    while len(answer) < most and not (answer and answer[-1] in STOPS):
        inputs = {"input_ids": prompt, "decoder_input_ids": start + answer} if start else {"input_ids": prompt + answer}
        logits = model(**{name: torch.tensor([ids]) for name, ids in inputs.items()}, use_cache=False).logits
        answer.append(int(logits[0, -1].argmax()))
    return answer


def generate(model, rows, most, start=None, budget=BatchLimits()):  # noqa: B008
    notices = []
    generator = Generator(model, STOPS, budget, notices.append, probe_ids=list(range(20, 36)), start=start)
    with evaluating(model):
        return generator.answers(rows, most, lambda _: None), generator, notices
