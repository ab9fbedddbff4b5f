"""Metrics that several tasks use, computed by the reference packages.

Shares, ROUGE and correlations run to 1; BLEU and chrF to 100, as sacreBLEU reports them. A metric that is undefined for
the rows is None, and one whose package is absent is named in a notice.
"""

import math
import re
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

from batchwright.errors import BatchwrightError

Answers = Sequence[Any]
Metrics = dict[str, float | None]
Scorer = Callable[[Answers, Answers], Metrics]

_ROUGES = ("rouge1", "rouge2", "rougeL")
_ROWS_AT_ONCE = 32
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # Thai, Lao, Japanese, Chinese


def compute(scorers: Sequence[Scorer], predictions: Answers, references: Answers) -> tuple[Metrics, list[str]]:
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


def exact_match(predictions: Answers, references: Answers) -> Metrics:
    return {"exact_match": fmean(a.strip() == b.strip() for a, b in zip(predictions, references, strict=True))}


class _AnyScript:
    """rouge-score keeps only a-z and 0-9, so it would give every Greek or Chinese answer 0."""

    def tokenize(self, text: str) -> list[str]:
        return re.findall(rf"[{_UNSPACED}]|[^\s!-/:-@\[-`{{-~\u2000-\u206f\u3000-\u303f{_UNSPACED}]+", text.lower())


def rouge(predictions: Answers, references: Answers) -> Metrics:
    from rouge_score import rouge_scorer, tokenizers

    stemming = tokenizers.DefaultTokenizer(True)
    latin = _share_of_letters(references, "a-zA-Z") >= 0.5
    scorer = rouge_scorer.RougeScorer(list(_ROUGES), tokenizer=stemming if latin else _AnyScript())
    sums = dict.fromkeys(_ROUGES, 0.0)
    for answer, reference in zip(predictions, references, strict=True):
        for name, score in scorer.score(reference, answer).items():
            sums[name] += score.fmeasure
    return {name: total / len(references) for name, total in sums.items()}


def translation(predictions: Answers, references: Answers) -> Metrics:
    """chrF and BLEU, from counts that are summed as the rows go by. sacreBLEU would hold every n-gram at once."""
    import sacrebleu

    words = "char" if _share_of_letters(references, _UNSPACED) >= 0.5 else "13a"
    bleu = sacrebleu.BLEU(tokenize=words, force=True)
    parts = [
        bleu.corpus_score(predictions[start : start + _ROWS_AT_ONCE], [references[start : start + _ROWS_AT_ONCE]])
        for start in range(0, len(references), _ROWS_AT_ONCE)
    ]
    whole = bleu.compute_bleu(
        correct=[sum(counts) for counts in zip(*(part.counts for part in parts), strict=True)],
        total=[sum(totals) for totals in zip(*(part.totals for part in parts), strict=True)],
        sys_len=sum(part.sys_len for part in parts),
        ref_len=sum(part.ref_len for part in parts),
        smooth_method=bleu.smooth_method,
    )
    return {"chrf": _chrf(predictions, references), "bleu": whole.score}


def _chrf(predictions: Answers, references: Answers) -> float:
    """As `sacrebleu.corpus_chrf`, whose result has no counts that could be summed."""
    from sacrebleu import CHRF
    from sacrebleu.metrics.helpers import extract_all_char_ngrams

    found = Counter[int]()
    wanted = Counter[int]()
    right = Counter[int]()  # by the n-grams' length
    for texts in zip(predictions, references, strict=True):
        ngrams = (extract_all_char_ngrams(text, CHRF.CHAR_ORDER) for text in texts)
        for order, (answer, reference) in enumerate(zip(*ngrams, strict=True)):
            found[order] += answer.total() if reference else 0
            wanted[order] += reference.total()
            right[order] += (answer & reference).total()
    if not right.total():
        return 0.0
    orders = [order for order in found if found[order]]
    precision = fmean(right[order] / found[order] for order in orders)
    recall = fmean(right[order] / wanted[order] for order in orders)
    return float(100 * (1 + CHRF.BETA**2) * precision * recall / (CHRF.BETA**2 * precision + recall))


def _share_of_letters(texts: Answers, alphabet: str) -> float:
    letters = "".join(filter(str.isalpha, "".join(texts[:1000])))
    return len(re.findall(f"[{alphabet}]", letters)) / len(letters) if letters else float(alphabet != _UNSPACED)


def accuracy_and_f1(predictions: Answers, references: Answers) -> Metrics:
    from sklearn.metrics import accuracy_score, f1_score

    return {
        "accuracy": accuracy_score(references, predictions),
        "f1": f1_score(references, predictions, average="macro", zero_division=0),
    }


def correlations(predictions: Answers, references: Answers) -> Metrics:
    from scipy import stats

    if len(predictions) < 2:
        return {"pearson": None, "spearman": None}
    return {
        "pearson": stats.pearsonr(predictions, references).statistic,
        "spearman": stats.spearmanr(predictions, references).statistic,
    }
