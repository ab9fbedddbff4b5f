"""From a model, its options and the training rows to a recipe, and from a recipe to its encoder."""

from dataclasses import replace
from pathlib import Path

from batchwright.data.compared import refuse_judged_pairs
from batchwright.data.matching import detection
from batchwright.data.meaning import Columns
from batchwright.data.reading import BadRows, usable_records
from batchwright.data.rows import Table
from batchwright.encoding import cross_encoders
from batchwright.encoding.answers import CausalEncoder, Seq2SeqEncoder
from batchwright.encoding.chat.encoder import ChatEncoder
from batchwright.encoding.embedding_prompts import with_prompts
from batchwright.encoding.encoder import Encoder
from batchwright.encoding.labelled import SequenceEncoder, TagEncoder
from batchwright.encoding.matches import MatchEncoder
from batchwright.encoding.preferences import PreferenceEncoder
from batchwright.encoding.text import CausalTextEncoder, MaskedTextEncoder
from batchwright.encoding.windows import WindowEncoder
from batchwright.errors import BatchwrightError
from batchwright.model.source import ModelSource
from batchwright.objectives import OBJECTIVES, objective_for
from batchwright.objectives.base import Objective, TargetKind
from batchwright.options import DataOptions, flag
from batchwright.recipe import Recipe

# Running text is divided, never cut, so a longer block would add cost and save nothing.
_LONGEST_DEFAULT_BLOCK = 2048


def draft_recipe(
    source: ModelSource,
    columns: Columns,
    options: DataOptions,
    chat_date: str | None = None,
    begun: Objective | None = None,
) -> Recipe:
    """All that the model and the options decide. Its labels are those of the model's own head, if it has one.

    `begun` is the objective of a run that is resumed with these columns.
    """
    objective, columns = _objective_and_columns(source, columns, options, begun)
    whole_text = columns.target_kind is TargetKind.WHOLE_TEXT
    max_length = _checked_length(source, "max_length", options.max_length) or source.default_limit
    if options.max_length is None and (usual := _LONGEST_DEFAULT_BLOCK if whole_text else objective.usual_length):
        max_length = min(max_length or usual, usual)
    max_target_length = _checked_length(source, "max_target_length", options.max_target_length)
    draft = Recipe(
        columns=columns,
        objective=objective,
        max_length=max_length,
        max_target_length=max_target_length or (source.default_limit if objective.has_decoder else None),
        labels=source.head_labels if objective.named_labels else (),
        chat_template=_template_text(options.chat_template),
        chat_date=chat_date,
        seed=options.seed if whole_text and not objective.predicts_next else 0,
    )
    encoder = encoder_for(source, draft)
    return replace(encoder.recipe, stop_token_ids=encoder.stop_token_ids, template_token_ids=encoder.template_token_ids)


def _objective_and_columns(
    source: ModelSource, columns: Columns, options: DataOptions, begun: Objective | None
) -> tuple[Objective, Columns]:
    """The model may change what the columns mean, except in a run that has begun."""
    learns_odds = begun is None and cross_encoders.learns_odds(source, columns, options)
    if learns_odds:
        columns = cross_encoders.as_numbers(source, columns)
    objective = objective_for(columns.task, source.family, source.name)
    _refuse_idle_options(columns, options)
    refuse_options_of_others(columns, objective, options)
    gives_vectors = begun is None and columns.target_kind is TargetKind.MATCH
    if gives_vectors and source.head_labels:
        columns = cross_encoders.without_its_head(source, columns, options)
    objective = objective.as_saved(source)
    if begun is not None and begun.name == objective.name:
        objective = objective.as_begun(begun)
    elif learns_odds:
        objective = objective.giving_odds()
    elif gives_vectors:
        objective, columns = with_prompts(source, objective, columns, options)
    return objective.configured(options, columns), columns


def settle_recipe(source: ModelSource, draft: Recipe, table: Table) -> Recipe:
    """Add what the training rows decide: the labels, and where a newline goes. Encoding reports bad rows."""
    cross_encoders.refuse_other_labels(draft.objective, draft.columns, table)
    if draft.columns.target_kind is TargetKind.MATCH and source.record is not None:
        _refuse_judged_pairs(source, draft, table)
    return encoder_for(source, draft).settled(usable_records(table, draft.columns, BadRows(skip=True)))


def _refuse_judged_pairs(source: ModelSource, draft: Recipe, table: Table) -> None:
    """Columns that were taken over from a run have not been through detection, which refuses such rows."""
    columns = draft.columns
    if columns.target is not None and getattr(draft.objective, "prompts_once", False):  # unless an older run resumes
        rows = detection(table, DataOptions(weight=columns.extras.get("weight")), source.family, True, columns.inputs)
        refuse_judged_pairs(replace(rows, taken={"input": columns.inputs[0], "target": columns.target}))


def encoder_for(source: ModelSource, recipe: Recipe) -> Encoder:
    encoder = _encoder_of_one_target(source, recipe)
    return PreferenceEncoder(encoder) if recipe.columns.ranks_answers else encoder


def _encoder_of_one_target(source: ModelSource, recipe: Recipe) -> Encoder:
    if recipe.columns.conversational:
        return ChatEncoder(source, recipe)
    match recipe.columns.target_kind:
        case TargetKind.ANSWER:
            return (Seq2SeqEncoder if recipe.objective.has_decoder else CausalEncoder)(source, recipe)
        case TargetKind.WHOLE_TEXT:
            return (CausalTextEncoder if recipe.objective.predicts_next else MaskedTextEncoder)(source, recipe)
        case TargetKind.TAGS:
            return TagEncoder(source, recipe)
        case TargetKind.MATCH:
            return MatchEncoder(source, recipe)
        case TargetKind.SPAN:
            return WindowEncoder(source, recipe)
        case _:
            return SequenceEncoder(source, recipe)


def refuse_options_of_others(columns: Columns, objective: Objective, options: DataOptions) -> None:
    for other in OBJECTIVES.values():
        for name in other.options:
            if getattr(options, name) is not None and name not in objective.options:
                raise BatchwrightError(
                    f"{flag(name)} is for the task {other.name!r}, and these rows are read as {columns.task!r}.",
                    f"Drop it, or pass --task {other.name}.",
                )


def _refuse_idle_options(columns: Columns, options: DataOptions) -> None:
    if options.max_target_length is not None and columns.target_kind is not TargetKind.ANSWER:
        raise BatchwrightError(
            f"--max-target-length limits answers, and the task {columns.task!r} has none.",
            "Drop it; --max-length limits the text.",
        )
    if options.chat_template is not None and not columns.conversational:
        raise BatchwrightError(
            "--chat-template would not be used: these rows are not conversations.",
            "Add --as-chat to wrap input and target as turns, or drop --chat-template.",
        )


def _checked_length(source: ModelSource, option: str, length: int | None) -> int | None:
    if length is not None and source.hard_limit is not None and length > source.hard_limit:
        raise BatchwrightError(
            f"{flag(option)} is {length}, but {source.name} has positions for only {source.hard_limit} tokens.",
            f"Give at most {source.hard_limit}, or leave it out.",
        )
    return length


def _template_text(path: str | None) -> str | None:
    try:
        return None if path is None else Path(path).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or "it is not UTF-8 text"
        raise BatchwrightError(
            f"Cannot read the chat template {path[:200] if path else path!r}: {reason}.",
            "Give the path of a Jinja file.",
        ) from error
