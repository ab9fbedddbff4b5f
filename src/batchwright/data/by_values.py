"""The fallback for a role that no column's name fills: the one column whose values fit it, or none."""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import permutations

from batchwright.data import names
from batchwright.data.profiles import MESSAGES, ColumnProfile, deeper_records, named, profile
from batchwright.data.records import Piece
from batchwright.data.rows import Table
from batchwright.data.templates import Template, reach
from batchwright.data.values import unpacked
from batchwright.objectives import tasks
from batchwright.objectives.base import Family, TargetKind
from batchwright.options import DataOptions

_TRIAL_ROWS = 200
_MARKS = ("category", "number", "list")
_TARGETS = (*names.LABELS, *names.SCORES, *names.ANSWERS)


@dataclass(frozen=True)
class Detection:
    """A table, and what the options and the model already say of it."""

    table: Table
    columns: list[ColumnProfile]
    options: DataOptions
    family: Family
    inputs: tuple[Template, ...]
    target: Template | None
    need_target: bool
    taken: dict[str, Template] = field(default_factory=dict)
    """The roles that are filled so far."""
    notices: list[str] = field(default_factory=list)
    spellings: dict[Template, Counter[str]] = field(default_factory=dict)
    """Kept, since counting a target's values reads the whole table."""

    @cached_property
    def first_rows(self) -> Table:
        """To try other options on."""
        table = replace(self.table, read=self.table.sample[:_TRIAL_ROWS].__iter__)
        table.profiles.update(self.table.profiles)
        return table

    @property
    def asked(self) -> TargetKind | None:
        return None if self.options.task is None else tasks()[self.options.task]

    @property
    def can_write(self) -> bool:
        return self.family != Family.ENCODER and self.asked in (None, TargetKind.ANSWER)

    @property
    def must_write(self) -> bool:
        if self.asked is not None:
            return self.asked is TargetKind.ANSWER
        cued = any(isinstance(t.parts[-1], Piece) or names.find(t.fields[1:], *names.CHOICES) for t in self.inputs)
        return self.family == Family.SEQ2SEQ or self.options.as_chat or (cued and self.can_write)

    def free(self) -> list[ColumnProfile]:
        templates = (*self.inputs, self.target, *self.taken.values())
        used = [path for template in templates if template for path in template.fields]
        return [column for column in self.columns if not any(map(column.overlaps, used))]

    def candidates(self, *kinds: str) -> list[ColumnProfile]:
        """Without constants, and without what only a few rows fill, such as remarks."""
        found = [column for column in self.free() if column.kind in kinds and not column.is_constant]
        return [column for column in found if 2 * len(column.values) > len(self.table.sample)]


def _sole(columns: list[ColumnProfile]) -> Template | None:
    return Template.of(columns[0].path) if len(columns) == 1 else None


def only_text(rows: Detection) -> Template | None:
    """the only column of text"""
    texts = rows.candidates("text") or [column for column in rows.free() if column.kind == "text"]
    if source := named(texts, "source"):  # with other values, it says where a row is from
        return Template.of(source.path)
    if texts or named(rows.free(), *names.INPUTS):
        return _sole(texts)
    others = [
        column
        for column in rows.candidates(*_MARKS, "passages")
        if rows.target or not named([column], "label", *names.SCORES)
    ]
    return _sole([c for c in others if c.kind != "list" or named([c], *names.WORDS)] or rows.candidates("code"))


def only_conversation(rows: Detection) -> Template | None:
    """the only column of messages"""
    lists = [column for column in rows.free() if column.kind in MESSAGES]
    return _sole([column for column in lists if not named([column], "history", *names.ANSWERS)])


def only_open_conversation(rows: Detection) -> Template | None:
    """the only column of messages, if no assistant has the last word"""
    found = only_conversation(rows)
    return found if found and profile(rows.table, found.fields[0]).kind == MESSAGES[1] else None


def only_spans(rows: Detection) -> Template | None:
    """the only column of spans"""
    return _sole([column for column in rows.free() if column.kind == "spans"])


def only_target(rows: Detection) -> Template | None:
    """the only column of labels or numbers, or a column of 0 and 1 for each label"""
    if (found := _target(rows)) and found.field:
        rows.notices.append(f"Column {found.field!r} is taken as the target, by its values. --target overrides that.")
    return found


def _target(rows: Detection) -> Template | None:
    texts, marks = rows.candidates("text"), rows.candidates(*_MARKS)
    flags = [column for column in rows.free() if column.kind in _MARKS[:2] and column.holds_flags]
    all_flags = rows.asked is None and not rows.must_write and len(flags) > 2 and all(m in flags for m in marks)
    if len(flags) > 1 and (all_flags or rows.asked is TargetKind.CLASSES):
        return Template.joining([piece for column in flags for piece in (",", Template.of(column.path))][1:])
    if rows.asked is None and deeper_records(rows.table):
        return None
    others = rows.candidates("text", "passages", *_MARKS)
    if rows.inputs and len(others) == 1:
        return _sole(others)
    marks = [column for column in marks if not column.could_be_ids] or marks
    if len(marks) == 1 and (texts or rows.inputs):
        may_be_a_side_note = (len(texts) > 1 and marks[0].kind != "number") or (
            not rows.must_write and named(texts, *names.RUNNING_TEXT) and not names.speaks_of_labels(marks[0].name)
        )
        if not (rows.can_write and may_be_a_side_note):
            return _sole(marks)
    if len(others) != 2 or rows.inputs:
        return None
    if rows.can_write:
        return _sole(others[1:]) if all(column.path.isdecimal() for column in others) else None
    short, long = sorted(others, key=lambda column: column.mean_length)
    return _sole([short]) if 2 * short.mean_length < long.mean_length and short.words_each < 3 else None


