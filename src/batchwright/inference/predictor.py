"""Records to predictions, for any task, by a run's recipe."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor

from batchwright.data.records import Record
from batchwright.data.rows import BadRow
from batchwright.errors import BatchwrightError
from batchwright.inference import labelling
from batchwright.inference.batches import Budget, Ids, Notify, fast_kernels
from batchwright.inference.generation import Generator
from batchwright.inference.labelling import Fields, Labeller
from batchwright.model_info import ModelInfo
from batchwright.modeling.anatomy import without_adapter
from batchwright.modeling.patching import evaluating
from batchwright.preparation.preamble import PART_NAMES, preamble_of
from batchwright.preparation.recipe import Recipe
from batchwright.tasks.base import Prompt
from batchwright.tasks.codec import Codec
from batchwright.tasks.frame import Frame

_UNTRAINED_ANSWER_TOKENS, _LEAST_ANSWER_TOKENS = 256, 64
PROBE_TEXT = "what is the capital of the state, and how many rivers are in it? please count all of them to answer"
_CONTEXT_TOKENS = 4
# Blank lines and one separating space go; the indentation of code stays.
_LEADING_SPACE = re.compile(r"\A(?:\s*\n)?(?: (?=\S))?")


@dataclass(frozen=True)
class Prediction:
    record: Record
    fields: Fields
    reference: Any
    """The row's own answer, label, labels, number or tags; None if it has none."""

    @property
    def value(self) -> Any:
        """In the form of `reference`."""
        return self.fields.get("prediction_tags", self.fields["prediction"])


def answer_limit(recipe: Recipe) -> int:
    """Twice the longest answer in training, so that a model which rambles does not cost a whole context."""
    longest, stated = recipe.settings.longest_answer, recipe.settings.max_target_length
    limit = max(2 * longest, _LEAST_ANSWER_TOKENS) if longest else _UNTRAINED_ANSWER_TOKENS
    return min(limit, stated or limit)


def stop_tokens(model: Any, recipe: Recipe | None) -> list[int]:
    """The taught ones first, then the model's own."""
    own = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    own = [own] if isinstance(own, int) else own or []
    return list(dict.fromkeys([*(recipe.stop_token_ids if recipe else ()), *own]))


