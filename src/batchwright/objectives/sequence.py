"""Objectives with one prediction for a whole text or pair."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

from batchwright.errors import require
from batchwright.example import Labels
from batchwright.objectives.base import Fields, ModelFiles, ModelOutput, Objective, TargetKind, added_later, short
from batchwright.objectives.metrics import Metrics, Scorer, Values, accuracy_and_f1, sklearn

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor

    from batchwright.data.records import Record
    from batchwright.encoding.encoder import Prompt


class _WholeText(Objective):
    auto_class = "AutoModelForSequenceClassification"
    peft_task = "SEQ_CLS"
    pipeline = "text-classification"
    pipeline_options = ", truncation=True"
    per_token = False

    def is_head_of(self, config: Any) -> bool:
        if any(name.endswith("TokenClassification") for name in config.architectures):
            return False
        stated = getattr(config, "problem_type", None)
        if stated != Multilabel.problem_type and len(config.id2label) == 1:
            stated = Regress.problem_type
        return (stated or Classify.problem_type) == self.problem_type

    def stacked(self, labels: Sequence[Any]) -> NDArray[Any]:
        import numpy as np

        return np.array(labels, dtype=np.float32).reshape(len(labels), -1)


class Classify(_WholeText):
    """Labels: a class id."""

    name = "classify"
    tasks = {"classify": TargetKind.CLASS}
    problem_type = "single_label_classification"
    named_labels = True
    label_type = "int64"
    labels_are_lists = False
    added_fields = ("prediction_score", "prediction_scores")

    def labels_of(self, record: Record, ids: list[int], classes: int) -> Labels:
        return ids[0]

    def label_ids(self, labels: Any, classes: int) -> tuple[NDArray[Any], NDArray[Any]]:
        import numpy as np

        return np.arange(len(labels)), labels.to_numpy()

    def stacked(self, labels: Sequence[Any]) -> NDArray[Any]:
        import numpy as np

        return np.array(labels, dtype=np.int64)

    def label_text(self, labels: Any, names: Sequence[str]) -> str:
        return names[int(labels)]

    def decode(self, output: ModelOutput) -> Fields:
        scores = _ranked(output.logits.softmax(-1), output.labels)
        best = output.labels[int(output.logits.argmax())]
        return {"prediction": best, "prediction_score": scores[best], "prediction_scores": scores}

    def reference(self, record: Record, prompt: Prompt) -> Any:
        return None if record.labels is None else record.labels[0]

    def scorers(self, labels: Sequence[str]) -> list[Scorer]:
        return [accuracy_and_f1]

    def label_pairs(self, references: Sequence[Any], predictions: Sequence[Any]) -> Iterable[tuple[Any, Any]]:
        return zip(references, predictions, strict=True)

    def miss(self, reference: Any, fields: Fields) -> float:
        return 0 if reference == fields["prediction"] else float(fields["prediction_score"])


class Multilabel(_WholeText):
    """Labels: 0.0 or 1.0 for each class."""

    name = "multilabel"
    tasks = {"multilabel": TargetKind.CLASSES}
    problem_type = "multi_label_classification"
    pipeline_options = ", truncation=True, top_k=None"
    named_labels = True
    label_type = "float32"
    added_fields = ("prediction_scores",)

    def labels_of(self, record: Record, ids: list[int], classes: int) -> Labels:
        present = [0.0] * classes
        for label in ids:
            present[label] = 1.0
        return present

    def label_ids(self, labels: Any, classes: int) -> tuple[NDArray[Any], NDArray[Any]]:
        import numpy as np

        return np.divmod(np.flatnonzero(labels.flatten().to_numpy()), classes)

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        from torch.nn import functional

        return functional.binary_cross_entropy_with_logits(logits, targets, reduction="none").mean(-1)

    def label_text(self, labels: Any, names: Sequence[str]) -> str:
        return ", ".join(name for name, present in zip(names, labels, strict=True) if present) or "(no label)"

    def decode(self, output: ModelOutput) -> Fields:
        chosen = [label for label, logit in zip(output.labels, output.logits.tolist(), strict=True) if logit > 0]
        return {"prediction": chosen, "prediction_scores": _ranked(output.logits.sigmoid(), output.labels)}

    def scorers(self, labels: Sequence[str]) -> list[Scorer]:
        return [_label_sets]

    def label_pairs(self, references: Sequence[Any], predictions: Sequence[Any]) -> Iterable[tuple[Any, Any]]:
        for wanted, found in zip(references, predictions, strict=True):
            for label in {*wanted, *found}:
                yield label if label in wanted else None, label if label in found else None

    def miss(self, reference: Any, fields: Fields) -> float:
        wrong, scores = set(reference) ^ set(fields["prediction"]), fields["prediction_scores"]
        return float(sum(abs((label in reference) - scores.get(label, 0)) for label in wrong))


@dataclass(frozen=True)
class Regress(_WholeText):
    """Labels: a number."""

    name = "regress"
    tasks = {"regress": TargetKind.NUMBER}
    problem_type = "regression"
    pipeline_options = ', truncation=True, function_to_apply="none"'
    label_type = "float64"
    labels_are_lists = False
    mixing_cure = "Pass --task regress, which learns the labels of all as numbers."

    logistic: bool = added_later(False)
    """The labels lie between 0 and 1, and the output is their log-odds, as a reranker's is."""
    fits_the_scale: bool = added_later(False, compare=False)

    def as_saved(self, model: ModelFiles) -> Self:
        return replace(self, fits_the_scale=True)

    @property
    def scales_its_output(self) -> bool:
        return self.fits_the_scale and not self.logistic

    @property
    def gives_odds(self) -> bool:
        return self.logistic

    def giving_odds(self) -> Self:
        return replace(self, logistic=True)

    def head_names(self, labels: Sequence[str]) -> Sequence[str]:
        return ("score",)

    def labels_of(self, record: Record, ids: list[int], classes: int) -> Labels:
        assert record.number is not None
        return float(record.number)

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        from torch.nn import functional

        if self.logistic:
            return functional.binary_cross_entropy_with_logits(logits, targets, reduction="none").mean(-1)
        return (logits - targets).square().mean(-1)

    def decode(self, output: ModelOutput) -> Fields:
        return {"prediction": float(output.logits[0])}

    def reference(self, record: Record, prompt: Prompt) -> Any:
        return record.number

    def scorers(self, labels: Sequence[str]) -> list[Scorer]:
        return [_separation] if self.logistic else [_errors, _correlations]

    def miss(self, reference: Any, fields: Fields) -> float:
        found = float(fields["prediction"])
        if self.logistic:
            return max(0.0, -found if reference >= 0.5 else found)
        return abs(float(reference) - found)


