import math
from xml.etree import ElementTree

import pytest

from batchwright.reports import charts


def drawing(chart):
    return ElementTree.fromstring(str(chart).partition("</svg>")[0] + "</svg>")


def points(chart):
    return [tuple(map(float, p.split(","))) for p in drawing(chart).find(".//polyline").get("points").split()]


def test_a_histograms_bars_are_as_tall_as_their_counts_and_a_rare_one_shows():
    bars = drawing(charts.histogram([(0, 9, 10_000), (10, 19, 0), (20, 29, 5_000), (30, 39, 1)], "x", "y")).iter("rect")
    tall, half, rare = (float(bar.get("height")) for bar in bars)
    assert half == pytest.approx(tall / 2, abs=0.1) and rare >= 2


@pytest.mark.parametrize("series", [[(1, 0.0)], [(1, 2.0), (2, math.nan), (3, 2.0)], [(0, -1e-9), (10**7, 1e-9)]])
def test_a_line_stays_inside_its_chart_whatever_its_range(series):
    assert all(0 <= x <= 440 and 0 <= y <= 250 for x, y in points(charts.lines({"<loss>": series}, "step", "loss")))


def test_a_long_series_is_averaged_down():
    drawn = points(charts.lines({"loss": [(n, n % 2) for n in range(12_000)]}, "step", "loss"))
    assert len(drawn) == 600 and len({y for _, y in drawn}) == 1


def test_a_series_with_no_finite_point_draws_nothing():
    assert "<svg" not in charts.lines({"loss": [(1, math.inf)]}, "step", "loss")
