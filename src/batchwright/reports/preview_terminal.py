"""A preview for the terminal."""

from collections.abc import Sequence

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text

from batchwright.reports.console import printable
from batchwright.reports.examples import print_example, print_summary
from batchwright.reports.preview import Bar, Preview, label_bars, repeats, work_bars

_BAR_WIDTH, _NAME_WIDTH = 28, 50


def print_preview(console: Console, preview: Preview) -> None:
    print_summary(console, preview.summary, with_example=False)
    for example in preview.examples:
        _heading(console, example.title)
        print_example(console, example.segments, preview.summary.objective)
    for title, bins in preview.lengths.items():
        names = [f"{first:,}" if first == last else f"{first:,}-{last:,}" for first, last, _ in bins]
        rows = [(name, count, f"{count:,}") for name, (_, _, count) in zip(names, bins, strict=True)]
        _print_bars(console, f"{title}, in tokens", rows, "")
    _print_bars(console, "Label balance", *label_bars(preview))
    _heading(console, "Repeated rows")
    for sentence, places in repeats(preview):
        console.print(printable("\n  ".join([sentence, *places])))
    _print_bars(console, "Work by layout", *work_bars(preview.work))


def _heading(console: Console, title: str) -> None:
    console.print()
    console.print(Text(printable(title), "bold"))


def _print_bars(console: Console, title: str, rows: Sequence[Bar], sentence: str) -> None:
    if not rows:
        return
    _heading(console, title)
    block = "█" if console.encoding.startswith("utf") else "#"
    names = [printable(name).replace("\n", "\\n").replace("\t", "\\t") for name, _, _ in rows]
    width = min(max(map(cell_len, names)), _NAME_WIDTH)
    largest = max(size for _, size, _ in rows) or 1
    for name, (_, size, words) in zip(names, rows, strict=True):
        bar = block * max(round(_BAR_WIDTH * size / largest), 1 if size else 0)
        padded = set_cell_size(name, max(width, cell_len(name)))
        console.print(Text.assemble(f"  {padded}  ", (f"{bar:<{_BAR_WIDTH}}", "blue"), f"  {words}"))
    if sentence:
        console.print(sentence)
