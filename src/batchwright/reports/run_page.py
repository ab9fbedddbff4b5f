"""report.html: did the model get better, on what, and at what cost."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import PureWindowsPath
from typing import TYPE_CHECKING, Any

from markupsafe import Markup

from batchwright.data.records import joined
from batchwright.reports import charts, page
from batchwright.reports.examples import counted, elided
from batchwright.reports.scores import before_and_after, figure
from batchwright.run_folder import RunRecord

if TYPE_CHECKING:
    from batchwright.inference.predictor import Prediction
    from batchwright.inference.scoring import Scores

Steps = Sequence[Mapping[str, Any]]

_HEADLINES = ("eval_loss", "accuracy", "f1", "exact_match", "rouge1", "pearson")
_MOST_CONFUSIONS, _MOST_CHARACTERS = 10, 360
_SAMPLE = Markup('<div class="sample"><pre tabindex="0">\n{}</pre>{}</div>')


def run_page(
    record: RunRecord,
    steps: Steps,
    before: "Scores | None",
    after: "Scores | None",
    notices: Sequence[str],
    padding_factor: float,
) -> str:
    """`padding_factor`: how many times the examples' tokens a step would hold, padded to its longest row."""
    sections = [
        _headlines(record),
        page.section("Loss", charts.lines(_losses(record, steps), "step", "loss"), half=True),
        _metrics(record, notices),
        *([_confusions(after)] if after and after.confusions else []),
        *([_samples(before, after)] if after and after.samples else []),
        _data(record.summary),
        _work(record, padding_factor),
        _repeat(record),
    ]
    data = f" on {short_name(record.data)}" if record.data else ""
    subtitle = f"{short_name(record.model)}{data}; task {record.summary['task']}; {record.summary['columns']}"
    return page.page("Training report", subtitle, *sections)


def short_name(name: str) -> str:
    """A hub name, or the end of a path."""
    path = PureWindowsPath(name)  # which reads both kinds of separator
    return path.name if path.root else name


def _headlines(record: RunRecord) -> Markup:
    metrics = record.metrics
    figures = {
        name.replace("_", " "): f"{_brief(metrics[f'{name}_before'])}→{_brief(metrics[name])}"
        if f"{name}_before" in metrics
        else _brief(metrics[name])
        for name in _HEADLINES
        if name in metrics
    }
    seconds = round(metrics["seconds"])
    time = f"{seconds // 3600}:{seconds // 60 % 60:02}:{seconds % 60:02}"
    return page.cards(figures | {"steps": figure(metrics["steps"]), "time in steps": time})


def _brief(value: float | None) -> str:
    return "–" if value is None else f"{value:.2f}" if abs(value) < 100 else f"{value:.3g}"


def _losses(record: RunRecord, steps: Steps) -> dict[str, list[tuple[float, float]]]:
    held_out = [(0, record.metrics.get("eval_loss_before")), *((line["step"], line.get("eval_loss")) for line in steps)]
    return {
        "training": [(line["step"], line["loss"]) for line in steps],
        "held out": [(step, loss) for step, loss in held_out if loss is not None],
    }


def _metrics(record: RunRecord, notices: Sequence[str]) -> Markup:
    rows = before_and_after(record.metrics)
    if not rows:
        return page.section("Before and after", "No rows were held out, so nothing was measured.", half=True)
    if best := record.metrics.get("best_step"):
        notices = [f"The saved weights are those of step {best:,}, which had the lowest held-out loss.", *notices]
    table = page.table(("Held-out metric", "Before", "After"), rows)
    return page.section("Before and after", table, page.notes(notices), half=True)


def _samples(before: "Scores | None", after: "Scores") -> Markup:
    earlier = {sample.record.place: sample for sample in before.samples} if before else {}
    blocks = []
    for sample in after.samples:
        rows = [("Reference", _shown(sample, sample.reference))]
        if first := earlier.get(sample.record.place):
            rows.append(("Before", _answer(first)))
        rows.append(("After", _answer(sample)))
        question = page.text(elided(_question(sample), _MOST_CHARACTERS))
        blocks += [page.heading(str(sample.record.place)), _SAMPLE.format(question, page.table((), rows))]
    return page.section("Sample answers", "Held-out rows, chosen at random.", *blocks)


