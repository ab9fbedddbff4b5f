"""One prediction for a whole text or pair: a class, a set of classes, or a number."""

from collections.abc import Sequence

from batchwright.data.records import Record
from batchwright.data.rows import BadRow
from batchwright.example import Example, Labels
from batchwright.model_info import ModelInfo
from batchwright.tasks.answers import no_tokens
from batchwright.tasks.base import Encoded, Prompt, Task, TaskSettings
from batchwright.tasks.codec import Codec
from batchwright.tasks.frame import Frame
from batchwright.tasks.inputs import InputEncoder, Tokens
from batchwright.tasks.labels import LabelIds


class SequenceTask(Task):
    def __init__(self, info: ModelInfo, settings: TaskSettings) -> None:
        self.settings = settings
        self._info = info
        self._codec = Codec(info.tokenizer)
        self._label_ids = LabelIds(settings.labels)
        self._takes_token_types = (
            "token_type_ids" in info.tokenizer.model_input_names and getattr(info.config, "type_vocab_size", 0) > 1
        )

    def encode(self, records: Sequence[Record]) -> list[Encoded | BadRow]:
        inputs, tokens = self._tokens(records)
        return [self._example(inputs, record, row) for record, row in zip(records, tokens, strict=True)]

    def prompts(self, records: Sequence[Record]) -> list[Prompt | BadRow]:
        inputs, tokens = self._tokens(records)
        return [self._prompt(inputs, record, row) for record, row in zip(records, tokens, strict=True)]

    def _tokens(self, records: Sequence[Record]) -> tuple[InputEncoder, list[Tokens]]:
        rows = [record.inputs for record in records]
        inputs = InputEncoder(Frame.around(self._codec, rows), keep_cue=False)
        return inputs, inputs.within(rows, self.settings.max_length)

    def _prompt(self, inputs: InputEncoder, record: Record, tokens: Tokens) -> Prompt | BadRow:
        frame = inputs.frame
        if inputs.is_empty(tokens):
            return no_tokens(record, "input")
        if self._info.family == "seq2seq" and any(frame.tail[0] in frame.bare(body) for body in tokens.bodies):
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
        if self.settings.objective == "regress":
            assert record.number is not None
            return float(record.number)
        ids = self._label_ids.of(record)
        if isinstance(ids, BadRow):
            return ids
        if self.settings.objective == "classify":
            return ids[0]
        present = [0.0] * len(self.settings.labels)
        for label in ids:
            present[label] = 1.0
        return present
