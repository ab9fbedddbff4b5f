"""Which columns rank or judge a row's answers. With those set aside, the usual schemas find its prompt."""

from collections.abc import Callable
from dataclasses import replace

from batchwright.data import chat_columns, names, profiles, ranked
from batchwright.data.by_values import Detection
from batchwright.data.meaning import Columns, Form
from batchwright.data.rows import Table
from batchwright.data.templates import Template
from batchwright.errors import BatchwrightError
from batchwright.objectives import ranking_task
from batchwright.objectives.base import TargetKind
from batchwright.options import DataOptions
from batchwright.shell import option

PAIRS = (
    ("chosen", "rejected"),
    ("chosen_response", "rejected_response"),
    ("response_chosen", "response_rejected"),
    ("preferred_output", "non_preferred_output"),
    ("accepted", "rejected"),
)
VERDICTS = ("kto_tag", "thumbs", "thumbs_up", "label")
_JUDGED = ("completion", *names.MESSAGES[:2])


def are_meant(table: Table, options: DataOptions) -> bool:
    """Naming the columns to learn means supervised training, unless the options also ask for this task."""
    if options.task is not None:
        return options.task == ranking_task()
    if options.rejected is not None or options.target is not None:
        return options.rejected is not None
    better, _ = _pair(table)
    return better not in options.input if better else _verdict(table, asked=options.loss is not None) is not None


def read(rows: Detection, by_schema: Callable[[Detection], Columns | None]) -> Columns | None:
    better, worse = _pair(rows.table)
    worse, options = rows.options.rejected or worse, replace(rows.options, task=ranking_task())
    if worse and (rows.target or better or rows.inputs):
        profiles.require_fields(rows.table, Template.of(worse))
        chosen = rows.target or (Template.of(better) if better else rows.inputs[0])
        columns, extra = (
            _with_prompt(_without(replace(rows, options=options), worse), chosen, by_schema),
            {"rejected": worse},
        )
    elif verdict := _verdict(rows.table, asked=True):
        columns, extra = by_schema(_without(replace(rows, options=options), verdict)), {"verdict": verdict}
    else:
        raise BatchwrightError(
            f"No column of {rows.table.name} says which answers are preferred.\n{profiles.listing(rows.table)}",
            "Name the better and the worse answer with --target and --rejected, or add a column label that holds "
            "true or false.",
        )
    return columns and replace(columns, extras=columns.extras | extra, schema=f"preferences in {columns.schema}")


def refuse_for_another_task(rows: Detection) -> None:
    """It would learn from both answers, or from neither."""
    better, worse = _pair(rows.table)
    if better and not (rows.target or rows.inputs) and rows.need_target and rows.asked is not TargetKind.MATCH:
        column = option("--input" if rows.asked is TargetKind.WHOLE_TEXT else "--target", better)
        raise BatchwrightError(
            f"{rows.table.name} is preference data: it ranks {better!r} above {worse!r}.",
            f"Drop --task to learn from both. To learn the preferred answers alone, pass: {column}",
        )


def _pair(table: Table) -> tuple[str, str] | tuple[None, None]:
    found = ((names.find(table.columns, better), names.find(table.columns, worse)) for better, worse in PAIRS)
    return next(((better, worse) for better, worse in found if better and worse), (None, None))


def _verdict(table: Table, *, asked: bool) -> str | None:
    """Unasked, a column named label must hold true and false themselves, beside a completion or a conversation."""
    column = names.find(table.columns, *VERDICTS)
    if column is None or not (values := profiles.profile(table, column).values):
        return None
    if names.plain(column) == "label" and not asked:
        spelled = {str(value).lower() for value in values} <= {"true", "false"}
        return column if spelled and names.find(table.columns, *_JUDGED) else None
    return column if 2 * sum(ranked.thumb_of(value) is not None for value in values) > len(values) else None


def _without(rows: Detection, path: str) -> Detection:
    return replace(rows, columns=[column for column in rows.columns if not column.overlaps(path)])


def _with_prompt(rows: Detection, chosen: Template, by_schema: Callable[[Detection], Columns | None]) -> Columns | None:
    """Where each answer brings the prompt along, the better one is the input."""
    path = chosen.fields[-1]
    if chat_columns.opens_with_a_prompt(rows.table, path):
        return by_schema(replace(rows, inputs=(chosen,), target=None))
    form: Form = "messages" if any(map(ranked.is_transcript, profiles.profile(rows.table, path).values)) else "implied"
    rows = replace(rows, target=chosen, inputs=() if rows.inputs == (chosen,) else rows.inputs)
    if form == "implied" and (
        rows.inputs
        or rows.candidates("text", "passages", *profiles.MESSAGES)
        or rows.options.as_chat
        or profiles.named(rows.free(), *names.INPUTS, *names.MESSAGES)
    ):
        return by_schema(rows)
    schema = "transcripts" if form == "messages" else "texts that open alike"
    return Columns(task=ranking_task(), inputs=(chosen,), form=form, conversational=form == "messages", schema=schema)
