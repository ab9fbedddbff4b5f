import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from batchwright.batching.steps import Steps, TokenSteps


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


@given(st.lists(st.integers(1, 30), min_size=1, max_size=40), st.integers(1, 100))
def test_a_step_takes_rows_until_it_holds_its_tokens_and_an_epoch_has_each_row_once(lengths, tokens):
    def fresh():
        return TokenSteps(Steps(len(lengths), len(lengths), 0), np.array(lengths), tokens)

    steps = fresh()
    for epoch in range(3):
        taken = [steps.rows_of(step + 1) for step in range(steps.steps_in(epoch), steps.steps_in(epoch + 1))]
        assert sorted(row for rows in taken for row in rows) == list(range(len(lengths)))
        assert all(sum(lengths[row] for row in rows[:-1]) < tokens for rows in taken)
        assert all(sum(lengths[row] for row in rows) >= tokens for rows in taken[:-1])
    assert fresh().rows_of(steps.steps_in(3)) == taken[-1]  # as after resuming
    assert steps.steps_in(1) < steps.steps_in(1.01) <= steps.steps_in(2)
