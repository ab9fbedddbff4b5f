"""A question and its passage. A long passage is never cut: it becomes overlapping windows, each an example."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from batchwright.data.answer_spans import LEFT_BLANK
from batchwright.data.reading import windows
from batchwright.data.records import Record, joined
from batchwright.data.rows import BadRow
from batchwright.encoding.answers import no_tokens
from batchwright.encoding.codec import Codec, Frame, Offsets
from batchwright.encoding.encoder import Encoded, Encoder, Prompt
from batchwright.encoding.inputs import InputEncoder, Tokens, no_room
from batchwright.encoding.labelled import takes_token_types
from batchwright.errors import BatchwrightError
from batchwright.example import Example
from batchwright.model.source import ModelSource
from batchwright.objectives.extract import ELSEWHERE
from batchwright.recipe import Recipe

_OVERLAP = 128
_INSIDE_A_TOKEN = "The answer starts or ends inside a token, so the whole token is learned."
_FILL_IN = "Fill it in. If the passage holds none, write [] as the answer, or true in a column is_impossible."


class WindowEncoder(Encoder):
    def __init__(self, source: ModelSource, recipe: Recipe) -> None:
        if not hasattr(source.tokenizer, "backend_tokenizer"):
            raise BatchwrightError(
                f"The tokenizer of {source.name} does not say which characters a token covers.", "Choose another model."
            )
        self.recipe, self._codec, self._typed = recipe, Codec(source.tokenizer), takes_token_types(source)
        self._refuses_blanks: bool = getattr(recipe.objective, "refuses_blanks", True)
        self._tally = Counter[str]()
        self._frame = frame = Frame.around_pair(self._codec)
        self._questions = InputEncoder(replace(frame, tail=[]), keep_cue=False)
        assert recipe.max_length is not None
        self._room = recipe.max_length - len(frame.head + frame.middle + frame.tail)
        if self._room < 4:
            raise no_room(recipe.max_length, recipe.max_length - self._room + 4)

    def settled(self, records: Iterable[Record]) -> Recipe:
        objective: Any = self.recipe.objective
        for some in windows(records):
            lengths = map(len, self._codec.ids([record.spans[0][0] for record in some if record.spans]))
            objective = replace(
                objective,
                longest_answer=max(chain([objective.longest_answer], lengths)),
                may_abstain=objective.may_abstain or any(map(self._has_no_answer, some)),
            )
        return replace(self.recipe, objective=objective)

    def take_tally(self) -> Counter[str]:
        tally = self._tally
        self._tally = Counter()
        return tally

    def conclude(self, tally: Counter[str]) -> None:
        if tally["unanswerable"]:
            share = f"{tally['unanswerable']:,} of {tally['rows']:,}"
            self.remarks = (f"{share} rows have no answer, so the model learns when to give none.",)

    def prompts(self, records: Sequence[Record]) -> list[Prompt | BadRow]:
        questions = self._questions.within(
            [record.inputs[:1] for record in records], len(self._frame.head) + self._room // 2
        )
        passages = self._codec.spans([record.passage for record in records])
        return [
            self._prompt(record, question, *passage)
            for record, question, passage in zip(records, questions, passages, strict=True)
        ]

    def encode(self, records: Sequence[Record]) -> list[Encoded | BadRow]:
        rows = zip(records, self.prompts(records), strict=True)
        return [prompt if isinstance(prompt, BadRow) else self._row(record, prompt) for record, prompt in rows]

    def _has_no_answer(self, record: Record) -> bool:
        return record.spans == () or (record.spans == LEFT_BLANK and not self._refuses_blanks)

    def _prompt(self, record: Record, question: Tokens, ids: list[int], offsets: Offsets) -> Prompt | BadRow:
        if self._questions.is_empty(question) or not ids:
            return no_tokens(record, "input")
        frame = self._frame
        start, size = question.ids + frame.middle, self._room - (len(question.ids) - len(frame.head))
        overlap = min(_OVERLAP, size // 2)

        def window(first: int) -> Prompt:
            tokens = start + ids[first : first + size] + frame.tail
            types = frame.token_types(question.bodies, len(tokens)) if self._typed else None
            return Prompt(tokens, types, passage_at=len(start), offsets=offsets[first : first + size])

        first, *rest = map(window, range(0, max(1, len(ids) - overlap), size - overlap))
        return replace(first, cuts=question.cuts, more_windows=rest)

    def _row(self, record: Record, prompt: Prompt) -> Encoded | BadRow:
        """Of several right answers, the first is learned."""
        if record.spans == LEFT_BLANK and self._refuses_blanks:
            return BadRow(record.place, "the answer is missing", _FILL_IN)
        each, warnings = (prompt, *prompt.more_windows), []
        labels = [ELSEWHERE] * len(each)
        if record.spans and not self._has_no_answer(record):
            text, start = record.spans[0]
            end = start + len(text)
            covering = {span for window in each for span in window.offsets if span[0] < end and span[1] > start}
            labels = [_positions(window, covering) for window in each]
            if all(found == ELSEWHERE for found in labels):
                if not covering:
                    return no_tokens(record, "answer")
                return BadRow(record.place, "the answer is too long to lie within one window", "Raise --max-length.")
            if record.passage[min(covering)[0] : max(covering)[1]].strip() != text:
                warnings.append(_INSIDE_A_TOKEN)
        examples = [
            Example(window.input_ids, own, window.token_type_ids) for window, own in zip(each, labels, strict=True)
        ]
        whole = " ".join(joined(text) for text in record.inputs)
        unknown = self._codec.unknown("input", whole, [token for window in each for token in window.input_ids])
        self._tally.update(rows=1, unanswerable=int(self._has_no_answer(record)))
        return Encoded(examples, prompt.cuts, unknown, warnings)


def _positions(window: Prompt, covering: set[tuple[int, int]]) -> list[int]:
    inside = [index for index, span in enumerate(window.offsets, window.passage_at) if span in covering]
    return [inside[0], inside[-1]] if covering and covering <= set(window.offsets) else ELSEWHERE
