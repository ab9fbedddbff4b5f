"""One forward pass for each prompt, and its logits as labels, numbers, spans or filled masks."""

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from batchwright.inference.batches import Budget, Notify, by_length, distance, halving, pad_id, padded, tolerance
from batchwright.tasks.base import Prompt
from batchwright.tasks.spans import spans

Fields = dict[str, Any]
"""What `predict` adds to a row."""


class Labeller:
    """Batches by length. The first padded row is run again alone, and if that differs, all rows go alone."""

    def __init__(self, model: Any, budget: Budget, notify: Notify) -> None:
        self._model, self._budget, self._notify = model, budget, notify
        self._pads_safely: bool | None = None

    def fields(
        self, prompts: Sequence[Prompt], read: Callable[[int, Tensor], Fields], on_rows: Callable[[int], None]
    ) -> list[Fields]:
        """`read` takes a prompt's index and its logits."""

        def run(batch: list[int]) -> list[Fields]:
            return list(map(read, batch, self._checked_logits([prompts[row] for row in batch])))

        results: dict[int, Fields] = {}
        lengths = [len(prompt.input_ids) for prompt in prompts]
        for batch in by_length(lengths, self._budget.rows, self._budget.pass_tokens):
            results.update(zip(batch, halving(run, batch), strict=True))
            on_rows(len(batch))
        return [results[row] for row in range(len(prompts))]

    def _checked_logits(self, prompts: Sequence[Prompt]) -> list[Tensor]:
        if self._pads_safely is not False:
            logits = self._logits(prompts)
            if self._pads_safely or len(prompts[0].input_ids) == len(prompts[-1].input_ids):
                return logits
            self._pads_safely = distance(logits[-1], self._logits(prompts[-1:])[0]) <= tolerance(self._model)
            if self._pads_safely:
                return logits
            self._notify("This model reads one row at a time: padding changes its result.")
        return [self._logits([prompt])[0] for prompt in prompts]

    def _logits(self, prompts: Sequence[Prompt]) -> list[Tensor]:
        device = self._model.device
        ids, mask = padded([prompt.input_ids for prompt in prompts], pad_id(self._model), device)
        inputs = {"input_ids": ids, "attention_mask": mask}
        if prompts[0].token_type_ids is not None:
            inputs["token_type_ids"] = padded([prompt.token_type_ids or [] for prompt in prompts], 0, device)[0]
        logits = self._model(**inputs).logits.float().cpu()
        return [row[: len(p.input_ids)] if row.ndim == 2 else row for row, p in zip(logits, prompts, strict=True)]


def one_class(logits: Tensor, labels: Sequence[str]) -> Fields:
    scores = _ranked(logits.softmax(-1), labels)
    best = labels[int(logits.argmax())]
    return {"prediction": best, "prediction_score": scores[best], "prediction_scores": scores}


def several_classes(logits: Tensor, labels: Sequence[str]) -> Fields:
    chosen = [label for label, logit in zip(labels, logits.tolist(), strict=True) if logit > 0]
    return {"prediction": chosen, "prediction_scores": _ranked(logits.sigmoid(), labels)}


def tagged(logits: Tensor, labels: Sequence[str], words: Sequence[str], starts: Sequence[int | None]) -> Fields:
    scores, ids = (values.tolist() for values in torch.max(logits.softmax(-1), dim=-1))
    tags = [None if start is None else labels[ids[start]] for start in starts]
    found = [
        {
            **span._asdict(),
            "text": " ".join(words[span.start : span.end]),
            "score": _short(fmean(scores[start or 0] for start in starts[span.start : span.end])),
        }
        for span in spans(tags, labels)
    ]
    return {"prediction": found, "prediction_tags": tags}


def filled(logits: Tensor, ids: Sequence[int], tokenizer: Any) -> Fields:
    """The likeliest token at each mask."""
    masks = [position for position, token in enumerate(ids) if token == tokenizer.mask_token_id]
    scores, tokens = (values.tolist() for values in torch.max(logits[masks].softmax(-1), dim=-1))
    words = [tokenizer.decode([token]).strip() for token in tokens]
    return {"prediction": words, "prediction_scores": list(map(_short, scores))}


def _ranked(scores: Tensor, labels: Sequence[str]) -> dict[str, float]:
    pairs = sorted(zip(labels, scores.tolist(), strict=True), key=lambda pair: -pair[1])
    return {label: _short(score) for label, score in pairs}


def _short(score: float) -> float:
    return float(f"{score:.6g}")
