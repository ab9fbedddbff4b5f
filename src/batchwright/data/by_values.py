"""The fallback for a role that no column's name fills: the one column whose values fit it, or none."""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import permutations

from batchwright.data import names
from batchwright.data.profiles import MESSAGES, ColumnProfile, deeper_records, named, profile
from batchwright.data.records import Piece
from batchwright.data.rows import Table
from batchwright.data.templates import Template
from batchwright.data.values import unpacked
from batchwright.data.words import SPAN_TAG
from batchwright.objectives import tasks
from batchwright.objectives.base import Family, TargetKind
from batchwright.options import DataOptions

_MARKS = ("category", "number", "list")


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
        table = replace(self.table, read=self.table.sample.__iter__)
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

    def free(self, *kinds: str) -> list[ColumnProfile]:
        """The columns of these kinds, or of any, that have no role yet."""
        used = [path for text in (*self.inputs, self.target, *self.taken.values()) if text for path in text.fields]
        return [c for c in self.columns if (not kinds or c.kind in kinds) and not any(map(c.overlaps, used))]

    def candidates(self, *kinds: str) -> list[ColumnProfile]:
        """Without constants, and without what only a few rows fill, such as remarks."""
        return [c for c in self.free(*kinds) if not c.is_constant and 2 * len(c.values) > len(c.cells)]

    def column(self, role: str) -> ColumnProfile:
        return profile(self.table, self.taken[role])


def _sole(columns: list[ColumnProfile]) -> Template | None:
    return Template.of(columns[0].path) if len(columns) == 1 else None


def only_text(rows: Detection) -> Template | None:
    """the only column of text"""
    texts = rows.candidates("text") or rows.free("text")
    if source := named(texts, "source"):  # with other values, it says where a row is from
        return Template.of(source.path)
    if texts or named(rows.free(), *names.INPUTS):
        return _sole(texts)
    others = [c for c in rows.candidates(*_MARKS, "passages") if rows.target or not c.is_named("label", *names.SCORES)]
    return _sole([c for c in others if c.kind != "list" or c.is_named(*names.WORDS)] or rows.candidates("code"))


def only_conversation(rows: Detection) -> Template | None:
    """the only column of messages"""
    return _sole([column for column in rows.free(*MESSAGES) if not column.is_named("history", *names.ANSWERS)])


def only_spans(rows: Detection) -> Template | None:
    """the only column of spans"""
    return _sole(rows.free("spans"))


def only_target(rows: Detection) -> Template | None:
    """the only column of labels or numbers, or a column of 0 and 1 for each label"""
    flags = [column.path for column in rows.free("category", "number") if column.holds_flags]
    only_flags = len(flags) > 2 and all(column.path in flags for column in rows.candidates(*_MARKS))
    if len(flags) > 1 and (rows.asked is TargetKind.CLASSES or (only_flags and not (rows.asked or rows.must_write))):
        return Template.listing(",", flags)
    if found := _sole(_targets(rows) if rows.asked or not deeper_records(rows.table) else []):
        rows.notices.append(f"Column {found.field!r} is taken as the target, by its values. --target overrides that.")
    return found


def _targets(rows: Detection) -> list[ColumnProfile]:
    texts, others = rows.candidates("text"), rows.candidates("text", "passages", *_MARKS)
    if rows.inputs and len(others) == 1:
        return others
    marks = [column for column in rows.candidates(*_MARKS) if not _could_be_ids(column)] or rows.candidates(*_MARKS)
    if len(marks) == 1 and (texts or rows.inputs):
        may_be_a_side_note = (len(texts) > 1 and marks[0].kind != "number") or (
            not rows.must_write and named(texts, *names.RUNNING_TEXT) and not names.speaks_of_labels(marks[0].name)
        )
        if not (rows.can_write and may_be_a_side_note):
            return marks
    if len(others) != 2 or rows.inputs:
        return []
    if rows.can_write:
        return others[1:] if all(column.path.isdecimal() for column in others) else []
    short, long = sorted(others, key=lambda column: column.mean_length)
    return [short] if 2 * short.mean_length < long.mean_length and short.words_each < 3 else []


def _could_be_ids(column: ColumnProfile) -> bool:
    texts = set(map(str, column.values))
    return len(texts) == len(column.values) and all(text.isdecimal() and len(text) > 3 for text in texts)


