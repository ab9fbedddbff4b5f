"""Prompt and answer as one sequence, of which the answer and one end token are learned.

The two sides are encoded apart, so the prompt's tokens never depend on the answer. A space that ends the prompt is
handed to the answer, whose first token holds it in natural text ("Summary:" + " The"). Where neither side brings white
space, a newline ends the prompt. In data where some answers do bring their own, prediction could not know whether to
feed that newline, so there it starts the answer.
"""

from collections.abc import Sequence
from dataclasses import replace

from batchwright.data.records import Piece, Record, Text, joined
from batchwright.data.rows import BadRow
from batchwright.example import IGNORE, Example
from batchwright.model_info import ModelInfo
from batchwright.tasks.answers import END_INSIDE, Answer, no_tokens, prompt_limit, reference
from batchwright.tasks.base import Encoded, Prompt, Task, TaskSettings
from batchwright.tasks.codec import Codec
from batchwright.tasks.frame import Frame, end_token
from batchwright.tasks.inputs import InputEncoder, Texts, Tokens, no_room

_NEWLINE = Piece("\n", None)
_NEWLINE_NOTICES = {
    "prompt": "Neither prompt nor answer brings white space, so a newline is put between them. It ends the prompt.",
    "answer": "Where neither prompt nor answer brings white space, a newline is put between them. "
    "Other answers start with white space of their own, so the newline is learned as the answer's start.",
}
_BOS_INSIDE = "The text holds the start token after its start. It is kept there."


class CausalTask(Task):
    def __init__(self, info: ModelInfo, settings: TaskSettings) -> None:
        self.settings = settings
        self._hard_limit = info.hard_limit
        self._codec = Codec(info.tokenizer)
        self._frame = Frame.around_text(self._codec).open_ended()
        self._inputs = InputEncoder(self._frame, keep_cue=True)
        self._end = end_token(info)
        self.stop_token_ids = (self._end,)

    def revised(self, records: Sequence[Record]) -> TaskSettings:
        for record in records:
            if joined(record.answer or ())[:1].isspace() and not _whole_prompt(record)[-1].text[-1].isspace():
                return replace(self.settings, newline="answer")
        return self.settings

    def encode(self, records: Sequence[Record]) -> list[Encoded | BadRow]:
        sides = [self._sides(record) for record in records]
        rows = [(prompt,) for prompt, _ in sides]
        texts = [answer for _, answer in sides]
        answers = [self._answer(ids) for ids in self._codec.continuation_ids(texts)]
        prompts = self._fit(rows, answers)
        return [self._example(*row) for row in zip(records, prompts, answers, texts, strict=True)]

    def prompts(self, records: Sequence[Record]) -> list[Prompt | BadRow]:
        rows = [(self._prompt(record)[0],) for record in records]
        tokens = self._inputs.whole(rows)
        if (limit := self.settings.max_length) is not None:
            rooms = [prompt_limit(len(row.ids), limit, self.settings, self._hard_limit) for row in tokens]
            tokens = self._inputs.shorten(rows, tokens, rooms)
            if (longest := max((len(row.ids) for row in tokens), default=0)) >= limit:
                raise no_room(limit, longest)
        return [
            Prompt(row.ids, reference=reference(record), cuts=row.cuts) if row.ids else no_tokens(record, "input")
            for record, row in zip(records, tokens, strict=True)
        ]

    def _prompt(self, record: Record) -> tuple[Text, str | None]:
        """The prompt as it is fed, and the white space left for the answer: None if the prompt brought none."""
        *pieces, last = _whole_prompt(record)
        if not last.text[-1].isspace():
            return (*pieces, last, _NEWLINE) if self.settings.newline == "prompt" else (*pieces, last), None
        words = last.text.rstrip()
        space = last.text[len(words) :]
        handed = " " if space.endswith(" ") and (pieces or words) else ""
        # As a piece of the template, the white space survives a cut of the field that brought it.
        return (*pieces, Piece(words, last.column), Piece(space.removesuffix(handed), None)), handed

    def _sides(self, record: Record) -> tuple[Text, str]:
        prompt, handed = self._prompt(record)
        answer = joined(record.answer or ())
        if handed is not None:
            return prompt, handed + answer
        if self.settings.newline == "answer" and answer[:1].isspace():
            return prompt, answer
        self.notices = (_NEWLINE_NOTICES[self.settings.newline],)
        return prompt, answer if self.settings.newline == "prompt" else "\n" + answer

    def _answer(self, ids: list[int]) -> Answer:
        ids = self._frame.without_trailing(self._end, ids)
        for token in self._frame.head:
            if len(rest := self._frame.without_leading(token, ids)) < len(ids):
                ids = ids[: ids.index(token)] + rest
        return Answer([*ids, self._end])

    def _fit(self, rows: Sequence[Texts], answers: Sequence[Answer]) -> list[Tokens]:
        whole = self._inputs.whole(rows)
        limit, most = self.settings.max_length, self.settings.max_target_length
        if limit is None:
            return whole
        rooms = [limit - min(len(answer.ids), most or len(answer.ids)) for answer in answers]
        prompts = self._inputs.shorten(rows, whole, rooms)
        # An answer that cannot stay whole gains nothing from starving its prompt, which may then keep half the room.
        crowded = [i for i, room in enumerate(rooms) if len(prompts[i].ids) > room]
        halves = self._inputs.shorten(
            [rows[i] for i in crowded], [whole[i] for i in crowded], [limit // 2] * len(crowded)
        )
        for i, prompt in zip(crowded, halves, strict=True):
            if len(prompt.ids) >= limit:
                raise no_room(limit, len(prompt.ids))
            prompts[i] = prompt
        return prompts

    def _example(self, record: Record, prompt: Tokens, answer: Answer, text: str) -> Encoded | BadRow:
        if not prompt.ids:
            return no_tokens(record, "input")
        if len(answer.ids) <= 2 and not self._codec.decode(answer.ids[:-1]).strip():
            return no_tokens(record, "answer")
        start, limit = len(prompt.ids), self.settings.max_target_length
        if self.settings.max_length is not None:
            limit = min(self.settings.max_length - start, limit or self.settings.max_length)
        learned, cuts = answer.within(limit, self._codec, start=start)
        ids = prompt.ids + learned
        warnings = [END_INSIDE] if self._end in answer.ids[:-1] else []
        if self._frame.head and self._frame.head[0] != self._end and ids.count(self._frame.head[0]) > 1:
            warnings.append(_BOS_INSIDE)
        unknown = self._inputs.unknown(prompt) + self._codec.unknown("answer", text, learned)
        return Encoded([Example(ids, [IGNORE] * start + learned)], [*prompt.cuts, *cuts], unknown, warnings)


def _whole_prompt(record: Record) -> Text:
    """Its pieces, none of them empty. A second input follows the first on a new line."""
    text = record.inputs[0] if len(record.inputs) == 1 else (*record.inputs[0], _NEWLINE, *record.inputs[1])
    return tuple(piece for piece in text if piece.text) or (_NEWLINE,)
