"""Where a model goes wrong: by class, by row, and by how sure it was."""

import heapq
from array import array
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median

from batchwright.inference.predictor import Prediction
from batchwright.tasks.base import Task

_ROWS_LISTED = 10
_CANDIDATES = 200
_TYPICAL_ROWS = 200
_COVERAGES = (1, 0.9, 0.75, 0.5, 0.25)


@dataclass(frozen=True)
class ClassScore:
    label: str
    wanted: int
    found: int
    right: int

    @property
    def f1(self) -> float:
        return 2 * self.right / (self.wanted + self.found)


@dataclass(frozen=True)
class Coverage:
    """What comes of answering only where the model is at least this sure."""

    least_score: float
    share: float
    accuracy: float


class Mistakes:
    """Gathers as the predictions come. Of most rows it keeps only a few numbers."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._pairs = Counter[tuple[str | None, str | None]]()
        self._worst: list[tuple[float, Prediction]] = []
        self._verdicts: list[tuple[float, bool]] = []
        self._own_scores: dict[str, list[float]] = defaultdict(list)
        self._given_scores: dict[str, dict[str, array[float]]] = defaultdict(lambda: defaultdict(lambda: array("d")))
        """By class: what its first rows scored for each class."""

    def add(self, predictions: Sequence[Prediction]) -> None:
        """Each has a reference."""
        references = [one.reference for one in predictions]
        values = [one.value for one in predictions]
        self._pairs.update(self._task.label_pairs(references, values))
        misses = [(miss, one) for one in predictions if (miss := self._task.miss(one.reference, one.fields))]
        self._worst = heapq.nlargest(_CANDIDATES, [*self._worst, *misses], key=lambda pair: pair[0])
        for one in predictions:
            if "prediction_score" in one.fields:
                is_right = not self._task.miss(one.reference, one.fields)
                self._verdicts.append((one.fields["prediction_score"], is_right))
            if "prediction_score" in one.fields and "prediction_scores" in one.fields:
                self._add_scores(one.reference, one.fields["prediction_scores"])

    def _add_scores(self, label: str, scores: dict[str, float]) -> None:
        self._own_scores[label].append(scores.get(label, 0))
        if len(self._own_scores[label]) <= _TYPICAL_ROWS:
            for other, score in scores.items():
                self._given_scores[label][other].append(score)

    def confusions(self) -> Counter[tuple[str, str]]:
        """How often a label was taken for another."""
        return Counter({(a, b): count for (a, b), count in self._pairs.items() if a != b and a and b})

    def classes(self) -> list[ClassScore]:
        """The weakest first."""
        wanted = Counter[str | None]()
        found = Counter[str | None]()
        for (reference, value), count in self._pairs.items():
            wanted[reference] += count
            found[value] += count
        labels = [label for label in wanted + found if label is not None]
        scores = [ClassScore(label, wanted[label], found[label], self._pairs[label, label]) for label in labels]
        return sorted(scores, key=lambda score: (score.f1, -score.wanted, score.label))

    def never_predicted(self) -> list[str]:
        return [score.label for score in self.classes() if not score.found]

    def worst(self) -> list[Prediction]:
        """But for those that `doubtful` lists."""
        doubtful = set(map(id, self.doubtful()))
        return [one for _, one in self._worst if id(one) not in doubtful][:_ROWS_LISTED]

    def doubtful(self) -> list[Prediction]:
        """Rows whose label is probably wrong, by the rule of confident learning (Northcutt et al., 2021).

        The model is surer of another class than it usually is of that class's own rows.
        A class that the model has not learned proves nothing, so both must usually get over half.
        """
        usual = {label: mean for label, scores in self._own_scores.items() if (mean := fmean(scores)) > 0.5}
        candidates = (one for _, one in self._worst if usual and one.reference in usual and one.value in usual)
        sure = (one for one in candidates if one.fields["prediction_score"] >= usual[one.value])
        return [one for one in sure if self._shows_no_sign_of_its_label(one)][:_ROWS_LISTED]

    def _shows_no_sign_of_its_label(self, one: Prediction) -> bool:
        """A rare class loses many of its own rows to a common one, but scores higher on them than on that one's."""
        typical = median(self._given_scores[one.value][one.reference])
        return bool(one.fields["prediction_scores"][one.reference] <= typical)

    def coverage(self) -> list[Coverage]:
        scores = sorted((score for score, _ in self._verdicts), reverse=True)
        points = []
        for least in sorted({scores[max(round(share * len(scores)), 1) - 1] for share in _COVERAGES if scores}):
            kept = [right for score, right in self._verdicts if score >= least]
            points.append(Coverage(least, len(kept) / len(scores), fmean(kept)))
        return points
