"""Charts for the pages, drawn as inline SVG and HTML, so that they scale and follow the page's colours."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from markupsafe import Markup

from batchwright.reports.page import text

Bin = tuple[int, int, int]
"""The first and the last value that it holds, and how many."""
Point = tuple[float, float]

_WIDTH = 440
_HEIGHT = 250
_LEFT = 54
_RIGHT = 420
_TOP = 26
_BOTTOM = 206
_MOST_POINTS = 600
_MOST_DOTS = 30
_COLOURS = 6
_DASHES = "━╍┅"


@dataclass(frozen=True)
class _Axis:
    low: float
    high: float
    start: float
    end: float
    whole: bool = False

    def __call__(self, value: float) -> float:
        return round(self.start + (value - self.low) / (self.high - self.low) * (self.end - self.start), 1)

    def ticks(self) -> list[float]:
        step = round_step((self.high - self.low) / 5)
        step = max(step, 1) if self.whole else step
        return [n * step for n in range(math.ceil(self.low / step), math.floor(self.high / step) + 1)]


def round_step(least: float) -> float:
    """The smallest of 1, 2, 5, 10, 20 … (and 0.5, 0.2 …) that is at least `least`."""
    power = 10.0 ** math.floor(math.log10(least))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least)


def histogram(bins: Sequence[Bin], x_label: str, y_label: str) -> Markup:
    x = _Axis(bins[0][0], bins[-1][1] + 1, _LEFT, _RIGHT, whole=True)
    y = _Axis(0, max(count for _, _, count in bins) * 1.05, _BOTTOM, _TOP, whole=True)
    bar = Markup('<rect x="{}" y="{}" width="{:.1f}" height="{:.1f}" rx="2"><title>{:,}–{:,}: {:,}</title></rect>')
    shapes = []
    for first, last, count in bins:
        if count:
            top = min(y(count), _BOTTOM - 2)  # a rare length is the one to be seen
            shapes.append(bar.format(x(first) + 1, top, x(last + 1) - x(first) - 2, _BOTTOM - top, first, last, count))
    return _chart(x, y, x_label, y_label, shapes)


def lines(series: Mapping[str, Sequence[Point]], x_label: str, y_label: str) -> Markup:
    """Points that are not finite are left out, and a long series is averaged down."""
    finite = {name: [p for p in points if all(map(math.isfinite, p))] for name, points in series.items()}
    drawn = {name: _thinned(points) for name, points in finite.items() if points}
    if not drawn:
        return Markup("<p>Nothing to draw.</p>")
    xs, ys = zip(*(point for points in drawn.values() for point in points), strict=True)
    x = _Axis(min(xs), max(xs) if max(xs) > min(xs) else min(xs) + 1, _LEFT, _RIGHT, whole=max(xs) - min(xs) >= 1)
    low = min(0, *ys)
    high = max(0, *ys)
    y = _Axis(low, low + ((high - low) * 1.05 or 1), _BOTTOM, _TOP)
    # By a series' place among all, so that it looks the same in each chart. 18 get a look of their own.
    looks = {name: (n % _COLOURS, (n + n // _COLOURS) % len(_DASHES)) for n, name in enumerate(series)}
    shapes = [_line([(x(a), y(b)) for a, b in points], *looks[name]) for name, points in drawn.items()]
    entry = Markup('<span class="series-{}">{} {}</span>')
    key = _joined(entry.format(looks[name][0], _DASHES[looks[name][1]], text(name)) for name in drawn)
    return _chart(x, y, x_label, y_label, shapes) + Markup('<p class="key">{}</p>').format(key)


def bars(rows: Sequence[tuple[str, float, str]]) -> Markup:
    """Each row is a name, a size, and the words to print beside its bar."""
    largest = max((size for _, size, _ in rows), default=0) or 1
    row = Markup('<div>{}</div><div class="track"><div style="width:{:.1f}%"></div></div><div class="value">{}</div>')
    breakable = Markup("_<wbr>")
    body = _joined(
        row.format(text(name).replace("_", breakable), 100 * size / largest, text(words)) for name, size, words in rows
    )
    return Markup('<div class="bars">{}</div>').format(body)


def _chart(x: _Axis, y: _Axis, x_label: str, y_label: str, shapes: Sequence[Markup]) -> Markup:
    label = Markup('<text x="{}" y="{}" text-anchor="{}">{}</text>')
    rule = Markup('<line class="grid" x1="{0}" x2="{1}" y1="{2}" y2="{2}"/>')
    parts = [rule.format(_LEFT, _RIGHT, y(tick)) for tick in y.ticks()]
    parts += [label.format(_LEFT - 8, y(tick) + 4, "end", _number(tick)) for tick in y.ticks()]
    parts += [label.format(x(tick), _BOTTOM + 18, "middle", _number(tick)) for tick in x.ticks()]
    parts += [label.format((_LEFT + _RIGHT) / 2, _HEIGHT - 6, "middle", text(x_label))]
    parts += [label.format(0, 12, "start", text(y_label)), *shapes]
    svg = Markup('<svg viewBox="0 0 {} {}" role="img" aria-label="{} by {}">{}</svg>')
    return svg.format(_WIDTH, _HEIGHT, text(y_label), text(x_label), _joined(parts))


def _line(points: Sequence[Point], colour: int, dashes: int) -> Markup:
    path = Markup('<polyline points="{}"/>').format(" ".join(f"{a},{b}" for a, b in points))
    dots = [Markup('<circle cx="{}" cy="{}" r="3"/>').format(*p) for p in points if len(points) <= _MOST_DOTS]
    return Markup('<g class="series-{} dashes-{}">{}</g>').format(colour, dashes, _joined([path, *dots]))


def _thinned(points: Sequence[Point]) -> list[Point]:
    size = math.ceil(len(points) / _MOST_POINTS)
    groups = (points[start : start + size] for start in range(0, len(points), size))
    return [(sum(a for a, _ in group) / len(group), sum(b for _, b in group) / len(group)) for group in groups]


def _number(value: float) -> str:
    if abs(value) >= 1e6:
        return f"{value / 1e6:g}M"
    return f"{value:,.6g}"


def _joined(parts: Iterable[Markup]) -> Markup:
    return Markup("\n").join(parts)
