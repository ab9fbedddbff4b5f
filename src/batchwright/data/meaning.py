"""What the columns mean, and one row read by that meaning."""

import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Literal, TypeVar

from batchwright.data import answer_spans, conversations, labels, names, profiles, ranked, words
from batchwright.data.records import Conversation, Piece, Record, Text, Turn, joined
from batchwright.data.rows import BadRow, Row, Table
from batchwright.data.templates import Template, reach
from batchwright.data.values import BadValue, as_label, as_lines, as_number, as_text, flag_of, is_blank, shown, unpacked
from batchwright.data.word_rule import Offsets, WordRule, divided
from batchwright.objectives import tasks
from batchwright.objectives.base import TargetKind

Form = Literal["plain", "instruction", "messages", "spans", "implied"]
Values = dict[str, Any]
Value = TypeVar("Value")
_PARTS_OF_A_TARGET = ("rejected", "verdict", "negative", "start", "unanswerable")
_MORE_POSITIVES = "The row has several positive texts. Only the first is learned; give each a row of its own."
_SPAN_INSIDE_A_WORD = "A span starts or ends inside a word, which is divided there. Check its offsets."


@dataclass(frozen=True, kw_only=True)
class Columns:
    task: str
    inputs: tuple[Template, ...]
    target: Template | None = None
    form: Form = "plain"
    """`messages`: the input, and the target if there is one, hold lists of messages. `spans`: the target holds
    stretches of the input by their characters. `implied`: the input holds a prompt and its better answer."""
    conversational: bool = False
    extras: dict[str, str] = field(default_factory=dict)
    """The columns, where a row has them, that give its "system", "tools", "history", "weight" or an instruction's
    "input"; its "rejected" answer or the "verdict" on its answer; its "negative" texts; its answer's "start", or
    that it is "unanswerable"."""
    system: str | None = None
    """The system prompt of a conversation that has none of its own."""
    reasoning: Literal["inline", "drop"] | None = None
    """What becomes of a turn's reasoning field. None: it is left to the chat template."""
    label_names: tuple[str, ...] = ()
    """By id, where the data names its label ids. Records carry the names."""
    label_separator: str = ","
    label_flags: bool = False
    """Multilabel targets are a 0 or 1 for each label: in one list, or in a column each."""
    first_label_id: int = 0
    """The id of the first of `label_names`."""
    normal_labels: bool = field(default=False, compare=False)
    """Labels that are equal under Unicode normalization are one label."""
    decimal_mark: str | None = None
    word_rule: WordRule | None = field(default=None, compare=False)
    """How a tagger divides raw text. None: at white space."""
    as_in_first_release: bool = field(default=False, compare=False)
    """A run of that release goes on with its examples: typed control tokens stay tokens, and no trace is refused."""
    schema: str = field(default="", compare=False)
    notices: tuple[str, ...] = field(default=(), compare=False)

    @cached_property
    def target_kind(self) -> TargetKind:
        return tasks()[self.task]

    @property
    def ranks_answers(self) -> bool:
        return "rejected" in self.extras or "verdict" in self.extras

    @property
    def beside_target(self) -> dict[str, str]:
        """The extras that are a part of what is learned."""
        return {role: name for role, name in self.extras.items() if role.partition(" ")[0] in _PARTS_OF_A_TARGET}

    def describe(self) -> str:
        first = {"instruction": "instruction", "messages": "conversation"}.get(self.form, "input")
        first = "text" if self.target_kind is TargetKind.WHOLE_TEXT else first
        parts = [f"{first}: {' and '.join(map(_quoted, self.inputs))}"]
        parts += [f"{role}: {column}" for role, column in self.extras.items()]
        return "; ".join([*parts, f"target: {_quoted(self.target)}"] if self.target else parts)

    def to_json(self) -> dict[str, Any]:
        later = {
            "system": self.system,
            "reasoning": self.reasoning,
            "as_in_first_release": self.as_in_first_release,
            "first_label_id": self.first_label_id,
            "normal_labels": self.normal_labels,
            "word_rule": self.word_rule and self.word_rule.to_json(),
        }
        return {
            "task": self.task,
            "inputs": [template.to_json() for template in self.inputs],
            "target": self.target and self.target.to_json(),
            "form": self.form,
            "conversational": self.conversational,
            "extras": self.extras,
            "label_names": list(self.label_names),
            "label_separator": self.label_separator,
            "label_flags": self.label_flags,
            "decimal_mark": self.decimal_mark,
            **{key: value for key, value in later.items() if value},
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Columns":
        return cls(
            task=stored["task"],
            inputs=tuple(map(Template.from_json, stored["inputs"])),
            target=stored["target"] and Template.from_json(stored["target"]),
            form=stored["form"],
            conversational=stored["conversational"],
            extras=stored["extras"],
            system=stored.get("system"),
            reasoning=stored.get("reasoning"),
            as_in_first_release=stored.get("as_in_first_release", False),
            label_names=tuple(stored["label_names"]),
            label_separator=stored["label_separator"],
            label_flags=stored["label_flags"],
            first_label_id=stored.get("first_label_id", 0),
            normal_labels=stored.get("normal_labels", False),
            decimal_mark=stored["decimal_mark"],
            word_rule=WordRule.from_json(stored["word_rule"]) if stored.get("word_rule") else None,
        )

    def for_table(self, table: Table, *, need_target: bool = False) -> "Columns":
        """This meaning, once the table is known to have the columns for it."""
        for template in (*self.inputs, *([self.target] if need_target and self.target else [])):
            profiles.require_fields(table, template)
        for column in self.beside_target.values() if need_target and self.ranks_answers else ():
            profiles.require_fields(table, Template.of(column))
        return self

    def weighed_by(self, column: str | None) -> "Columns":
        extras = {role: name for role, name in self.extras.items() if role != "weight"}
        return replace(self, extras=extras | ({"weight": column} if column else {}))

    def finds_targets_in(self, table: Table) -> bool:
        """A competition's test file has none: the column is absent, empty, or -1 throughout."""
        if self.target is None or not table.sample:
            return True
        hidden = (-1, "-1") if self.target_kind is TargetKind.CLASS else ()
        rows = (row.values for row in table if isinstance(row, Row))
        cells = (reach(values, path) for values in rows for path in self.target.fields)
        return any(not is_blank(cell) and cell not in hidden for cell in cells)

    def record(self, row: Row, *, need_target: bool = True) -> Record:
        """Raises `BadRow`. With `need_target=False` a target that is absent or unusable is left out."""
        try:
            record = self._ranked(row, need_target) if self.ranks_answers else self.unranked(row, need_target)
            if "weight" not in self.extras:
                return record
            return replace(record, weight=_read(row.values, self.extras["weight"], self._weight))
        except BadValue as bad:
            raise BadRow(row.place, bad.problem, bad.cure, bad.column) from None

    def unranked(self, row: Row, need_target: bool) -> Record:
        """The row with one answer. Raises `BadValue`."""
        if self.conversational:
            return Record(row.place, conversation=self._conversation(row.values, need_target))
        if self.target_kind is TargetKind.TAGS:
            return self._tagged(row, need_target)
        inputs = self._inputs(row.values)
        if self.target_kind is TargetKind.ANSWER:
            return Record(row.place, inputs, self._target(self._answer, row.values, need_target))
        if self.target_kind is TargetKind.MATCH:
            return self._matched(Record(row.place, inputs), row.values) if need_target else Record(row.place, inputs)
        if self.target_kind is TargetKind.SPAN:
            return Record(row.place, inputs, spans=self._target(self._spans, row.values, need_target))
        if self.target_kind is TargetKind.NUMBER:
            return Record(row.place, inputs, number=self._target(self._number, row.values, need_target))
        return Record(row.place, inputs, labels=self._target(self._labels, row.values, need_target))

    def _ranked(self, row: Row, need_target: bool) -> Record:
        record, other = self.unranked(row, need_target), self.extras.get("rejected")
        if other is None:
            return _read(row.values, self.extras["verdict"], partial(ranked.judged, record)) if need_target else record
        if self.form == "implied" and (need_target or not is_blank(reach(row.values, other))):
            return ranked.paired(*ranked.without_common_start(record, self._for_rejected.unranked(row, False)))
        return ranked.paired(record, self._for_rejected.unranked(row, True)) if need_target else record

    @cached_property
    def _for_rejected(self) -> "Columns":
        """The same meaning, with the worse answer's column in the place of the better one's."""
        better, worse = self.target or self.inputs[0], self.extras["rejected"]
        chosen = better.fields[-1]
        swapped = replace(
            better,
            parts=tuple(worse if part == chosen else part for part in better.parts),
            styles=tuple((worse if path == chosen else path, style) for path, style in better.styles),
        )
        return replace(self, target=swapped) if self.target else replace(self, inputs=(swapped,))

    def _matched(self, record: Record, values: Values) -> Record:
        assert self.target is not None
        columns = [name for role, name in self.extras.items() if role.startswith("negative")]
        record = replace(record, negatives=tuple(text for name in columns for text in _read(values, name, _texts)))
        if self.target.field is None or not (positives := _read(values, self.target.field, _texts)):
            return replace(record, answer=self._target(self._answer, values, True))
        warnings = (_MORE_POSITIVES,) if positives[1:] else ()
        return replace(record, answer=(Piece(positives[0], self.target.field),), warnings=warnings)

    def _spans(self, target: Template, values: Values) -> tuple[tuple[str, int], ...]:
        """The offsets count in the passage's own column, which a template may put after other words."""
        if _read(values, self.extras.get("unanswerable"), flag_of):
            return ()
        passage, starts = self.inputs[1].fill(values, "input"), _read(values, self.extras.get("start"), unpacked)
        last = max(index for index, piece in enumerate(passage) if piece.column)
        spans = answer_spans.read_spans(target_value(target, values), starts, passage[last].text)
        return tuple((text, len(joined(passage[:last])) + start) for text, start in spans)

    def _weight(self, value: Any) -> float:
        if (weight := as_number(value, self.decimal_mark)) < 0:
            raise BadValue(f"the weight {shown(value)} is negative", "Give a number from 0 up.")
        return weight

    def _target(self, read: Callable[[Template, Values], Value], values: Values, needed: bool) -> Value | None:
        try:
            return None if self.target is None else read(self.target, values)
        except BadValue as bad:
            if not needed:
                return None
            raise BadValue(bad.problem, bad.cure, bad.column or str(self.target)) from None

    def _inputs(self, values: Values) -> tuple[Text, ...]:
        first = self.inputs[0].fill(values, "input")
        if self.form == "instruction":
            column = self.extras.get("input", "input")
            if more := _read(values, column, _optional_text):
                first += (Piece("\n\n", None), Piece(more, column))
        return (first, self.inputs[1].fill(values, "input")) if len(self.inputs) == 2 else (first,)

    def _answer(self, target: Template, values: Values) -> Text:
        return target.fill(values, "answer")

    def _number(self, target: Template, values: Values) -> float:
        return as_number(target_value(target, values), self.decimal_mark)

    def _labels(self, target: Template, values: Values) -> tuple[str, ...]:
        if self.label_flags and target.field is None:
            return tuple(path for path in target.fields if _read(values, path, labels.is_set))
        value = target_value(target, values)
        if self.label_flags:
            found = labels.flagged(value, len(self.label_names))
        elif self.target_kind is TargetKind.CLASS:
            found = [as_label(value)]
        elif self.target_kind is TargetKind.CLASSES:
            found = labels.several(value, self.label_separator)
        else:
            found = [as_label(tag) for tag in _items(value)]
        if self.label_names:
            found = [labels.named(label, self.label_names, self.first_label_id) for label in found]
        if self.normal_labels and not "".join(found).isascii():
            found = [unicodedata.normalize("NFC", label) for label in found]
        return tuple(found)

    def _tagged(self, row: Row, need_target: bool) -> Record:
        path = self.inputs[0].fields[0]
        value = unpacked(reach(row.values, path))
        if self.form == "spans" and not isinstance(value, list):
            return self._spanned(row, joined(self._inputs(row.values)[0]), need_target)
        listed = _read(row.values, path, lambda value: tuple(map(as_text, _items(value))))
        tags = self._target(self._labels, row.values, need_target)
        if tags is not None and len(tags) != len(listed):
            if need_target:
                problem = f"there are {len(listed)} words but {len(tags)} tags"
                raise BadValue(problem, "Give each word one tag.", str(self.target))
            tags = None
        if not isinstance(value, str):
            return Record(row.place, words=listed, labels=tags)
        # A text that comes with a tag for each word is divided already.
        return _cut_into_words(row, value, divided(value, None if tags else self.word_rule), tags)

    def _spanned(self, row: Row, text: str, need_target: bool) -> Record:
        offsets = divided(text, self.word_rule)
        if not need_target:
            return _cut_into_words(row, text, offsets, None)
        spans = self._target(
            lambda target, values: words.read_spans(target_value(target, values), text), row.values, True
        )
        pieces, tags = zip(*words.tagged(offsets, spans or ()), strict=True)
        warnings = (_SPAN_INSIDE_A_WORD,) if len(pieces) > len(offsets) else ()
        tags = tuple(unicodedata.normalize("NFC", tag) for tag in tags)
        return replace(_cut_into_words(row, text, pieces, tags), warnings=warnings)

    def _conversation(self, values: Values, need_target: bool) -> Conversation:
        filled_in: Text = ()
        if self.form == "messages":
            turns = _read(values, self.inputs[0].fields[0], self._given_turns)
        else:
            filled_in = self._inputs(values)[0]
            turns = [conversations.turn("user", joined(filled_in))]
        turns += self._target(self._answer_turns, values, need_target) or []
        if need_target and not any(turn.learned for turn in turns):
            cure = "Add an assistant turn, or give one a weight of 1."
            raise BadValue("the conversation has no assistant turn to learn", cure, str(self.target or self.inputs[0]))
        if self.reasoning:
            turns = [conversations.without_reasoning_field(turn, inline=self.reasoning == "inline") for turn in turns]
        extras = self.extras | {role: name for name, role in self._usual_extras.items() if values.get(name)}
        if not (extras or self.system):
            return Conversation(tuple(turns), filled_in=filled_in)
        turns = self._with_extras(turns, values, extras)
        return Conversation(tuple(turns), _read(values, extras.get("tools"), conversations.read_tools), filled_in)

    @cached_property
    def _usual_extras(self) -> dict[str, str]:
        """Roles by column name. A late row, or the eval file, may bring a column that the first rows lacked."""
        used = {names.plain(path) for text in (*self.inputs, self.target) if text for path in text.fields}
        return {name: role for role, known in names.EXTRAS.items() for name in reversed(known) if name not in used}

    def _with_extras(self, turns: list[Turn], values: Values, extras: dict[str, str]) -> list[Turn]:
        turns = _read(values, extras.get("history"), conversations.read_history) + turns
        system = _read(values, extras.get("system"), conversations.read_system)
        if system and turns[0].message != {"role": "system", "content": system}:
            if turns[0].message["role"] == "system":
                problem = "the row has a system prompt here and another in its first turn"
                raise BadValue(problem, "Keep one of them.", extras["system"])
            turns.insert(0, conversations.turn("system", system))
        if self.system and turns[0].message["role"] != "system":
            turns.insert(0, conversations.turn("system", self.system))
        return turns

    def _given_turns(self, value: Any) -> list[Turn]:
        if self.ranks_answers and ranked.is_transcript(value):
            value = ranked.messages_of(value)
        return conversations.read_turns(value, learned=self.target is None)

    def _answer_turns(self, target: Template, values: Values) -> list[Turn]:
        value = reach(values, target.field) if target.field else None
        if isinstance(value, dict) and conversations.is_message(value):
            return conversations.read_turns([value])
        if isinstance(value, list) or (self.form == "messages" and conversations.is_conversation(value)):
            return conversations.read_turns(value)
        return [conversations.turn("assistant", joined(target.fill(values, "answer")))]


def target_value(target: Template, values: Values) -> Any:
    return reach(values, target.field) if target.field else joined(target.fill(values, "target"))


def _read(values: Values, path: str | None, read: Callable[[Any], Value]) -> Value:
    try:
        return read(None if path is None else reach(values, path))
    except BadValue as bad:
        raise BadValue(bad.problem, bad.cure.replace("COLUMN", str(path)), path) from None


def _optional_text(value: Any) -> str:
    return "" if is_blank(value) else as_lines(value)


def _texts(value: Any) -> list[str]:
    return [as_text(item) for item in (value if isinstance(value, list) else [value]) if not is_blank(item)]


def _cut_into_words(row: Row, text: str, offsets: Sequence[Offsets], tags: tuple[str, ...] | None) -> Record:
    found = tuple(text[start:end] for start, end in offsets)
    return Record(row.place, words=found, raw_text=text, offsets=tuple(offsets), labels=tags)


def _items(value: Any) -> list[Any]:
    """Words or tags: a list, or text with spaces between them."""
    value = unpacked(value)
    items = value.split() if isinstance(value, str) else value
    if not isinstance(items, list) or not items:
        raise BadValue(f"expected a list with one item for each word, found {shown(value)}", "Fill it in.")
    return items


def _quoted(template: Template) -> str:
    return template.field or f'"{template}"'
