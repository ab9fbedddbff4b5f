"""Find the input and the target among plain columns: by their names first, then by their values."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import permutations
from typing import Any

from batchwright.data import names, profiles
from batchwright.data.profiles import ColumnProfile
from batchwright.data.records import Piece
from batchwright.data.rows import Table
from batchwright.data.templates import Template, reach
from batchwright.data.values import unpacked
from batchwright.errors import BatchwrightError
from batchwright.objectives import tasks
from batchwright.objectives.base import Family, TargetKind
from batchwright.options import DataOptions


def named(columns: list[ColumnProfile], *wanted: str) -> ColumnProfile | None:
    """The column with the earliest of the wanted names. A field inside an object counts only if no column does."""
    by_name = {column.path: column for column in columns}
    by_name = by_name if names.find(by_name, *wanted) else {column.name: column for column in reversed(columns)}
    found = names.find(by_name, *wanted)
    return None if found is None else by_name[found]


@dataclass
class Guesser:
    table: Table
    options: DataOptions
    family: Family
    given_inputs: tuple[Template, ...]
    given_target: Template | None
    need_target: bool
    notices: list[str] = field(default_factory=list)

    @property
    def asked(self) -> TargetKind | None:
        """What --task says the rows hold."""
        return None if self.options.task is None else tasks()[self.options.task]

    @cached_property
    def columns(self) -> list[ColumnProfile]:
        return profiles.profile_table(self.table)

    def free(self, *taken: Template | None) -> list[ColumnProfile]:
        """The columns that no option names."""
        templates = (*self.given_inputs, self.given_target, *taken)
        used = {names.plain(path) for template in templates if template for path in template.fields}
        return [
            column
            for column in self.columns
            if not any(f"{path}.".startswith(f"{names.plain(column.path)}.") for path in used)
        ]

    @property
    def _generates(self) -> bool:
        """Whether the options or the model already say that the target is text."""
        if self.options.task is not None:
            return self.asked is TargetKind.ANSWER
        worded = any(isinstance(part, Piece) for template in self.given_inputs for part in template.parts[-1:])
        return self.family == Family.SEQ2SEQ or self.options.as_chat or (worded and self.family == Family.CAUSAL)

    def target(self) -> Template | None:
        if self.given_target is not None or self.asked is TargetKind.WHOLE_TEXT:
            return self.given_target
        path = self._tags() or self._target_by_name()
        if path is None and self.need_target and (flags := self._flag_columns()):
            return Template(tuple(part for path in flags for part in (Piece(",", None), path))[1:])
        if path is None and self.need_target:
            path = self._target_by_values()
            if path is not None:
                self.notices.append(f"Column {path!r} is taken as the target, by its values. --target overrides that.")
        return None if path is None else Template.of(path)

    def _flag_columns(self) -> list[str]:
        """A column of zeros and ones for each label."""
        marks = [column for column in self.free() if column.kind in ("category", "number")]
        flags = [column.path for column in marks if column.holds_flags]
        detected = self.options.task is None and not self._generates and 2 < len(flags) == len(marks)
        return flags if len(flags) > 1 and (detected or self.asked is TargetKind.CLASSES) else []

    def _filled(self, columns: list[ColumnProfile]) -> list[ColumnProfile]:
        """Without those that only a few rows use, such as remarks."""
        return [column for column in columns if 2 * len(column.values) > len(self.table.sample)]

    def _words(self, target: Template | None = None) -> ColumnProfile | None:
        if self.given_inputs:
            given = profiles.profile(self.table, self.given_inputs[0].fields[0])
            return given if given.kind == "list" else None
        lists = [column for column in self.free(target) if column.kind == "list" and not _lists_answers(column)]
        of_text = [column for column in lists if all(isinstance(item, str) for item in _all_items(column))]
        if self.table.headerless:  # CoNLL puts the words first, after at most their number
            of_text = [column for column in of_text if not all(map(str.isdecimal, _all_items(column)))][:1]
        variety = {column.path: len(set(_all_items(column))) for column in of_text}
        return named(lists, *names.WORDS) or max(of_text, key=lambda column: variety[column.path], default=None)

    def _aligned(self, words: ColumnProfile, path: str) -> bool:
        """Whether most rows have one item at `path` for each word."""
        pairs = [[unpacked(reach(row.values, at)) for at in (words.path, path)] for row in self.table.sample]
        same = sum(isinstance(a, list) and isinstance(b, list) and len(a) == len(b) for a, b in pairs)
        return words.path != path and 2 * same >= len(pairs)

    def _tags(self) -> str | None:
        words = self._words() if self.asked in (None, TargetKind.TAGS) else None
        if words is None:
            return None
        aligned = [column for column in self.free() if column.kind == "list" and self._aligned(words, column.path)]
        if self.options.task is None and self.family != Family.ENCODER and named(aligned, *names.ANSWERS):
            return None
        tags = named(aligned, *names.TAGS)
        if tags is None and len(aligned) > 1 and not self.table.headerless:
            raise self.unsure("which column holds the tags", [f"--target {_typed(column)}" for column in aligned])
        if len(aligned) > 1:
            self.notices.append(f"Of several columns of tags, {(tags or aligned[-1]).path!r} is learned; see --target.")
        return (tags or aligned[-1]).path if aligned else None

    def _target_by_name(self) -> str | None:
        free = self.free()
        wanted = (*names.LABELS, *names.SCORES, *names.ANSWERS)
        if self.asked is TargetKind.NUMBER:
            wanted = (*names.SCORES, *wanted)
        elif self._generates or (self.options.task is None and self.family == Family.CAUSAL):
            wanted = (*names.ANSWERS, *wanted)
        if not self.given_inputs and named(free, "question") is None:  # a query is an answer only to a question
            wanted = tuple(name for name in wanted if name != "query")
        found = named(free, *wanted)
        inside = named(list(filter(_lists_answers, free)), "text")
        if found is None and inside is None:
            return self._empty_column(*wanted)
        found = found or inside
        assert found is not None
        return self._first_answer(found) if found is inside or named([found], *names.ANSWERS[:-2]) else found.path

    def _empty_column(self, *wanted: str) -> str | None:
        """A column that has the right name and no values is still the one meant; its rows are then reported."""
        taken = {column.path.partition(".")[0] for column in self.columns}
        return names.find([name for name in self.table.columns if name not in taken], *wanted)

    def _first_answer(self, column: ColumnProfile) -> str:
        """Question-answering sets list every accepted answer."""
        path = {"list": f"{column.path}.0", "objects": f"{column.path}.0.text"}.get(column.kind)
        stored_as_list = any(isinstance(value, list) for value in column.values)
        if path is None or not stored_as_list or self.family == Family.ENCODER:
            return column.path
        if not _lists_answers(column) or not profiles.profile(self.table, path).values:
            return column.path
        self.notices.append(f"Of each row's answers the first is learned: {{{path}}}.")
        return path

    def _target_by_values(self) -> str | None:
        free = self._filled(self.free())
        texts = [column for column in free if column.kind == "text"]
        marks = [column for column in free if column.kind in ("category", "number", "list")]
        others = [column for column in free if column.kind != "identifier"]
        if profiles.deeper_records(self.table) and self.options.task is None:
            raise self.unsure("which column is the target")
        if self.given_inputs and len(others) == 1:
            return others[0].path
        marks = [column for column in marks if _could_be_a_target(column)] or marks
        learns_text = self.options.task is None and self.family == Family.CAUSAL
        if len(marks) == 1 and (texts or self.given_inputs):
            might_generate = len(texts) > 1 and marks[0].kind != "number" and (learns_text or self._generates)
            if not might_generate and not (learns_text and named(texts, *names.RUNNING_TEXT)):
                return marks[0].path
        if len(others) == 2 and not self.given_inputs:
            if self.family == Family.ENCODER or self.asked not in (None, TargetKind.ANSWER):
                short, long = sorted(others, key=lambda column: column.mean_length)
                if 2 * short.mean_length < long.mean_length and all(len(str(v).split()) < 3 for v in short.values):
                    return short.path
            elif self.table.headerless:
                return others[1].path
        whole = len(others) == 0 if self.given_inputs else len(texts) == 1 and not marks
        whole = whole or (len(self.table.columns) == 1 and len(self.columns) == 1)
        asks = not self.given_inputs and named(texts, "prompt", "question", "instruction", "input", "query")
        if whole and not asks and self.options.task is None and not self._generates:
            return None
        raise self.unsure("which column is the target")

    def kind_from_shape(self, target: Template | None) -> TargetKind | None:
        """None where only the target's values can tell labels from numbers."""
        if target is None:
            return (
                TargetKind.ANSWER
                if self._generates or (self.family == Family.CAUSAL and not self.need_target)
                else TargetKind.WHOLE_TEXT
            )
        column = profiles.profile(self.table, target.fields[0])
        is_answer = self.family != Family.ENCODER and named([column], *names.ANSWERS[:-2]) is not None
        words = self._words(target) if column.kind == "list" and not is_answer else None
        if words and self._aligned(words, column.path):
            return TargetKind.TAGS
        if self._generates:
            return TargetKind.ANSWER
        if len(target.fields) > 1 and all(profiles.profile(self.table, path).holds_flags for path in target.fields):
            return TargetKind.CLASSES
        if is_answer or (self.family == Family.CAUSAL and target.field is None):
            return TargetKind.ANSWER
        if column.kind == "list":
            return TargetKind.CLASSES
        words_each = sum(len(str(value).split()) for value in column.values) / max(len(column.values), 1)
        repeats = len(set(map(str, column.values))) <= len(column.values) / 2
        if named([column], *names.LABELS, *names.SCORES) and (
            self.family == Family.ENCODER or repeats or words_each < 4
        ):
            return None
        is_mark = column.kind in ("category", "number") or (
            self.family == Family.ENCODER and (repeats or words_each < 3)
        )
        return None if is_mark else TargetKind.ANSWER

    def inputs(self, kind: TargetKind, target: Template | None) -> tuple[Template, ...]:
        if self.given_inputs:
            return self.given_inputs
        free = self.free(target)
        if kind is TargetKind.TAGS and (words := self._words(target) or named(free, *names.WORDS)):
            return (Template.of(words.path),)
        texts = [column for column in self._filled(free) or free if column.kind == "text"]
        if kind in (TargetKind.CLASS, TargetKind.CLASSES, TargetKind.NUMBER) and (
            pair := self._sentence_pair(texts, free)
        ):
            return tuple(Template.of(column.path) for column in pair)
        wanted = (*names.RUNNING_TEXT, *names.INPUTS) if kind is TargetKind.WHOLE_TEXT else names.INPUTS
        found = named(free, *wanted[:-1]) if kind is TargetKind.ANSWER else None
        found = found or named(texts, *wanted) or named(free, *wanted[:-1])
        candidates = texts or [column for column in free if column.kind != "identifier"] or free
        found = found or (candidates[0] if len(candidates) == 1 else None)
        if found is None and (empty := self._empty_column(*wanted)):
            return (Template.of(empty),)
        if found is None:
            raise self.unsure("which column is the input", target=target)
        context = named([column for column in free if column is not found], *names.CONTEXTS)
        if context is not None and kind is TargetKind.ANSWER:
            return (Template((context.path, Piece("\n\n", None), found.path)),)
        return (Template.of(found.path),)

    def _sentence_pair(
        self, texts: list[ColumnProfile], free: list[ColumnProfile]
    ) -> tuple[ColumnProfile, ColumnProfile] | None:
        """One side may be a few short texts that repeat, such as the hypotheses of a fixed list."""
        if self.table.headerless:
            return (texts[0], texts[1]) if len(texts) == 2 else None
        repeating = [column for column in self._filled(free) if column.kind == "category"]
        pair = _twins(texts) or _twins(texts + repeating)
        return pair if pair and any(column.kind == "text" for column in pair) else None

    def unsure(self, what: str, choices: list[str] | None = None, target: Template | None = None) -> BatchwrightError:
        lines = "".join(f"\n  {choice}" for choice in choices or self._choices(target or self.given_target))
        cure = f"Say it with options, for example:{lines}" if lines else "Name the columns with --input and --target."
        cause = f"It is not clear {what} in {self.table.name}.\n{profiles.listing(self.table)}"
        return BatchwrightError(cause, cure + profiles.records_hint(self.table))

    def _choices(self, target: Template | None) -> list[str]:
        free = [column for column in self.free(target) if column.kind in ("text", "category", "number", "list")]
        texts = sorted((column for column in free if column.kind == "text"), key=lambda column: -column.mean_length)[:3]
        if target is not None:
            pair = [f"--input {_typed(texts[0])} --input {_typed(texts[1])}"] if len(texts) > 1 else []
            return [f"--input {_typed(column)}" for column in texts] + (pair if self.family == Family.ENCODER else [])
        targets = [column for column in free if column.kind != "text" or self.family != Family.ENCODER]
        if self.given_inputs:
            return [f"--target {_typed(column)}" for column in targets[:6]] + ["--task text"]
        texts = [column for column in free if column in texts]
        pairs = [f"--input {_typed(a)} --target {_typed(b)}" for a in texts for b in targets if a is not b][:6]
        whole = [f"--task text --input {_typed(column)}" for column in texts[:1] if self.family != Family.SEQ2SEQ]
        return pairs + whole


def _twins(texts: list[ColumnProfile]) -> tuple[ColumnProfile, ColumnProfile] | None:
    pairs = [
        (first, second)
        for first, second in permutations(texts, 2)
        if names.are_twins(first.name, second.name)
        and (names.plain(first.name) < names.plain(second.name) or not names.are_twins(second.name, first.name))
    ]
    return pairs[0] if len(pairs) == 1 else None


def _lists_answers(column: ColumnProfile) -> bool:
    return names.plain(column.path).partition(".")[0] == "answers"


def _all_items(column: ColumnProfile) -> list[Any]:
    return [item for value in map(unpacked, column.values) if isinstance(value, list) for item in value]


def _could_be_a_target(column: ColumnProfile) -> bool:
    """Long numbers that never repeat are ids, and a value that never changes teaches nothing."""
    texts = [str(value) for value in column.values]
    distinct = len(set(texts))
    return distinct > 1 and not (distinct == len(texts) and all(text.isdecimal() and len(text) > 3 for text in texts))


def _typed(column: ColumnProfile) -> str:
    """The column as a shell takes it."""
    if "." in column.path:
        return f'"{{{column.path}}}"'
    return column.path if column.path.replace("_", "").isalnum() else f'"{column.path}"'
