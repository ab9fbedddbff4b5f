from hypothesis import given
from hypothesis import strategies as st

from batchwright.batching.steps import Steps


@given(st.integers(1, 60), st.integers(1, 20), st.integers(0, 2**32 - 1))
def test_every_epoch_holds_every_row_once(rows, batch_size, seed):
    steps = Steps(rows, batch_size, seed)
    for epoch in range(2):
        taken = [steps.rows_of(epoch * steps.per_epoch + step + 1) for step in range(steps.per_epoch)]
        assert sorted(row for step in taken for row in step) == list(range(rows))
        assert all(len(step) == batch_size for step in taken[:-1])


def test_a_step_depends_on_the_seed_and_not_on_what_was_asked_before():
    walked = Steps(50, 8, seed=3)
    history = [walked.rows_of(step) for step in range(1, 20)]
    assert Steps(50, 8, seed=3).rows_of(17) == history[16]
    assert Steps(50, 8, seed=4).rows_of(17) != history[16]
    assert history[0] != history[walked.per_epoch]


def test_the_order_is_the_one_that_stored_checkpoints_rely_on():
    assert Steps(10, 4, seed=0).rows_of(1) == [3, 7, 6, 4]
