"""report.html: did the model get better, on what, and at what cost."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from batchwright.data.records import joined
from batchwright.reports import charts
from batchwright.reports.page import render
from batchwright.reports.run import before_and_after, figure, loss_curves
from batchwright.reports.terminal import counted, elided
from batchwright.run.record import RunRecord, short_name

if TYPE_CHECKING:
    from batchwright.inference.predictor import Prediction
    from batchwright.inference.scoring import Scores

Steps = Sequence[Mapping[str, Any]]

_HEADLINES = ("eval_loss", "accuracy", "f1", "exact_match", "rouge1", "pearson")
_MOST_CONFUSIONS, _MOST_CHARACTERS = 10, 360


def run_page(
    record: RunRecord,
    steps: Steps,
    before: "Scores | None",
    after: "Scores | None",
    notices: Sequence[str],
    padding_factor: float,
) -> str:
    """`padding_factor`: how many times the examples' tokens a step would hold, padded to its longest row."""
    tokens, computed, seconds = (record.metrics[name] for name in ("tokens", "computed_tokens", "seconds"))
    padded = round(tokens * padding_factor)
    work = {"Padded batches": padded, "In the examples": tokens, "Computed": computed}
    confusions = after.confusions.most_common(_MOST_CONFUSIONS) if after else []
    if best := record.metrics.get("best_step"):
        notices = [f"The saved weights are those of step {best:,}, which had the lowest held-out loss.", *notices]
    return render(
        "run.html",
        record=record,
        charts=charts,
        model=short_name(record.model),
        data=record.data and short_name(record.data),
        headlines=_headlines(record),
        losses=loss_curves(record, steps),
        scores=before_and_after(record.metrics),
        notices=notices,
        confusions=[(f"{wanted} → {found}", count, f"{count:,}") for (wanted, found), count in confusions],
        samples=list(_samples(before, after)) if after else [],
        counts=_counts(record),
        work=[(name, size, f"{size:,}") for name, size in work.items()],
        computed_share=computed / padded,
        speed=counted(round(tokens / max(seconds, 1e-9)), "token"),
    )


def _headlines(record: RunRecord) -> dict[str, str]:
    metrics = record.metrics
    figures = {
        _headline(name, metrics): f"{_brief(metrics[f'{name}_before'])}→{_brief(metrics[name])}"
        if f"{name}_before" in metrics
        else _brief(metrics[name])
        for name in _HEADLINES
        if name in metrics
    }
    seconds = round(metrics["seconds"])
    time = f"{seconds // 3600}:{seconds // 60 % 60:02}:{seconds % 60:02}"
    return figures | {"steps": figure(metrics["steps"]), "time in steps": time}


def _headline(name: str, metrics: Mapping[str, Any]) -> str:
    """The loss is over all held-out rows; the rest may come from a few."""
    rows = None if name == "eval_loss" else metrics.get("scored_rows")
    return name.replace("_", " ") + (f", on {counted(rows, 'row')}" if rows else "")


def _brief(value: float | None) -> str:
    return "–" if value is None else f"{value:.2f}" if abs(value) < 100 else f"{value:.3g}"


def _samples(before: "Scores | None", after: "Scores") -> Iterator[tuple[str, str, list[tuple[str, str]]]]:
    earlier = {sample.record.place: sample for sample in before.samples} if before else {}
    for sample in after.samples:
        rows = [("Reference", _shown(sample, sample.reference))]
        if first := earlier.get(sample.record.place):
            rows.append(
                ("Before", "a new head, which can only guess" if before and before.new_head else _answer(first))
            )
        rows.append(("After", _answer(sample)))
        yield str(sample.record.place), elided(_question(sample), _MOST_CHARACTERS), rows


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


def _counts(record: RunRecord) -> list[tuple[str, ...]]:
    """A table, with its header first."""
    summary = record.summary
    sides = {name: summary[key] for name, key in (("Training", "train"), ("Held out", "eval")) if summary[key]}
    counts: dict[str, Callable[[Any], int]] = {
        "Rows": lambda side: side["rows"],
        "Tokens": lambda side: side["tokens"],
        "Longest example": lambda side: side["longest"],
        "Inputs cut": lambda side: sum(cut["rows"] for part, cut in side["cuts"].items() if part != "answer"),
        "Answers cut": lambda side: side["cuts"].get("answer", {"rows": 0})["rows"],
        "Rows skipped": lambda side: side["skipped"],
    }
    if not record.recipe.learns_answers:
        del counts["Answers cut"]
    rows = [(name, *(f"{count(side):,}" for side in sides.values())) for name, count in counts.items()]
    return [("", *sides), *rows]
