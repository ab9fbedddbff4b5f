import pytest
import torch

from batchwright import BatchwrightError
from batchwright.model.weights.freezing import named_weights
from support import tiny, training


def names_of(model, *patterns):
    found = set(named_weights(model, patterns))
    return [name for name, weight in model.named_parameters() if weight in found]


def test_a_pattern_matches_whole_parts_of_a_name_and_any_name_of_a_tied_weight():
    model = tiny.model("llama", num_hidden_layers=12, tie_word_embeddings=True)
    assert {name.split(".")[2] for name in names_of(model, "layers.1")} == {"1"}
    assert {name.split(".")[2] for name in names_of(model, "layers.[0-2]", "11")} == {"0", "1", "2", "11"}
    assert names_of(model, "lm_head") == ["model.embed_tokens.weight"]
    with pytest.raises(BatchwrightError, match=r"(?s)'embed'.*model\.embed_tokens\.weight"):
        named_weights(model, ["embed"])


@pytest.mark.parametrize("engine", [None, "fsdp"])
def test_frozen_weights_stay_and_the_others_get_their_usual_gradient(engine, cluster, model, data, tmp_path):
    base, options = model("llama"), training.ONE_STEP | {"batch_size": 12}
    training.train(base, data("llama"), tmp_path / "all", **options)
    options |= {"freeze": "embed_tokens,layers.0", "gradient_checkpointing": True, "engine": engine}
    if engine:
        _, printed = cluster(2).call(training.train, base, data("llama"), tmp_path / "some", **options)[0]
    else:
        _, printed = training.train(base, data("llama"), tmp_path / "some", **options)
    before, usual = training.weights(base), training.weights(tmp_path / "all")
    frozen = [name for name in before if "embed_tokens" in name or "layers.0." in name]
    assert f"{sum(before[name].numel() for name in frozen):,} of them frozen" in " ".join(printed.split())
    for name, weight in training.weights(tmp_path / "some").items():
        torch.testing.assert_close(weight, (before if name in frozen else usual)[name], atol=1e-3, rtol=1e-4)
        assert torch.equal(weight, before[name]) == (name in frozen)


@pytest.mark.parametrize(
    ("kind", "options", "cause"),
    [
        ("llama", {"freeze": "norm", "lora": 2}, "would do nothing"),
        ("llama", {"freeze": "embed_tokens", "add_tokens": "<new>"}, "could not be learned"),
        ("llama", {"freeze": "*"}, "Every weight"),
        ("bert", {"freeze": "classifier"}, "new head"),
    ],
)
def test_freezing_that_would_spoil_the_run_is_refused(kind, options, cause, tiny_folder, data, out):
    with pytest.raises(BatchwrightError, match=cause):
        training.train(tiny_folder(kind), data(kind), out, **options)
