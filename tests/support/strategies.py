"""Hypothesis strategies for steps. A tiny alphabet makes prefixes and duplicates common."""

from hypothesis import strategies as st

from batchwright.example import IGNORE, Example


@st.composite
def causal_example(draw):
    ids = draw(st.lists(st.integers(1, 2), min_size=2, max_size=14))
    learned = draw(st.sets(st.integers(1, len(ids) - 1), min_size=1))
    return Example(ids, [token if index in learned else IGNORE for index, token in enumerate(ids)])


causal_steps = st.lists(causal_example(), min_size=1, max_size=10)
