"""The shapes of data that are known by name. The first schema whose roles are all filled decides."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter

from batchwright.data import by_values, choices, compared, names, targets
from batchwright.data.by_values import Detection
from batchwright.data.meaning import Form
from batchwright.data.profiles import MESSAGES, NESTED, ColumnProfile
from batchwright.data.templates import Template
from batchwright.objectives.base import Family, TargetKind

ANSWER, WHOLE_TEXT, TAGS = (TargetKind.ANSWER,), (TargetKind.WHOLE_TEXT,), (TargetKind.TAGS,)
SPAN = (TargetKind.SPAN,)
LABEL = (TargetKind.CLASS, TargetKind.CLASSES, TargetKind.NUMBER)
Names = tuple[str, ...]


@dataclass(frozen=True)
class Role:
    """The docs list its names, its kinds and the docstring of `otherwise`."""

    names: Names
    kinds: Names = ()
    """Of its values. Empty: any."""
    otherwise: Callable[[Detection], Template | None] | None = None
    optional: bool = False
    absent_in_prediction: bool = False
    any_values: bool = False
    """The earliest name wins, even over a column of text."""
    last_word: bool = False
    """A longer name may end in one of the names."""
    order: Callable[[Detection, Names], Names] = lambda _, names: names
    shape: Callable[[Detection, ColumnProfile], Template | None] = lambda _, column: Template.of(column.path)


@dataclass(frozen=True)
class Schema:
    name: str
    learns: tuple[TargetKind, ...]
    roles: dict[str, Role]
    """Filled in this order. --input fills `input` and `second`, and --target `target`."""
    templates: Names = ("{input}",)
    """An optional role that is absent takes the words after it along."""
    form: Form = "plain"
    chat_on: tuple[Family, ...] = ()
    only_if: Callable[[Detection], bool] = lambda _: True
    by_target: Callable[[Detection], bool] = lambda _: False
    """Whether the target's values say what is learned. Else it is the first of `learns`."""
    beside: Callable[[Detection], dict[str, str]] = lambda _: {}
    """Further columns of what is learned. The docs give its docstring."""


_can_write = attrgetter("can_write")
_TEXT = Role(names.INPUTS, otherwise=by_values.only_text)
_CONTEXT = Role(names.CONTEXTS, optional=True, any_values=True)
_REPLY = Role(names.ANSWERS, any_values=True, order=targets.likeliest_first, shape=targets.first_answer)
_ANSWER = replace(_REPLY, absent_in_prediction=True)
_TARGET = replace(_ANSWER, names=names.TARGETS, otherwise=by_values.only_target)
_CONVERSATION = Role((*names.MESSAGES, *names.INPUTS), MESSAGES, by_values.only_conversation)
_OPEN_CONVERSATION = replace(_CONVERSATION, kinds=MESSAGES[1:])
_TURNS = Role((*names.MESSAGES, "turns", "data"), ("passages",))
_RUNNING_TEXT = replace(_TEXT, names=(*names.RUNNING_TEXT, *names.INPUTS))
_SPANS = Role(("entities", "spans", "label", "labels"), ("spans",), by_values.only_spans)
_PAIR_ROLES = {"target": _TARGET, "input": Role((), (), by_values.twin), "second": Role((), (), by_values.twin)}
_SPAN_ROLES = {"target": _SPANS, "input": _TEXT}
_TAG_ROLES = {
    "input": Role(names.WORDS, otherwise=by_values.word_list),
    "target": Role(names.TAGS, (), by_values.tag_list, absent_in_prediction=True, order=by_values.lined_up),
}
_CHOICE_ROLES = {
    "input": Role(("question", "stem", "ctx", "goal", *names.INPUTS, "context"), any_values=True),
    "target": Role((*names.RIGHT_CHOICES, *names.ANSWERS), any_values=True, absent_in_prediction=True),
    "choices": Role(names.CHOICES, (), choices.choice_columns, any_values=True, shape=choices.marked_list),
    "context": replace(_CONTEXT, names=(*names.CONTEXTS, "article", "story", "premise")),
}
_INSTRUCTION_ROLES = {
    "instruction": Role(("instruction",)),
    "target": _ANSWER,
    "details": Role(("input", "context", "question"), optional=True, any_values=True),
}
_FAQ_ROLES = {
    "input": Role(("question",), ("text",), last_word=True),
    "target": Role(("answer",), ("text",), last_word=True),
    "context": _CONTEXT,
}
_READING_ROLES = {
    "target": Role(("answers", "answer", "answer_text"), any_values=True, absent_in_prediction=True),
    "input": Role(("question", "query"), any_values=True),
    "second": Role(("context", "passage", "paragraph", "document", "text"), any_values=True),
}
_MATCH_ROLES = {"target": Role(names.POSITIVES, ("text", "passages")), "input": replace(_TEXT, names=names.QUERIES)}
_ANY_MATCH_ROLES = {
    "input": Role((*names.QUERIES, *names.INPUTS), otherwise=compared.first_text),
    "target": Role((*names.POSITIVES, "chosen", *names.ANSWERS), (), by_values.only_text, absent_in_prediction=True),
}
_TWO = ("{input}", "{second}")
_matches = partial(Schema, learns=(TargetKind.MATCH,), beside=compared.negatives)
_chat = partial(Schema, learns=ANSWER, form="messages")
_by_target = partial(Schema, by_target=lambda _: True)
_IN_CONTEXT = ("{context}\n\n{input}",)


