from dataclasses import replace

import pytest

from batchwright.model.fast.acceleration import Ways
from batchwright.training.payoff import RunCost

BOTH = Ways(compiled=True, replayed=True)
HALF_A_BILLION = RunCost(
    passes=35, tokens=2600, sizes=10, parameters=500_000_000, layers=24, compilations=2, rate=2.6e14
)
SEVEN_BILLION = replace(HALF_A_BILLION, parameters=7_600_000_000, layers=28)


@pytest.mark.parametrize(
    ("cost", "expected"),
    [
        (replace(HALF_A_BILLION, passes=5, sizes=5), Ways()),
        (HALF_A_BILLION, Ways(replayed=True)),
        (replace(HALF_A_BILLION, passes=5000), BOTH),
        (SEVEN_BILLION, Ways()),
        (replace(SEVEN_BILLION, passes=500), Ways(compiled=True)),
        (replace(SEVEN_BILLION, passes=5000, tokens=700), BOTH),
    ],
)
def test_a_way_is_taken_where_the_run_earns_it_back(cost, expected):
    assert cost.worthwhile(BOTH) == expected


def test_without_graphs_the_compiler_saves_the_hosts_time_and_pays_sooner():
    cost = replace(HALF_A_BILLION, passes=1000)
    assert cost.worthwhile(Ways(compiled=True)).compiled and not cost.worthwhile(BOTH).compiled