def _question(sample: "Prediction") -> str:
    record = sample.record
    if record.conversation is None:
        return " ".join(record.words) if record.words else "\n".join(map(joined, record.inputs))
    turns = record.conversation.turns[: None if sample.reference is None else -1]
    return "\n".join(f"{turn.message['role']}: {turn.message.get('content') or ''}" for turn in turns)


def _answer(sample: "Prediction") -> str:
    shown = _shown(sample, sample.value)
    if "prediction_score" in sample.fields:
        shown += f" ({sample.fields['prediction_score']:.0%})"
    if sample.fields.get("prediction_stopped") is False:
        return f"{shown} [did not stop]"
    return f"{shown} ✓" if _shown(sample, sample.value) == _shown(sample, sample.reference) else shown


def _shown(sample: "Prediction", value: Any) -> str:
    if sample.record.words:
        value = [f"{word}/{tag}" for word, tag in zip(sample.record.words, value, strict=True) if tag != "O"]
    elif isinstance(value, list):
        value = sorted(value)
    if isinstance(value, list):
        value = ", ".join(value)
    return figure(value) if isinstance(value, float) else elided((value or "").strip(), _MOST_CHARACTERS) or "(none)"


def _confusions(after: "Scores") -> Markup:
    pairs = after.confusions.most_common(_MOST_CONFUSIONS)
    bars = charts.bars([(f"{wanted} → {found}", count, f"{count:,}") for (wanted, found), count in pairs])
    return page.section("Most confused", bars, "The right label, then the one that the model gave.")


def _data(summary: Mapping[str, Any]) -> Markup:
    sides = {name: summary[key] for name, key in (("Training", "train"), ("Held out", "eval")) if summary[key]}
    counts: dict[str, Callable[[Any], int]] = {
        "Rows": lambda side: side["rows"],
        "Tokens": lambda side: side["tokens"],
        "Longest example": lambda side: side["longest"],
        "Inputs cut": lambda side: sum(cut["rows"] for part, cut in side["cuts"].items() if part != "answer"),
        "Answers cut": lambda side: side["cuts"].get("answer", {"rows": 0})["rows"],
        "Rows skipped": lambda side: side["skipped"],
    }
    if summary["task"] != "generate":
        del counts["Answers cut"]
    rows = [(name, *(f"{count(side):,}" for side in sides.values())) for name, count in counts.items()]
    table = page.table(("", *sides), rows)
    return page.section("What was cut or skipped", table, page.notes(summary["notices"]), half=True)


def _work(record: RunRecord, padding_factor: float) -> Markup:
    tokens, computed, seconds = (record.metrics[name] for name in ("tokens", "computed_tokens", "seconds"))
    padded = round(tokens * padding_factor)
    sizes = {"Padded batches": padded, "In the examples": tokens, "Computed": computed}
    return page.section(
        "Work saved",
        charts.bars([(name, size, f"{size:,}") for name, size in sizes.items()]),
        f"The {record.settings['layout']} layout computed {computed / padded:.0%} of the tokens that padding each "
        "step to its longest row would have (estimated from the first steps).",
        f"Training took in {counted(round(tokens / max(seconds, 1e-9)), 'token')} a second.",
        half=True,
    )


def _repeat(record: RunRecord) -> Markup:
    settings = ", ".join(f"{name} {value}" for name, value in record.settings.items() if value not in (None, [], ()))
    versions = ", ".join(f"{name} {version}" for name, version in record.versions.items())
    command = page.marked([("context", record.command)])
    return page.section(
        "Repeat this run", command, page.heading("Settings"), settings, page.heading("Versions"), versions
    )
