"""The run's own greedy answers, and how well a runtime agrees with them.

Two right programs round differently, so their answers may part where the run's two likeliest tokens were nearly tied.
An answer that parts anywhere else shows a fault.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor

from batchwright.encoding.chat.template import Message
from batchwright.encoding.codec import Codec
from batchwright.errors import BatchwrightError
from batchwright.exporting.prompting import ChatSample
from batchwright.exporting.report import Agreement
from batchwright.inference.batches import BatchLimits, Ids
from batchwright.inference.generation import Generator
from batchwright.inference.predictor import PROBE_TEXT
from batchwright.model.anatomy import without_adapter
from batchwright.model.comparison import rounding
from batchwright.model.patching import evaluating

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from batchwright.model_types import Model

MOST_TOKENS = 48
# In log-probability. Measured on SmolLM2 in fp16: 0.01. A fault in the weights or positions gives several units.
_ALLOWED = 0.1
_ALLOWED_IN_BF16 = 1.0
_TOKENS_SHOWN = 4


@dataclass(frozen=True)
class RuntimeAnswer:
    text: str
    first_scores: Mapping[int, float]
    """Log-probabilities of the likeliest first tokens, by id. Empty where the runtime tells no ids."""
    was_aborted: bool = False
    """The runtime broke off, as Ollama does when one token keeps coming."""


class Runtime(Protocol):
    name: str

    def prompt_ids(self, messages: Sequence[Message]) -> Ids:
        """What its own template and tokenizer make of the messages."""

    def answer(self, messages: Sequence[Message], most_tokens: int) -> RuntimeAnswer:
        """Greedy, and with no other setting overridden."""


@dataclass(frozen=True)
class RunAnswer:
    sample: ChatSample
    ids: Ids
    """With the stop token, if it reached one."""
    first_scores: Tensor
    """[V] Log-probabilities."""
    leads: list[float]
    """For each token, how far its log-probability is above the second likeliest's."""


class RunAnswers:
    def __init__(
        self,
        model: Model,
        tokenizer: PreTrainedTokenizerBase,
        samples: Sequence[ChatSample],
        stops: Ids,
        most_tokens: int,
    ) -> None:
        """Keeps no reference to the model, so that a runtime has the memory."""
        self._codec = Codec(tokenizer)
        self._stops = stops
        self._rounds_coarsely = rounding(model) > torch.finfo(torch.float16).eps or getattr(
            model, "is_quantized", False
        )
        marks = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        # Runtimes differ in whether they print special tokens and halves of characters.
        self._unprinted = re.compile("|".join(map(re.escape, ["\ufffd", *marks])))
        probe_ids = (self._codec.ids([PROBE_TEXT])[0] * 16)[:16]
        generator = Generator(
            without_adapter(model), stops, BatchLimits(), lambda _: None, probe_ids=probe_ids, start=None
        )
        with evaluating(model):
            answers = generator.answers([sample.ids for sample in samples], most_tokens, lambda _: None)
            self.answers = [_scored(model, *pair) for pair in zip(samples, answers, strict=True)]
        self._most_tokens = most_tokens

    def compare(self, runtime: Runtime, probes: Sequence[ChatSample], weights: str, *, quantized: bool) -> Agreement:
        """Raises where the file is wrong for every user. Of `probes`, only the ids are compared."""
        samples = [answer.sample for answer in self.answers]
        samples += [probe for probe in probes if probe not in samples]
        problems = list(filter(None, (self._id_problem(runtime, sample) for sample in samples)))
        same_ids = len(samples) - len(problems)
        found = [runtime.answer(answer.sample.messages, self._limit(answer)) for answer in self.answers]
        pairs = list(zip(self.answers, found, strict=True))
        gaps = [
            abs(score - float(own.first_scores[token]))
            for own, its in pairs
            for token, score in its.first_scores.items()
        ]
        partings = [(own, step) for own, its in pairs if (step := self._parting(own, its)) is not None]
        difference = float(torch.tensor(gaps).max()) if gaps else None  # torch's maximum keeps a NaN
        allowed = _ALLOWED_IN_BF16 if self._rounds_coarsely or weights == "BF16" else _ALLOWED
        if not quantized and not problems and not (difference or 0) <= allowed:
            raise BatchwrightError(
                f"In {runtime.name} the first token's log-probabilities differ from the run's by {difference:.2g} "
                f"(allowed: {allowed}), so nothing was written.",
                "Try --precision fp32, or a newer llama.cpp.",
            )
        clear_partings = [(own, step) for own, step in partings if own.leads[step] > 2 * allowed]
        problems += [
            f"{runtime.name}'s answer to {own.sample.name} parts from the run's at token {step + 1}, "
            f"{self._codec.decode(own.ids[step : step + 1])!r}, which was no close call."
            for own, step in clear_partings
            if not quantized
        ]
        return Agreement(
            runtime=runtime.name,
            weights=weights,
            prompts=len(samples),
            same_ids=same_ids,
            answers=len(pairs),
            same_answers=len(pairs) - len(partings),
            difference=difference,
            problems=tuple(problems),
            changes_results=quantized and bool(clear_partings),
        )

    def _limit(self, answer: RunAnswer) -> int:
        """An answer that did not stop may have met the model's last position."""
        return self._most_tokens if answer.ids[-1] in self._stops else len(answer.ids)

    def _id_problem(self, runtime: Runtime, sample: ChatSample) -> str | None:
        if (found := runtime.prompt_ids(sample.messages)) == sample.ids:
            return None
        problem = other_ids(runtime.name, sample.name, found, sample.ids, self._codec.tokenizer.convert_ids_to_tokens)
        if sample.is_built_in:
            raise BatchwrightError(
                f"{problem} The model would get other prompts than in training, so nothing was written.",
                f"Try a newer {runtime.name}, or serve an export in --format hf.",
            )
        return problem

    def _parting(self, own: RunAnswer, its: RuntimeAnswer) -> int | None:
        """The index of the run's first token that the runtime did not write. None if the answers are equal."""
        ids = own.ids[:-1] if own.ids[-1] in self._stops else own.ids
        # Runtimes lose text after a broken character, each in its own way.
        sound, broken, _ = self._codec.decode(ids).partition("\ufffd")
        found = self._printed(its.text)
        whole = self._printed(sound)
        if found.startswith(whole) if broken else found == whole:
            return None
        if its.was_aborted and found and whole.startswith(found):
            return None
        written = (self._printed(self._codec.decode(ids[:end])) for end in range(1, len(ids) + 1))
        return next((step for step, text in enumerate(written) if not found.startswith(text)), len(own.ids) - 1)

    def _printed(self, text: str) -> str:
        return self._unprinted.sub("", text).lstrip()


def other_ids(runtime: str, name: str, found: Ids, expected: Ids, tokens: Callable[[Ids], list[str]]) -> str:
    pairs = enumerate(zip(found, expected, strict=False))
    at = next((index for index, (one, other) in pairs if one != other), min(len(found), len(expected)))
    its, own = (tokens(ids[at : at + _TOKENS_SHOWN]) for ids in (found, expected))
    return f"{runtime} gives other token ids for {name}: from token {at + 1} it has {its}, and the run {own}."


def _scored(model: Model, sample: ChatSample, ids: Ids) -> RunAnswer:
    fed = torch.tensor([sample.ids + ids[:-1]], device=model.device)
    scores = model(input_ids=fed).logits[0, -len(ids) :].float().log_softmax(-1).cpu()
    best = scores.topk(2).values
    return RunAnswer(sample, ids, scores[0].clone(), (best[:, 0] - best[:, 1]).tolist())
