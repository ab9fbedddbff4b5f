"""Metrics that several objectives use, computed by the reference packages.

Shares, ROUGE and correlations run to 1; BLEU and chrF to 100, as sacreBLEU reports them. A metric that is undefined for
the rows is None, and one whose package is absent is named in a notice.
"""

import math
import re
import warnings
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

from batchwright.errors import BatchwrightError, require

Values = Sequence[Any]
Metrics = dict[str, float | None]
Scorer = Callable[[Values, Values], Metrics]

_ROUGES = ("rouge1", "rouge2", "rougeL")
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # Thai, Lao, Japanese, Chinese


def compute(scorers: Sequence[Scorer], predictions: Values, references: Values) -> tuple[Metrics, list[str]]:
    """The metrics, and what there is to say about missing ones."""
    metrics: Metrics = {}
    notices = []
    for scorer in scorers:
        try:
            with warnings.catch_warnings(action="ignore"):  # they announce the undefined values that become None
                metrics |= scorer(predictions, references)
        except BatchwrightError as absent:
            notices.append(f"{absent.cause} It is left out. {absent.cure}")
    return {name: finite(value) for name, value in metrics.items()}, notices


def finite(value: Any) -> float | None:
    """JSON has no NaN."""
    return float(value) if value is not None and math.isfinite(value) else None


def exact_match(predictions: Values, references: Values) -> Metrics:
    return {"exact_match": fmean(a.strip() == b.strip() for a, b in zip(predictions, references, strict=True))}


class _AnyScript:
    """rouge-score keeps only a-z and 0-9, so it would give every Greek or Chinese answer 0."""

    def tokenize(self, text: str) -> list[str]:
        return re.findall(rf"[{_UNSPACED}]|[^\s!-/:-@\[-`{{-~\u2000-\u206f\u3000-\u303f{_UNSPACED}]+", text.lower())


def rouge(predictions: Values, references: Values) -> Metrics:
    module = require("rouge_score.rouge_scorer", package="rouge-score", purpose="ROUGE")
    stemming = require("rouge_score.tokenizers", package="rouge-score", purpose="ROUGE").DefaultTokenizer(True)
    latin = _share_of_letters(references, "a-zA-Z") >= 0.5
    scorer = module.RougeScorer(list(_ROUGES), tokenizer=stemming if latin else _AnyScript())
    scores = [scorer.score(reference, answer) for answer, reference in zip(predictions, references, strict=True)]
    return {name: fmean(score[name].fmeasure for score in scores) for name in _ROUGES}


def translation(predictions: Values, references: Values) -> Metrics:
    sacrebleu = require("sacrebleu", package="sacrebleu", purpose="Scoring chrF and BLEU")
    words = "char" if _share_of_letters(references, _UNSPACED) >= 0.5 else "13a"
    return {
        "chrf": sacrebleu.corpus_chrf(predictions, [references]).score,
        "bleu": sacrebleu.corpus_bleu(predictions, [references], tokenize=words, force=True).score,
    }


def _share_of_letters(texts: Values, alphabet: str) -> float:
    letters = "".join(filter(str.isalpha, "".join(texts[:1000])))
    return len(re.findall(f"[{alphabet}]", letters)) / len(letters) if letters else float(alphabet != _UNSPACED)


def sklearn(module: str = "metrics") -> Any:
    return require(f"sklearn.{module}", package="scikit-learn", purpose="Scoring accuracy, F1 and errors")


def accuracy_and_f1(predictions: Values, references: Values) -> Metrics:
    return {
        "accuracy": sklearn().accuracy_score(references, predictions),
        "f1": sklearn().f1_score(references, predictions, average="macro", zero_division=0),
    }
