import pytest
from kill_and_resume import kill_and_resume


@pytest.mark.parametrize(
    ("kills", "processes"),
    [
        (2, None),
        pytest.param(4, 2, marks=pytest.mark.slow),
        pytest.param(20, None, marks=[pytest.mark.slow, pytest.mark.exhaustive]),
    ],
)
def test_a_run_killed_at_random_moments_resumes_to_the_same_bits(tmp_path, kills, processes):
    outcomes = list(kill_and_resume(tmp_path, kills=kills, seed=0, processes=processes))
    assert [moment for moment, matches in outcomes if not matches] == []
    assert len(outcomes) == kills
