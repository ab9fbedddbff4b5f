import random

import pytest
from sklearn.metrics import precision_recall_fscore_support
from sklearn.preprocessing import MultiLabelBinarizer

from batchwright.data.records import Record
from batchwright.data.rows import Place
from batchwright.inference.mistakes import Mistakes
from batchwright.inference.predictor import Prediction
from support.heads import TASKS
from support.runs import rows, trained, write_lines


def gathered(objective, answers):
    """`answers` are pairs of a reference and a prediction's fields. They are added in two parts."""
    mistakes = Mistakes(TASKS[objective])
    made = [
        Prediction(TASKS[objective], Record(Place("f", n)), fields, wanted)
        for n, (wanted, fields) in enumerate(answers, 1)
    ]
    mistakes.add(made[:2])
    mistakes.add(made[2:])
    return mistakes


def chosen(**scores):
    best = max(scores, key=scores.get)
    return {"prediction": best, "prediction_score": scores[best], "prediction_scores": scores}


def lines(predictions):
    return [one.record.place.number for one in predictions]


@pytest.mark.parametrize("objective", ["classify", "multilabel"])
def test_class_scores_are_those_of_scikit_learn(objective):
    draw, size = random.Random(0), 1 if objective == "classify" else 2
    wanted, found = ([draw.sample(labels, size) for _ in range(60)] for labels in ("abcd", "abc"))
    if objective == "classify":
        answers = [(a[0], chosen(**{b[0]: 0.9})) for a, b in zip(wanted, found, strict=True)]
    else:
        answers = [(a, {"prediction": b, "prediction_scores": {}}) for a, b in zip(wanted, found, strict=True)]
    mistakes, binary = gathered(objective, answers), MultiLabelBinarizer().fit(wanted).transform
    _, recall, f1, count = precision_recall_fscore_support(binary(wanted), binary(found), zero_division=0)
    ours = sorted(mistakes.classes(), key=lambda one: one.label)
    assert [one.f1 for one in ours] == pytest.approx(f1) and [one.wanted for one in ours] == list(count)
    assert [one.right / one.wanted for one in ours] == pytest.approx(recall)
    assert mistakes.never_predicted() == ["d"] == [mistakes.classes()[0].label]


def test_a_sure_contradiction_doubts_the_label_and_a_near_miss_or_an_unlearned_class_does_not():
    right = [("a", chosen(a=0.9, b=0.1)), ("b", chosen(a=0.1, b=0.9))] * 8
    wrong = [("a", chosen(a=0.4, b=0.6)), ("a", chosen(a=0.02, b=0.98)), ("c", chosen(b=0.99, c=0.01))]
    mistakes = gathered("classify", [*wrong, *right])
    assert (lines(mistakes.doubtful()), lines(mistakes.worst())) == ([2], [3, 1])


def test_a_rare_class_that_loses_a_row_to_a_common_one_is_not_doubted_for_it():
    common = [("a", chosen(a=0.99, b=0.01))] * 30 + [("a", chosen(a=0.4, b=0.6))] * 5
    rare = [("b", chosen(a=0.05, b=0.95))] * 5
    hard, flipped = ("b", chosen(a=0.93, b=0.07)), ("b", chosen(a=0.995, b=0.005))
    mistakes = gathered("classify", [hard, flipped, *common, *rare])
    assert lines(mistakes.doubtful()) == [2] and 1 in lines(mistakes.worst())


def test_coverage_keeps_every_row_at_or_over_its_score():
    answers = [("a", chosen(a=0.9)), ("a", chosen(a=0.8)), ("b", chosen(a=0.8)), ("b", chosen(a=0.6))]
    points = [(one.least_score, one.share, one.accuracy) for one in gathered("classify", answers).coverage()]
    assert points == [(0.6, 1, 0.5), (0.8, 0.75, 2 / 3), (0.9, 0.25, 1)]


@pytest.mark.parametrize(
    ("objective", "field", "wanted", "found"),
    [
        ("regress", "prediction", 1.0, [1.5, 1.0, -2.0]),
        ("causal", "prediction", "a b c", ["a b x", "a b c ", "x y"]),
        ("tag", "prediction_tags", ["O", "B-X"], [["O", "O"], ["O", "B-X"], ["B-X", None]]),
    ],
)
def test_the_farthest_answer_comes_first_and_a_right_one_not_at_all(objective, field, wanted, found):
    assert lines(gathered(objective, [(wanted, {"prediction": 0, field: one}) for one in found]).worst()) == [3, 1]


def test_evaluate_names_a_flipped_label_by_its_line(tiny_folder, run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = rows("classify", 30, first=0)
    data[6]["label"] = "good"
    write_lines(tmp_path / "r.jsonl", data)
    out = run_cli("evaluate", trained("classify", tiny_folder), "r.jsonl")[1]
    assert "By class" in out and "r.jsonl, line 7" in out.partition("Labels that may be wrong")[2]
