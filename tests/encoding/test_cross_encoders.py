import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder

import batchwright
from batchwright.errors import BatchwrightError
from support import oracle, tiny, training
from support.runs import sentence

PAIRS = [{"query": sentence(number), "passage": sentence(-number - 1), "label": number % 2} for number in range(8)]
TEXTS = [(row["query"], row["passage"]) for row in PAIRS]


def load(folder):
    return transformers.AutoModelForSequenceClassification.from_pretrained(folder)


def vector(folder):
    return torch.cat([parameter.detach().flatten() for parameter in load(folder).parameters()])


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reranker")
    transformers.BertForSequenceClassification(tiny.model("bert", num_labels=1).config).save_pretrained(folder)
    tiny.tokenizer("bert").save_pretrained(folder)
    return str(folder)


def test_labels_of_0_and_1_train_its_own_head_by_the_logistic_loss(reranker, out):
    plain, tokenizer = load(reranker), tiny.tokenizer("bert")
    scores = torch.cat([plain(**tokenizer(*pair, return_tensors="pt")).logits[0] for pair in TEXTS])
    labels = torch.tensor([float(row["label"]) for row in PAIRS])
    torch.nn.functional.binary_cross_entropy_with_logits(scores, labels).backward()
    training.train(reranker, PAIRS, out, batch_size=8, **training.ONE_STEP)
    assert oracle.relative_error(vector(out) - vector(reranker), -training.RATE * oracle.gradient(plain)) < 1e-4


def test_the_result_is_still_a_cross_encoder_and_goes_on_as_one(reranker, tmp_path):
    options = {"eval_data": PAIRS, "metric_rows": None, "max_steps": 2, "learning_rate": 0.01}
    first, _ = training.train(reranker, PAIRS, tmp_path / "first", **options)
    theirs = CrossEncoder(str(first.output_dir)).predict(TEXTS, activation_fn=torch.nn.Identity())
    assert [row["prediction"] for row in batchwright.predict(first.output_dir, PAIRS)] == pytest.approx(
        theirs, abs=1e-5
    )
    second, _ = training.train(first.output_dir, PAIRS, tmp_path / "second", **options)
    for name in ("eval_loss", "auc", "accuracy"):
        assert second.metrics[f"{name}_before"] == pytest.approx(first.metrics[name], rel=1e-5)


@pytest.mark.parametrize(
    ("rows", "cure"),
    [
        ([{"query": query, "positive": passage, "negative": "the city"} for query, passage in TEXTS], "embed"),
        ([row | {"label": ("no", "yes")[row["label"]]} for row in PAIRS], "classify"),
        ([row | {"label": number % 3} for number, row in enumerate(PAIRS)], "regress"),
    ],
)
def test_rows_that_its_head_cannot_learn_are_refused_until_a_task_is_named(rows, cure, reranker, out):
    with pytest.raises(BatchwrightError, match=f"(?s)gives one score.*--task {cure}"):
        training.train(reranker, rows, out, max_steps=1)
    training.train(reranker, rows, out, max_steps=1, task=cure)
