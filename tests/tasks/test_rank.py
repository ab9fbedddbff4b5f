import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder
from sklearn.metrics import ndcg_score

import batchwright
from batchwright.errors import BatchwrightError
from batchwright.run.folder import RunFolder
from support import oracle, tiny, training
from support.runs import sentence

QUERIES = [sentence(number) for number in range(4)]
PAIRS = [{"query": QUERIES[number // 2], "passage": sentence(-number - 1), "label": number % 2} for number in range(8)]
TEXTS = [(row["query"], row["passage"]) for row in PAIRS]
SHAPES = {
    "labels": PAIRS,
    "flags": [row | {"label": ("no", "yes")[row["label"]]} for row in PAIRS],
    "grades": [row | {"label": 1 + 4 * row["label"]} for row in PAIRS],
    "triples": [
        {"query": query, "positive": PAIRS[2 * number + 1]["passage"], "negative": PAIRS[2 * number]["passage"]}
        for number, query in enumerate(QUERIES)
    ],
    "lists": [
        {"query": query, "pos": [PAIRS[2 * number + 1]["passage"]], "neg": [PAIRS[2 * number]["passage"]]}
        for number, query in enumerate(QUERIES)
    ],
}


def load(folder):
    return transformers.AutoModelForSequenceClassification.from_pretrained(folder)


def vector(folder):
    return torch.cat([parameter.detach().flatten() for parameter in load(folder).parameters()])


def task_of_run(result):
    return RunFolder(result.output_dir).record().recipe.columns.task


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reranker")
    config = tiny.model("bert", num_labels=1, initializer_range=0.2).config
    transformers.BertForSequenceClassification(config).save_pretrained(folder)
    tiny.tokenizer("bert").save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    ("shape", "options"),
    [*((shape, {}) for shape in SHAPES), ("triples", {"layout": "padded", "micro_batch_tokens": 40})],
)
def test_a_step_trains_the_rerankers_own_head_by_the_logistic_loss(shape, options, reranker, out):
    plain, tokenizer = load(reranker), tiny.tokenizer("bert")
    scores = torch.cat([plain(**tokenizer(*pair, return_tensors="pt")).logits[0] for pair in TEXTS])
    labels = torch.tensor([float(row["label"]) for row in PAIRS])
    torch.nn.functional.binary_cross_entropy_with_logits(scores, labels).backward()
    training.train(reranker, SHAPES[shape], out, batch_size=8, **training.ONE_STEP, **options)
    assert oracle.relative_error(vector(out) - vector(reranker), -training.RATE * oracle.gradient(plain)) < 1e-4


@pytest.mark.parametrize("shape", ["labels", "triples"])
def test_a_plain_encoder_becomes_a_cross_encoder_and_goes_on_as_one_with_rows_of_any_shape(
    shape, tiny_folder, tmp_path
):
    options = {"metric_rows": None, "max_steps": 2, "learning_rate": 0.01}
    rows = SHAPES[shape]
    first, _ = training.train(tiny_folder("bert"), rows, tmp_path / "first", task="rank", eval_data=rows, **options)
    asked = [{"query": query, "passage": passage} for query, passage in TEXTS]
    ours = [row["prediction"] for row in batchwright.predict(first.output_dir, asked)]
    assert ours == pytest.approx(CrossEncoder(str(first.output_dir)).predict(TEXTS).tolist(), abs=1e-5)
    assert batchwright.predict(first.output_dir, text=TEXTS[0])[0]["prediction"] == pytest.approx(ours[0], abs=1e-5)

    other = SHAPES["triples" if shape == "labels" else "labels"]
    second, _ = training.train(first.output_dir, other, tmp_path / "second", eval_data=other, **options)
    evaluated = batchwright.evaluate(first.output_dir, other)
    assert task_of_run(second) == "rank"
    for name in ("auc", "accuracy", "mrr_at_10", "ndcg_at_10"):
        assert second.metrics[f"{name}_before"] == evaluated[name] == pytest.approx(first.metrics[name], rel=1e-5)


def test_each_querys_passages_are_ranked_among_themselves(reranker):
    rows = [{"query": QUERIES[n % 3], "passage": sentence(-n - 1), "score": n % 4} for n in range(15)]
    scores = [row["prediction"] for row in batchwright.predict(reranker, rows)]
    grades = [row["score"] for row in rows]
    expected = ndcg_score([grades[start::3] for start in range(3)], [scores[start::3] for start in range(3)], k=10)
    assert batchwright.evaluate(reranker, rows)["ndcg_at_10"] == pytest.approx(expected)


def test_a_querys_pairs_stay_on_one_side_of_the_hold_out(reranker):
    rows = [{"query": f"what {n // 4}", "passage": f"{sentence(-n - 1)} {n}", "label": n % 4 == 0} for n in range(80)]
    sides = batchwright.prepare(reranker, rows, eval_fraction=0.25)
    end = tiny.tokenizer("bert").sep_token_id
    trained, held = ({tuple(ids[: ids.index(end)]) for ids in sides[side]["input_ids"]} for side in ("train", "eval"))
    assert held and not trained & held


def test_numbers_for_two_sentences_stay_numbers_on_a_model_that_is_not_known_as_a_cross_encoder(reranker, out):
    rows = [{"sentence1": a, "sentence2": b, "score": number / 2} for number, (a, b) in enumerate(TEXTS)]
    assert task_of_run(training.train(reranker, rows, out, max_steps=1)[0]) == "regress"


@pytest.mark.parametrize(
    ("rows", "cure"),
    [
        ([{"query": query, "positive": passage} for query, passage in TEXTS], "embed"),
        ([row | {"label": ("far", "near")[row["label"]]} for row in PAIRS], "classify"),
    ],
)
def test_rows_that_its_head_cannot_learn_are_refused_until_a_task_is_named(rows, cure, reranker, out):
    with pytest.raises(BatchwrightError, match=f"(?s)gives one score.*--task {cure}"):
        training.train(reranker, rows, out, max_steps=1)
    training.train(reranker, rows, out, max_steps=1, task=cure)


def test_an_eval_grade_beyond_the_scale_of_training_is_refused_with_its_place(reranker, out):
    with pytest.raises(BatchwrightError, match=r"row 2.*not from 0 to 1"):
        training.train(reranker, PAIRS, out, max_steps=1, eval_data=SHAPES["grades"])


@pytest.mark.parametrize("shape", ["labels", "triples"])
@pytest.mark.parametrize("column", ["passage", "positive"])
def test_pairs_with_no_grades_and_no_negatives_are_not_scored_as_all_relevant(shape, column, reranker, out):
    training.train(reranker, SHAPES[shape], out, max_steps=1)
    rows = [{"query": query, column: passage} for query, passage in TEXTS]
    with pytest.raises(BatchwrightError, match="grades or negatives"):
        batchwright.evaluate(out, rows)
    assert len(batchwright.predict(out, rows)) == len(rows)
