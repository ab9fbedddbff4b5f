import pytest
import torch

import batchwright
from batchwright.inference.sampling import Sampling
from support.runs import rows, trained

CHANCES = torch.tensor([0.15, 0.5, 0.0, 0.05, 0.3])


@pytest.mark.parametrize(
    ("sampling", "wanted"),
    [
        (Sampling(1), CHANCES),
        (Sampling(0.5), CHANCES**2),
        (Sampling(1, top_p=0.7), CHANCES * (CHANCES > 0.2)),
        (Sampling(1, top_p=0), CHANCES * (CHANCES == 0.5)),
        (Sampling(1e-60), CHANCES * (CHANCES == 0.5)),
    ],
)
def test_tokens_are_drawn_as_often_as_their_chances_say(sampling, wanted):
    tokens = sampling.choose(CHANCES.log().expand(5000, -1), [sampling.rng(number) for number in range(5000)])
    shares = tokens.bincount(minlength=5) / 5000
    torch.testing.assert_close(shares, wanted / wanted.sum(), atol=0.02, rtol=0)
    assert not shares[wanted == 0].any()


@pytest.mark.parametrize("name", ["causal", "seq2seq"])
def test_a_sampled_answer_depends_on_the_seed_and_not_on_its_batch(tiny_folder, name):
    def answers(count=12, **options):
        data = rows(name, 1) * count
        lines = batchwright.predict(trained(name, tiny_folder), data, temperature=2, max_target_length=6, **options)
        return [line["prediction"] for line in lines]

    first = answers()
    assert len(set(first)) > 6 and answers(batch_size=5) == first != answers(seed=1)
    assert answers(1) == first[:1]