def _chat_with(what: str, role: str, kinds: Names) -> Schema:
    roles = {"target": _ANSWER, role: Role(names.EXTRAS[role], kinds), "input": _TEXT, "context": _CONTEXT}
    return _by_target(f"prompt and answer with {what}", ANSWER, roles, _IN_CONTEXT, chat_on=tuple(Family))


SCHEMAS = (
    _chat("prompt messages and completion", roles={"input": Role(names.PROMPTS, MESSAGES), "target": _REPLY}),
    _chat("open conversation and answer", roles={"input": _OPEN_CONVERSATION, "target": _REPLY}),
    _chat("conversation", roles={"input": _CONVERSATION}),
    Schema("question, passage and answer", SPAN, _READING_ROLES, _TWO, only_if=compared.quotes, beside=compared.start),
    _matches("query and positive", roles=_MATCH_ROLES, only_if=lambda rows: bool(rows.asked) or not rows.can_write),
    _matches("texts that belong together", roles=_ANY_MATCH_ROLES, only_if=lambda rows: bool(rows.asked)),
    Schema("entity spans", TAGS, _SPAN_ROLES, form="spans", only_if=lambda rows: not rows.must_write),
    Schema(
        "multiple choice",
        (*ANSWER, *LABEL[:2]),
        _CHOICE_ROLES,
        ("{context}\n\n{input}\n{choices}\nAnswer: ",),
        by_target=lambda rows: not rows.can_write,
    ),
    Schema("words and tags", TAGS, _TAG_ROLES, only_if=by_values.are_tagged),
    Schema("instruction", ANSWER, _INSTRUCTION_ROLES, ("{instruction}",), "instruction", (Family.CAUSAL,), _can_write),
    _chat_with("a system prompt", "system", ("text",)),
    _chat_with("history", "history", (*MESSAGES, *NESTED[:3])),
    _by_target("prompt and answer", ANSWER, {"target": _TARGET, "input": _TEXT, "context": _CONTEXT}, _IN_CONTEXT),
    Schema("question and answer", ANSWER, _FAQ_ROLES, _IN_CONTEXT, only_if=_can_write),
    _by_target("sentence pair and label", LABEL, _PAIR_ROLES, _TWO),
    _by_target("text and label", LABEL, {"target": _TARGET, "input": _TEXT}),
    _chat("texts that take turns", roles={"input": _TURNS}, only_if=_can_write),
    Schema("running text", WHOLE_TEXT, {"input": _RUNNING_TEXT}, only_if=by_values.is_all_there_is),
)
