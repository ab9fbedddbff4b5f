"""A loss over several examples makes the same update however ranks and micro-batches part its terms."""

import pytest

from support import coupled, oracle, training
from support.training import ENGINES

CASES = [
    ("dpo", "ddp", 2, 64, False),
    ("kto", "fsdp", 3, 64, False),
    *(
        pytest.param(*case, marks=pytest.mark.slow)
        for case in [
            ("dpo", "zero3", 3, 1, True),
            ("ipo", "fsdp", 2, 64, True),
            ("ipo", "ddp", 3, 1, False),
            ("simpo", "zero1", 2, 1, False),
            ("simpo", "zero2-offload", 3, 4096, False),
            ("orpo", "zero3", 2, 64, False),
            ("orpo", "ddp", 3, 1, True),
            ("kto", "zero2", 2, 1, False),
        ]
    ),
]


@pytest.mark.parametrize(("loss", "engine", "processes", "tokens", "lora"), CASES)
def test_a_preference_step_is_the_formulas(loss, engine, processes, tokens, lora, cluster, model, reference, out):
    base, rows = model("llama", lora=lora), coupled.preference_rows(loss)
    options = coupled.preference_options(loss, reference) | ENGINES[engine] | {"eval_fraction": None, "eval_data": rows}
    (result, _), *_ = cluster(processes).call(training.train, base, rows, out, micro_batch_tokens=tokens, **options)
    expected, value = coupled.preference_update(loss, base, reference)
    assert training.update_error(base, out, "llama", expected) < 1e-5
    assert [result.metrics["eval_loss_before"], result.metrics["train_loss"]] == [pytest.approx(value, rel=1e-5)] * 2


@pytest.mark.parametrize(
    ("engine", "processes"),
    [("ddp", 3), *(pytest.param(*case, marks=pytest.mark.slow) for case in [("fsdp", 2), ("zero3", 2), ("zero2", 3)])],
)
def test_the_negatives_of_an_embedding_are_those_of_all_ranks(engine, processes, cluster, tiny_folder, out):
    base, options = (
        tiny_folder("bert"),
        training.ONE_STEP | ENGINES[engine] | {"batch_size": 7, "micro_batch_tokens": 40},
    )
    cluster(processes).call(training.train, base, coupled.matches(), out, **options)
    found = coupled.encoder_vector(out) - coupled.encoder_vector(base)
    assert oracle.relative_error(found, coupled.embedding_update(base, coupled.matches())) < 1e-5