def is_all_there_is(rows: Detection) -> bool:
    """Whether nothing is left that could have been meant as a target, and the input asks for none."""
    if rows.asked or rows.target or not rows.need_target:
        return bool(rows.asked) or not (rows.target or rows.must_write)
    text = profile(rows.table, rows.taken["input"].fields[0])
    is_text = text.kind == "text" or (len(rows.columns) == 1 and text.kind in ("category", "code"))
    is_whole = rows.inputs or (is_text and not named([text], *names.PROMPTS, "instruction", *_TARGETS))
    may_be_sorted = rows.options.max_rows and any(column.is_constant for column in rows.columns)
    return (
        bool(is_whole)
        and not may_be_sorted
        and not (rows.must_write or rows.candidates("text", "passages", "spans", "objects", "images", *_MARKS))
    )


def first_twin(rows: Detection) -> Template | None:
    """a pair such as `sentence1` and `sentence2` or `premise` and `hypothesis`; with no header, the two texts"""
    return next(iter(_twins(rows)), None)


def second_twin(rows: Detection) -> Template | None:
    """the other"""
    return next(iter(_twins(replace(rows, taken={k: v for k, v in rows.taken.items() if k != "input"}))[1:]), None)


def _twins(rows: Detection) -> list[Template]:
    """One side may be a few short texts that repeat, such as the hypotheses of a fixed list."""
    texts = [
        column for column in rows.free() if column.kind == "text" and 2 * len(column.values) > len(rows.table.sample)
    ]
    if rows.table.headerless:
        return [Template.of(column.path) for column in texts] if len(texts) == 2 else []
    for pool in (texts, texts + [column for column in rows.free() if column.kind == "category"]):
        pairs = [pair for pair in permutations(pool[:30], 2) if names.are_twins(pair[0].name, pair[1].name)]
        if len(pairs) == 1 and any(column.kind == "text" for column in pairs[0]):
            return [Template.of(column.path) for column in pairs[0]]
    return []


def word_list(rows: Detection) -> Template | None:
    """the list with the most different words, or the only text"""
    lists = [column for column in rows.free() if column.kind == "list" and column.holds_words]
    lists = [column for column in lists if not names.find(column.path.split(".")[:1], *names.ANSWERS[:-2])]
    lists = lists[:1] if rows.table.headerless else sorted(lists, key=lambda column: len(set(column.items)))[-1:]
    texts = [column for column in rows.candidates("text", "category") if not column.holds_joined_tags]
    return _sole(lists or [column for column in texts if column is named(texts, *names.INPUTS)] or texts)


def tag_list(rows: Detection) -> Template | None:
    """the only other column with an item for each word; with no header, the last that varies"""
    found = [column for column in rows.free() if _lines_up(rows, column)]
    found = [column for column in found if not column.is_one_item] or found
    return _sole(found[-1:] if rows.table.headerless else found)


def lined_up(rows: Detection, wanted: tuple[str, ...]) -> tuple[str, ...]:
    """Without the names of columns that hold something else, such as a label for the whole sentence."""
    return tuple(
        name for name in wanted if rows.asked or ((tags := named(rows.free(), name)) and _lines_up(rows, tags))
    )


def are_tagged(rows: Detection) -> bool:
    if rows.asked or "target" not in rows.taken:
        return bool(rows.asked)
    tags = profile(rows.table, rows.taken["target"].fields[0])
    is_answer = rows.can_write and named([tags], *names.ANSWERS[: -2 if tags.kind == "list" else None])
    return _lines_up(rows, tags) and not is_answer


def _lines_up(rows: Detection, tags: ColumnProfile) -> bool:
    """Whether most rows have a tag for each word. Tags may be joined by spaces, if they look like no text."""
    if any(item[:1] == "[" and len(item) > 1 for item in tags.items[:1]):
        return False
    if tags.kind != "list" and (rows.must_write or not tags.holds_joined_tags):
        return False
    pairs = [
        [unpacked(reach(row.values, at)) for at in (rows.taken["input"].fields[0], tags.path)]
        for row in rows.table.sample
    ]
    lists = [
        [side.split() if isinstance(side, str) and tags.kind != "list" else side for side in pair] for pair in pairs
    ]
    return 2 * sum(isinstance(a, list) and isinstance(b, list) and len(a) == len(b) for a, b in lists) >= len(pairs)