def _ranked(scores: Tensor, labels: Sequence[str]) -> dict[str, float]:
    pairs = sorted(zip(labels, scores.tolist(), strict=True), key=lambda pair: -pair[1])
    return {label: short(score) for label, score in pairs}


def _label_sets(predictions: Values, references: Values) -> Metrics:
    names = sorted({name for row in (*predictions, *references) for name in row})
    # With fewer than two columns scikit-learn would take absence for a class, so two empty ones are added.
    binarizer = sklearn("preprocessing").MultiLabelBinarizer(classes=[*names, 0, 1])
    found, wanted = binarizer.fit_transform(predictions), binarizer.transform(references)
    f1 = {
        name: sklearn().f1_score(wanted, found, labels=range(len(names)), average=average, zero_division=0)
        for name, average in (("f1", "macro"), ("micro_f1", "micro"))
        if names
    }
    return {"accuracy": sklearn().accuracy_score(wanted, found), **f1}


def _errors(predictions: Values, references: Values) -> Metrics:
    if not all(map(math.isfinite, predictions)):
        return {"rmse": None}
    return {"rmse": sklearn().root_mean_squared_error(references, predictions)}


def _separation(log_odds: Values, references: Values) -> Metrics:
    wanted = [reference >= 0.5 for reference in references]
    return {
        "accuracy": sklearn().accuracy_score(wanted, [score > 0 for score in log_odds]),
        "auc": sklearn().roc_auc_score(wanted, log_odds) if len(set(wanted)) == 2 else None,
    }


def _correlations(predictions: Values, references: Values) -> Metrics:
    stats = require("scipy.stats", package="scipy", purpose="Scoring correlations")
    if len(predictions) < 2:
        return {"pearson": None, "spearman": None}
    return {
        "pearson": stats.pearsonr(predictions, references).statistic,
        "spearman": stats.spearmanr(predictions, references).statistic,
    }
