"""A source for the encoder and an answer for the decoder, each with a limit of its own."""

from collections.abc import Sequence
from dataclasses import replace

from batchwright.data.records import Record, joined
from batchwright.data.rows import BadRow
from batchwright.errors import BatchwrightError
from batchwright.example import Example
from batchwright.model_info import ModelInfo
from batchwright.tasks.answers import END_INSIDE, Answer, no_tokens, reference
from batchwright.tasks.base import Encoded, Prompt, Task, TaskSettings
from batchwright.tasks.codec import Codec
from batchwright.tasks.frame import Frame, end_token
from batchwright.tasks.inputs import InputEncoder, Tokens

_LINES_LOST = "The answer holds a line break, which this tokenizer cannot write."


class Seq2SeqTask(Task):
    def __init__(self, info: ModelInfo, settings: TaskSettings) -> None:
        self.settings = settings
        self._source_codec = Codec(info.tokenizer)
        self._codec = Codec(info.tokenizer, target=True)
        frame = Frame.around_text(self._codec)
        self._frame = frame if frame.tail else replace(frame, tail=[end_token(info)])
        self.stop_token_ids = (self._frame.tail[0],)
        self._keeps_lines = "\n" in self._codec.decode(self._codec.ids(["a\nb"])[0])
        if settings.max_target_length is not None and settings.max_target_length <= len(frame.head):
            raise BatchwrightError(
                f"--max-target-length {settings.max_target_length} is filled by the answer's special tokens.",
                "Raise it.",
            )

    def encode(self, records: Sequence[Record]) -> list[Encoded | BadRow]:
        inputs, sources = self._sources(records)
        texts = [joined(record.answer or ()) for record in records]
        rows = zip(records, sources, texts, self._codec.ids(texts), strict=True)
        return [self._example(inputs, *row) for row in rows]

    def prompts(self, records: Sequence[Record]) -> list[Prompt | BadRow]:
        inputs, sources = self._sources(records)
        return [
            no_tokens(record, "input")
            if inputs.is_empty(source)
            else Prompt(source.ids, reference=reference(record), cuts=source.cuts)
            for record, source in zip(records, sources, strict=True)
        ]

    def _sources(self, records: Sequence[Record]) -> tuple[InputEncoder, list[Tokens]]:
        rows = [record.inputs for record in records]
        inputs = InputEncoder(Frame.around(self._source_codec, rows), keep_cue=True)
        return inputs, inputs.within(rows, self.settings.max_length)

    def _example(
        self, inputs: InputEncoder, record: Record, source: Tokens, text: str, ids: list[int]
    ) -> Encoded | BadRow:
        if inputs.is_empty(source):
            return no_tokens(record, "input")
        if not (body := self._frame.bare(ids)):
            return no_tokens(record, "answer")
        answer = Answer(self._frame.wrap([body]), len(self._frame.tail))
        labels, cuts = answer.within(self.settings.max_target_length, self._codec)
        warnings = [END_INSIDE] if self.stop_token_ids[0] in body else []
        if not self._keeps_lines and "\n" in text.strip():
            warnings.append(_LINES_LOST)
        unknown = inputs.unknown(source) + self._codec.unknown("answer", text, labels)
        return Encoded([Example(source.ids, labels)], [*source.cuts, *cuts], unknown, warnings)