def is_all_there_is(rows: Detection) -> bool:
    """Whether nothing is left that could have been meant as a target, and the input asks for none."""
    if rows.asked or rows.target or rows.must_write or not rows.need_target:
        return bool(rows.asked) or not (rows.target or rows.must_write)
    text = rows.column("input")
    is_text = text.kind == "text" or (len(rows.columns) == 1 and text.kind in ("category", "code"))
    is_whole = bool(rows.inputs) or (is_text and not text.is_named(*names.PROMPTS, "instruction", *names.TARGETS))
    may_be_sorted = rows.options.max_rows and any(column.is_constant for column in rows.columns)
    others = rows.candidates("text", "passages", "spans", "objects", "images", *_MARKS)
    return is_whole and not may_be_sorted and not others


def twin(rows: Detection) -> Template | None:
    """a pair such as `sentence1` and `sentence2` or `premise` and `hypothesis`; with no header, the two texts"""
    before = replace(rows, taken={role: taken for role, taken in rows.taken.items() if role != "input"})
    texts = before.candidates("text")
    # One side may be a few short texts that repeat, such as the hypotheses of a fixed list.
    for pool in (texts, texts + before.free("category")):
        pairs = [(a, b) for a, b in permutations(pool[:30], 2) if names.are_twins(a.name, b.name)]
        if rows.table.headerless:
            pairs = [(texts[0], texts[1])] if len(texts) == 2 else []
        if len(pairs) == 1 and any(column.kind == "text" for column in pairs[0]):
            return Template.of(pairs[0]["input" in rows.taken].path)
    return None


def word_list(rows: Detection) -> Template | None:
    """the list with the most different words, or the only text"""
    lists = [c for c in rows.free("list") if not names.find(c.path.split(".")[:1], *names.WRITTEN_ANSWERS)]
    lists = [c for c in lists if 2 * sum(bool(i.isdecimal() or SPAN_TAG.fullmatch(i)) for i in c.items) < len(c.items)]
    lists = lists[:1] if rows.table.headerless else sorted(lists, key=lambda column: len(set(column.items)))[-1:]
    texts = [column for column in rows.candidates("text", "category") if not column.holds_joined_tags]
    return _sole(lists or ([text] if (text := named(texts, *names.INPUTS)) else texts))


def tag_list(rows: Detection) -> Template | None:
    """the only other column with an item for each word; with no header, the last that varies"""
    found = [column for column in rows.free() if _lines_up(rows, column)]
    found = list(filter(_varies, found)) or found
    return _sole(found[-1:] if rows.table.headerless else found)


def _varies(tags: ColumnProfile) -> bool:
    """Within sentences, as a remark or a source does not. The first sentence may hold a heading."""
    later = [value for value in tags.values[1:] if isinstance(value, list) and len(value) > 1]
    within = not later or any(value.count(value[0]) < len(value) for value in later)
    is_one_item = max(Counter(tags.items).values(), default=0) >= 0.99 * len(tags.items)
    return not is_one_item and (within or all(map(SPAN_TAG.fullmatch, tags.items)))


def lined_up(rows: Detection, wanted: tuple[str, ...]) -> tuple[str, ...]:
    """Without the names of columns that hold something else, such as a label for the whole sentence."""
    free = rows.free()
    return tuple(name for name in wanted if rows.asked or ((tags := named(free, name)) and _lines_up(rows, tags)))


def are_tagged(rows: Detection) -> bool:
    if rows.asked or "target" not in rows.taken:
        return bool(rows.asked)
    tags = rows.column("target")
    is_answer = rows.can_write and tags.is_named(*names.WRITTEN_ANSWERS if tags.kind == "list" else names.ANSWERS)
    return _lines_up(rows, tags) and not is_answer


def _lines_up(rows: Detection, tags: ColumnProfile) -> bool:
    """Whether most rows have a tag for each word. Tags may be joined by spaces, if they look like no text."""
    if tags.kind != "list" and (rows.must_write or not tags.holds_joined_tags):
        return False
    if any(item[:1] == "[" and len(item) > 1 for item in tags.items[:1]):
        return False
    words, marks = (
        [cell.split() if isinstance(cell, str) and tags.kind != "list" else cell for cell in map(unpacked, side.cells)]
        for side in (rows.column("input"), tags)
    )
    pairs = zip(words, marks, strict=True)
    return 2 * sum(isinstance(a, list) and isinstance(b, list) and len(a) == len(b) for a, b in pairs) >= len(words)
