"""Learn to point at the answer in a passage. A long passage is read in overlapping windows."""

from __future__ import annotations

import re
import string
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import TYPE_CHECKING, Any, Self

from batchwright.example import Labels
from batchwright.objectives.base import (
    Defaults,
    Family,
    Fields,
    ModelFiles,
    ModelOutput,
    Objective,
    TargetKind,
    added_later,
    short,
)
from batchwright.objectives.metrics import Metrics, Scorer, Values

if TYPE_CHECKING:
    from torch import Tensor

    from batchwright.data.records import Record
    from batchwright.encoding.encoder import Prompt

ELSEWHERE = [0, 0]
"""The labels of a window that does not hold the answer."""
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


@dataclass(frozen=True)
class Extract(Objective):
    """Labels: the positions of the answer's first and last token."""

    name = "extract"
    tasks = {"extract": TargetKind.SPAN}
    families = (Family.ENCODER,)
    defaults = Defaults(batch_size=32, rate_at_100m=5e-5, wanted_steps=500, most_epochs=3)
    auto_class = "AutoModelForQuestionAnswering"
    peft_task = "QUESTION_ANS"
    usage = """\
from transformers import AutoModelForQuestionAnswering, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained({model})
inputs = tokenizer('<question>', '<a short passage>', return_tensors='pt')
output = AutoModelForQuestionAnswering.from_pretrained({model})(**inputs)
result = tokenizer.decode(inputs.input_ids[0, output.start_logits.argmax() : output.end_logits.argmax() + 1])"""
    sized_head = per_token = False
    added_fields = ("prediction_start", "prediction_end", "prediction_score")

    longest_answer: int = 30
    """In tokens. The training rows may raise it."""
    may_abstain: bool = False
    """Some training rows have no answer."""
    refuses_blanks: bool = added_later(False)
    """Otherwise a row whose answer is left blank is learned as one that has none."""

    def as_saved(self, model: ModelFiles) -> Self:
        return replace(self, refuses_blanks=True)

    @property
    def usual_length(self) -> int | None:
        return 384

    def head_names(self, labels: Sequence[str]) -> Sequence[str]:
        return ()

    def is_saved_in(self, config: Any, model: ModelFiles) -> bool:
        return any(name.endswith("QuestionAnswering") for name in config.architectures or ())

    def made_up_labels(self, like: Labels) -> Labels:
        return ELSEWHERE

    def read(self, output: Any, mask: Tensor) -> Tensor:
        """[B, L, 2] Padding gets minus infinity. The plain model lets it take a share of the probability."""
        import torch

        logits = torch.stack([output.start_logits, output.end_logits], -1)
        return logits.masked_fill(mask[..., None] == 0, -torch.inf)

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        return super().losses(logits, targets).mean(-1)

    def learned_span(self, labels: Any) -> range:
        return range(0) if labels == ELSEWHERE else range(labels[0], labels[1] + 1)

    def label_text(self, labels: Any, names: Sequence[str]) -> str:
        return "no answer here"

    def decode(self, output: ModelOutput) -> Fields:
        """The span with the highest sum of its two logits, over all windows."""
        windows = (output.prompt, *output.prompt.more_windows)
        parts = output.logits.split([len(window.input_ids) for window in windows])
        best, score, (start, end) = max(self._best_span(*pair) for pair in zip(windows, parts, strict=True))
        least_sure = min(parts, key=lambda logits: float(logits[0].sum()))
        if self.may_abstain and least_sure[0].sum() > best:
            score = float(least_sure.softmax(0)[0].prod())
            return {
                "prediction": "",
                "prediction_start": None,
                "prediction_end": None,
                "prediction_score": short(score),
            }
        text = output.record.passage[start:end]
        start, text = end - len(text.lstrip()), text.strip()  # some tokens hold the space before their word
        span = {"prediction_start": start, "prediction_end": start + len(text)}
        return {"prediction": text, **span, "prediction_score": short(score)}

    def _best_span(self, window: Prompt, logits: Tensor) -> tuple[float, float, tuple[int, int]]:
        """Its summed logits, its probability, and its characters."""
        import torch

        inside = logits[window.passage_at : window.passage_at + len(window.offsets)]
        allowed = torch.ones(len(inside), len(inside), dtype=torch.bool).triu().tril(self.longest_answer - 1)
        sums = (inside[:, :1] + inside[:, 1]).masked_fill(~allowed, -torch.inf)
        first, last = divmod(int(sums.argmax()), len(inside))
        probability = (sums[first, last] - logits.logsumexp(0).sum()).exp()
        return float(sums[first, last]), float(probability), (window.offsets[first][0], window.offsets[last][1])

    def reference(self, record: Record, prompt: Prompt) -> Any:
        return None if record.spans is None else [text for text, _ in record.spans] or [""]

    def scorers(self, labels: Sequence[str]) -> list[Scorer]:
        return [_squad]

    def miss(self, reference: Any, fields: Fields) -> float:
        return 1 - _f1(fields["prediction"], reference)


def _words(answer: str) -> list[str]:
    """As SQuAD's metric compares them: without case, punctuation and English articles."""
    return re.sub(r"\b(a|an|the)\b", " ", answer.lower().translate(_NO_PUNCTUATION)).split()


def _accepted(references: Sequence[str]) -> list[list[str]]:
    return [words for words in map(_words, references) if words] or [[]]


def _f1(prediction: str, references: Sequence[str]) -> float:
    found = _words(prediction)
    return max(
        2 * (Counter(found) & Counter(wanted)).total() / (len(found) + len(wanted)) if found or wanted else 1.0
        for wanted in _accepted(references)
    )


def _squad(predictions: Values, references: Values) -> Metrics:
    pairs = list(zip(predictions, references, strict=True))
    return {
        "exact_match": fmean(_words(found) in _accepted(wanted) for found, wanted in pairs),
        "f1": fmean(_f1(found, wanted) for found, wanted in pairs),
    }