class Predictor:
    def __init__(
        self,
        model: Any,
        info: ModelInfo,
        recipe: Recipe,
        budget: Budget,
        notify: Notify,
        most_tokens: int | None,
        *,
        expects: Collection[str] = (),
    ) -> None:
        """`expects` names the parts of a preamble that every training row had."""
        self._expects = expects
        self.model, self.recipe, self.budget, self.notify = model, recipe, budget, notify
        self.task = recipe.task(info)
        self._inner, self._info = without_adapter(model), info
        self._most_tokens = most_tokens or answer_limit(recipe)
        self._stops = stop_tokens(self._inner, recipe)
        self._labeller = Labeller(self._inner, budget, notify)
        self._counts = Counter[str]()

    def predict(self, records: Sequence[Record], on_rows: Callable[[int], None]) -> list[Prediction | BadRow]:
        """One result for each record, in order. `on_rows` is told how many more are done."""
        results = [self._usable(*pair) for pair in zip(records, self.task.prompts(records), strict=True)]
        usable = [
            (record, prompt) for record, prompt in zip(records, results, strict=True) if isinstance(prompt, Prompt)
        ]
        with evaluating(self.model), fast_kernels(self._inner):
            fields = iter(self._fields(usable, on_rows) if usable else ())
        self._counts.update(rows=len(usable), cut=sum(bool(prompt.cuts) for _, prompt in usable))
        for conversation in filter(None, (record.conversation for record, _ in usable)):
            self._counts.update(set(self._expects) - preamble_of(conversation).keys())
        return [
            prompt if isinstance(prompt, BadRow) else Prediction(record, next(fields), self._reference(record, prompt))
            for record, prompt in zip(records, results, strict=True)
        ]

    def findings(self) -> list[str]:
        """What the rows so far have lost."""
        rows, cut, unfinished = (self._counts[name] for name in ("rows", "cut", "unfinished"))
        limit = self.recipe.settings.max_length
        sentences = [f"{cut:,} of {rows:,} inputs were cut to fit {limit} tokens (--max-length)."] if cut else []
        sentences += [
            f"Every training row had {PART_NAMES[part]}, and {lacking:,} of these {rows:,} have none. "
            f"A column named {part!r} in DATA supplies that."
            for part in self._expects
            if (lacking := self._counts[part])
        ]
        if unfinished:
            sentences.append(
                f"{unfinished:,} of {rows:,} answers did not stop by themselves within {self._most_tokens:,} tokens "
                "(--max-target-length) or the model's last position."
            )
        return sentences

    def _usable(self, record: Record, prompt: Prompt | BadRow) -> Prompt | BadRow:
        if isinstance(prompt, BadRow):
            return prompt
        tokenizer, size = self._info.tokenizer, self._info.vocabulary_size
        if size is not None and (token := max(prompt.input_ids)) >= size:
            problem = f"the model has no embedding for the token {tokenizer.convert_ids_to_tokens(token)!r}"
            return BadRow(record.place, problem, "Use the model's own tokenizer.")
        if self.recipe.objective == "masked" and tokenizer.mask_token_id not in prompt.input_ids:
            return BadRow(record.place, "the text has no gap to fill", f"Write {tokenizer.mask_token} for each.")
        return prompt

    def _reference(self, record: Record, prompt: Prompt) -> Any:
        if record.labels is not None:
            return record.labels[0] if self.recipe.objective == "classify" else list(record.labels)
        return prompt.reference if record.number is None else record.number

    def _fields(self, rows: Sequence[tuple[Record, Prompt]], on_rows: Callable[[int], None]) -> list[Fields]:
        prompts = [prompt for _, prompt in rows]
        if self.recipe.objective not in ("causal", "seq2seq"):
            return self._labeller.fields(prompts, lambda row, logits: self._read(*rows[row], logits), on_rows)
        answers = self._generator.answers([prompt.input_ids for prompt in prompts], self._most_tokens, on_rows)
        return [self._answer(prompt.input_ids, ids) for prompt, ids in zip(prompts, answers, strict=True)]

    def _read(self, record: Record, prompt: Prompt, logits: Tensor) -> Fields:
        objective, labels = self.recipe.objective, self.recipe.labels
        if not logits.isfinite().all():
            raise BatchwrightError(
                f"{record.place}: the model's output is not finite.", "Try --precision fp32, or check its weights."
            )
        if objective == "regress":
            return {"prediction": float(logits[0])}
        if objective == "masked":
            return labelling.filled(logits, prompt.input_ids, self._info.tokenizer)
        if objective == "tag":
            return labelling.tagged(logits, labels, record.words or (), prompt.word_starts or ())
        return (labelling.one_class if objective == "classify" else labelling.several_classes)(logits, labels)

    def _answer(self, prompt: Ids, ids: Ids) -> Fields:
        stopped = ids[-1] in self._stops
        self._counts["unfinished"] += not stopped
        ids = ids[:-1] if stopped else ids
        # Decoded alone, a SentencePiece answer would lose its first space.
        context = prompt[-_CONTEXT_TOKENS:] if self.recipe.objective == "causal" else []
        before, whole = self._decode(context), self._decode(context + ids)
        text = whole[len(before) :] if whole.startswith(before) else self._decode(ids)
        if self.recipe.columns.task == "generate":
            text = _LEADING_SPACE.sub("", text.rstrip())
        return {"prediction": text, "prediction_stopped": stopped}

    def _decode(self, ids: Ids) -> str:
        tokenizer = self._info.tokenizer
        return str(tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    @cached_property
    def _generator(self) -> Generator:
        probe_ids = list(islice(cycle(Codec(self._info.tokenizer).ids([PROBE_TEXT])[0]), 16))
        start = self._decoder_start() if self.recipe.objective == "seq2seq" else None
        return Generator(self._inner, self._stops, self.budget, self.notify, probe_ids=probe_ids, start=start)

    def _decoder_start(self) -> Ids:
        """What training feeds before an answer's first word: a start token, and BART's <s> or a language's code."""
        frame = Frame.around_text(Codec(self._info.tokenizer, target=True))
        if not hasattr(self._inner, "prepare_decoder_input_ids_from_labels"):
            return [self._inner.config.decoder_start_token_id, *frame.head]
        labels = torch.tensor([frame.head + frame.codec.ids(["a"])[0] + frame.tail])
        return list(self._inner.prepare_decoder_input_ids_from_labels(labels=labels)[0, : len(frame.head) + 1].tolist())
