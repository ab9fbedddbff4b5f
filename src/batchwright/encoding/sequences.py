"""A whole text or pair as one sequence, for a head that gives one result for all of it."""

from collections.abc import Sequence

from batchwright.data.records import Record
from batchwright.data.rows import BadRow
from batchwright.encoding.answers import no_tokens
from batchwright.encoding.codec import Codec, Frame
from batchwright.encoding.encoder import Prompt
from batchwright.encoding.inputs import InputEncoder, Tokens
from batchwright.family import Family
from batchwright.model.files.source import ModelSource


def takes_token_types(source: ModelSource) -> bool:
    return "token_type_ids" in source.tokenizer.model_input_names and getattr(source.config, "type_vocab_size", 0) > 1


class SequenceTokens:
    def __init__(self, source: ModelSource, max_length: int | None) -> None:
        self._codec = Codec(source.tokenizer)
        self._max_length = max_length
        self._family = source.family
        self._takes_token_types = takes_token_types(source)

    def of(self, records: Sequence[Record], *, find_unknown: bool = False) -> list[Prompt | BadRow]:
        rows = [record.inputs for record in records]
        inputs = InputEncoder(Frame.around(self._codec, rows), keep_cue=False)
        pairs = zip(records, inputs.within(rows, self._max_length), strict=True)
        return [self._prompt(inputs, record, tokens, find_unknown) for record, tokens in pairs]

    def _prompt(self, inputs: InputEncoder, record: Record, tokens: Tokens, find_unknown: bool) -> Prompt | BadRow:
        frame = inputs.frame
        if inputs.is_empty(tokens):
            return no_tokens(record, "input")
        if self._family == Family.SEQ2SEQ and any(frame.tail[0] in frame.bare(body) for body in tokens.bodies):
            return BadRow(
                record.place,
                f"the text holds {self._codec.decode(frame.tail[:1])}, by which this model's head finds the text's end",
                "Remove it.",
            )
        typed = self._takes_token_types and len(tokens.bodies) == 2
        types = frame.token_types(tokens.bodies, len(tokens.ids)) if typed else None
        return Prompt(tokens.ids, types, cuts=tokens.cuts, unknown=inputs.unknown(tokens) if find_unknown else ())
