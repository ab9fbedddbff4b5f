"""A query with the text that belongs to it, and any that do not. Each text is an example."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from batchwright.data.records import Piece, Record, Text
from batchwright.data.rows import BadRow
from batchwright.encoding.answers import no_tokens
from batchwright.encoding.codec import Codec, Frame
from batchwright.encoding.encoder import Encoded, Encoder, Prompt
from batchwright.encoding.inputs import InputEncoder, Tokens
from batchwright.example import Example
from batchwright.model.source import ModelSource
from batchwright.objectives.embed import NEGATIVE, POSITIVE, QUERY, SIDES
from batchwright.recipe import Recipe

_POOLINGS = {
    "mean": "the mean of its tokens'",
    "max": "the maximum of its tokens'",
    "cls": "its first token's",
    "lasttoken": "its last token's",
}


class MatchEncoder(Encoder):
    def __init__(self, source: ModelSource, recipe: Recipe) -> None:
        self.recipe = recipe
        objective: Any = recipe.objective
        self._objective = objective
        self._inputs = InputEncoder(Frame.around_text(Codec(source.tokenizer)), keep_cue=False)
        self.notices = (f"A text's vector is {_POOLINGS[objective.pooling]}.",)

    def encode(self, records: Sequence[Record]) -> list[Encoded | BadRow]:
        rows = [
            [(QUERY, record.inputs[0]), (POSITIVE, record.answer or ())]
            + [(NEGATIVE, (Piece(text, NEGATIVE),)) for text in record.negatives]
            for record in records
        ]
        tokens = iter(self._tokens([text for row in rows for text in row]))
        return [
            self._row(record, [(side, next(tokens)) for side, _ in row])
            for record, row in zip(records, rows, strict=True)
        ]

    def prompts(self, records: Sequence[Record]) -> list[Prompt | BadRow]:
        """Texts from the column of positives are read as those were."""
        columns = self.recipe.columns
        side = POSITIVE if columns.inputs[0] == columns.target else QUERY
        rows = zip(records, self._tokens([(side, record.inputs[0]) for record in records]), strict=True)
        return [
            no_tokens(record, "input") if self._inputs.is_empty(row) else Prompt(row.ids, cuts=row.cuts)
            for record, row in rows
        ]

    def _tokens(self, texts: Sequence[tuple[str, Text]]) -> list[Tokens]:
        def prompted(side: str, text: Text) -> Text:
            pieces = (Piece(self._objective.prompt(side), None), *text)
            return tuple(Piece(p.text.lower(), p.column) for p in pieces) if self._objective.lowers_case else pieces

        return self._inputs.within([(prompted(*pair),) for pair in texts], self.recipe.max_length)

    def _row(self, record: Record, texts: Sequence[tuple[str, Tokens]]) -> Encoded | BadRow:
        for side, tokens in texts:
            if self._inputs.is_empty(tokens):
                return BadRow(record.place, f"the {side} holds no text that the tokenizer keeps", "Fill it in.")
        return Encoded(
            [Example(tokens.ids, SIDES.index(side), side=side) for side, tokens in texts],
            [replace(cut, example=index) for index, (_, tokens) in enumerate(texts) for cut in tokens.cuts],
            [lost for _, tokens in texts for lost in self._inputs.unknown(tokens)],
        )
