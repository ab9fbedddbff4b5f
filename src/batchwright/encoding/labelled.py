"""Rows with labels: one class, several classes or a number for a whole text or pair, or a tag for each word."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from itertools import chain

from batchwright.data.records import Record
from batchwright.data.rows import BadRow
from batchwright.encoding.answers import no_tokens
from batchwright.encoding.codec import Codec, Frame
from batchwright.encoding.cross_encoders import OTHER_LABELS
from batchwright.encoding.encoder import Encoded, Encoder, Prompt
from batchwright.encoding.inputs import InputEncoder, Tokens, no_room
from batchwright.encoding.word_windows import WordWindow, tag_positions, word_windows
from batchwright.example import IGNORE, Example, Labels
from batchwright.model.source import ModelSource
from batchwright.objectives.base import Family
from batchwright.recipe import Recipe

_MOST_NAMED = 12


class LabelIds:
    def __init__(self, names: Sequence[str]) -> None:
        self._ids = {name: index for index, name in enumerate(names)}

    def of(self, record: Record) -> list[int] | BadRow:
        try:
            return [self._ids[name] for name in record.labels or ()]
        except KeyError as missing:
            return BadRow(
                record.place,
                f"the label {missing.args[0]!r} does not occur in training",
                f"Correct it, or add training rows that have it. The labels are {listed_labels(self._ids)}.",
            )


def ordered_labels(
    names: Collection[str], head: Sequence[str], declared: Sequence[str], *, tags: bool
) -> tuple[str, ...]:
    """A head that knows every name keeps its ids; next come the ids that the data declares. Row order never counts."""
    for known in (head, declared):
        if names and set(names) <= set(known):
            return tuple(known)
    if all(map(_is_number, names)):
        return tuple(sorted(names, key=lambda name: (float(name), name)))
    if tags:
        return tuple(sorted(names, key=lambda name: (name != "O", name.partition("-")[2], name)))
    return tuple(sorted(names))


def listed_labels(names: Collection[str]) -> str:
    shown = ", ".join(repr(name) for name in list(names)[:_MOST_NAMED])
    return shown if len(names) <= _MOST_NAMED else f"{shown} and {len(names) - _MOST_NAMED:,} more"


def takes_token_types(source: ModelSource) -> bool:
    return "token_type_ids" in source.tokenizer.model_input_names and getattr(source.config, "type_vocab_size", 0) > 1


def _is_number(name: str) -> bool:
    try:
        return math.isfinite(float(name))
    except ValueError:
        return False


class _LabelEncoder(Encoder):
    def settled(self, records: Iterable[Record]) -> Recipe:
        recipe = self.recipe
        if not recipe.objective.named_labels:
            return recipe
        names = {name for record in records for name in record.labels or ()}
        labels = ordered_labels(names, recipe.labels, recipe.columns.label_names, tags=recipe.objective.per_token)
        return replace(recipe, labels=labels)


class SequenceEncoder(_LabelEncoder):
    def __init__(self, source: ModelSource, recipe: Recipe) -> None:
        self.recipe = recipe
        self._source = source
        self._codec = Codec(source.tokenizer)
        self._label_ids = LabelIds(recipe.labels)
        self._takes_token_types = takes_token_types(source)

    def encode(self, records: Sequence[Record]) -> list[Encoded | BadRow]:
        inputs, tokens = self._tokens(records)
        return [self._example(inputs, record, row) for record, row in zip(records, tokens, strict=True)]

    def prompts(self, records: Sequence[Record]) -> list[Prompt | BadRow]:
        inputs, tokens = self._tokens(records)
        return [self._prompt(inputs, record, row) for record, row in zip(records, tokens, strict=True)]

    def _tokens(self, records: Sequence[Record]) -> tuple[InputEncoder, list[Tokens]]:
        rows = [record.inputs for record in records]
        inputs = InputEncoder(Frame.around(self._codec, rows), keep_cue=False)
        return inputs, inputs.within(rows, self.recipe.max_length)

    def _prompt(self, inputs: InputEncoder, record: Record, tokens: Tokens) -> Prompt | BadRow:
        frame = inputs.frame
        if inputs.is_empty(tokens):
            return no_tokens(record, "input")
        if self._source.family == Family.SEQ2SEQ and any(frame.tail[0] in frame.bare(body) for body in tokens.bodies):
            return BadRow(
                record.place,
                f"the text holds {self._codec.decode(frame.tail[:1])}, by which this model's head finds the text's end",
                "Remove it.",
            )
        typed = self._takes_token_types and len(tokens.bodies) == 2
        types = frame.token_types(tokens.bodies, len(tokens.ids)) if typed else None
        return Prompt(tokens.ids, types, cuts=tokens.cuts)

    def _example(self, inputs: InputEncoder, record: Record, tokens: Tokens) -> Encoded | BadRow:
        prompt = self._prompt(inputs, record, tokens)
        if isinstance(prompt, BadRow):
            return prompt
        labels = self._labels(record)
        if isinstance(labels, BadRow):
            return labels
        return Encoded([Example(prompt.input_ids, labels, prompt.token_type_ids)], tokens.cuts, inputs.unknown(tokens))

    def _labels(self, record: Record) -> Labels | BadRow:
        if self.recipe.objective.gives_odds and not 0 <= (record.number or 0) <= 1:
            problem = f"the label is {record.number:g}, and the model gives one score for a pair"
            return BadRow(record.place, problem, OTHER_LABELS)
        ids = self._label_ids.of(record)
        return ids if isinstance(ids, BadRow) else self.recipe.objective.labels_of(record, ids, len(self.recipe.labels))


_WORD_LOST = "A word holds nothing that the tokenizer keeps, so its tag is not learned."
_WORD_CUT = "A word is longer than --max-length, so only its start is read."
_FIRST_WINDOW = "This run began by learning only the first window of a long text, and goes on so."


class TagEncoder(_LabelEncoder):
    """A word's first token carries its tag. A long text becomes overlapping windows, each an example.

    Words are encoded one by one, each as it would be after a space. That is what transformers does with
    `is_split_into_words=True` and `add_prefix_space=True`, and it needs no offsets.
    """

    def __init__(self, source: ModelSource, recipe: Recipe) -> None:
        self.recipe = recipe
        self._codec = Codec(source.tokenizer)
        self._frame = Frame.around_text(self._codec)
        self._label_ids = LabelIds(recipe.labels)
        self._special = len(self._frame.head) + len(self._frame.tail)
        if recipe.max_length is not None and recipe.max_length <= self._special:
            raise no_room(recipe.max_length, self._special)

    def encode(self, records: Sequence[Record]) -> list[Encoded | BadRow]:
        return [self._example(record, words) for record, words in zip(records, self._words(records), strict=True)]

    def prompts(self, records: Sequence[Record]) -> list[Prompt | BadRow]:
        return [self._prompt(record, words) for record, words in zip(records, self._words(records), strict=True)]

    def _words(self, records: Sequence[Record]) -> list[list[list[int]]]:
        """For each record, the ids of each word."""
        distinct = list({word for record in records for word in record.words or ()})
        ids = dict(zip(distinct, self._codec.continuation_ids([" " + word for word in distinct]), strict=True))
        return [[ids[word] for word in record.words or ()] for record in records]

    def _windows(self, record: Record, words: list[list[int]]) -> list[WordWindow] | BadRow:
        windows = word_windows(words, self._frame.head, self._frame.tail, self.recipe.max_length)
        return windows or BadRow(record.place, "the words hold no text that the tokenizer keeps", "Fill them in.")

    def _prompt(self, record: Record, words: list[list[int]]) -> Prompt | BadRow:
        windows = self._windows(record, words)
        if isinstance(windows, BadRow):
            return windows
        more = [Prompt(window.ids) for window in windows[1:]]
        return Prompt(windows[0].ids, word_starts=tag_positions(windows, len(words)), more_windows=more)

    def _example(self, record: Record, words: list[list[int]]) -> Encoded | BadRow:
        windows = self._windows(record, words)
        if isinstance(windows, BadRow):
            return windows
        tags = self._label_ids.of(record)
        if isinstance(tags, BadRow):
            return tags
        warnings = [] if all(words) else [_WORD_LOST]
        if max(map(len, words)) + self._special > max(len(window.ids) for window in windows):
            warnings.append(_WORD_CUT)
        if len(windows) > 1 and not getattr(self.recipe.objective, "learns_every_window", True):
            windows = windows[:1]
            warnings.append(_FIRST_WINDOW)
        examples = []
        for window in windows:
            labels = [IGNORE] * len(window.ids)
            for word, start in window.starts.items():
                labels[start] = tags[word]
            examples.append(Example(window.ids, labels))
        unknown = self._codec.unknown("input", " ".join(record.words or ()), list(chain.from_iterable(words)))
        return Encoded(examples, unknown=unknown, warnings=warnings)
