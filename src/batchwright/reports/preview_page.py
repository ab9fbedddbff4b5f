"""A preview as one self-contained HTML page."""

from markupsafe import Markup

from batchwright.reports import charts, page
from batchwright.reports.examples import facts
from batchwright.reports.preview import Preview, label_bars, repeats, work_bars


def preview_page(preview: Preview) -> str:
    summary = preview.summary
    understood = [page.table((), facts(summary).items()), page.notes(summary.notices)]
    histograms = (
        page.section(title, charts.histogram(bins, "tokens", "examples"), half=True)
        for title, bins in preview.lengths.items()
    )
    work, about_work = work_bars(preview.work)
    return page.page(
        "Data preview",
        f"What {preview.model} will see and learn from {preview.data}.",
        _figures(preview),
        page.section("What was understood", *understood),
        *_examples(preview),
        *histograms,
        page.section("Work by layout", charts.bars(work), about_work, half=True),
        *_labels(preview),
        _repeats(preview),
    )


def _figures(preview: Preview) -> Markup:
    train = preview.summary.train
    figures = {
        "Rows": train.rows,
        "Tokens": train.tokens,
        "Learned": train.supervised,
        "Longest example": train.longest,
        "Cuts": sum(cut.rows for cut in train.cuts.values()),
        "Skipped rows": train.skipped,
    }
    return page.cards({name: f"{number:,}" for name, number in figures.items()})


def _labels(preview: Preview) -> list[Markup]:
    rows, sentence = label_bars(preview)
    return [page.section("Label balance", charts.bars(rows), sentence, half=True)] if rows else []


def _repeats(preview: Preview) -> Markup:
    parts = [part for sentence, places in repeats(preview) for part in (sentence, page.notes(places))]
    return page.section("Repeated rows", *parts, half=True)


def _examples(preview: Preview) -> list[Markup]:
    parts = [part for shown in preview.examples for part in (page.heading(shown.title), page.marked(shown.segments))]
    return [page.section("Examples", page.key_to_marks(), *parts)] if parts else []
