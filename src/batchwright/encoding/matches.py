"""A query with the text that belongs to it, and any that do not. Each text is an example."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from batchwright.data.records import Piece, Record, Text, joined
from batchwright.data.rows import BadRow
from batchwright.encoding.answers import no_tokens
from batchwright.encoding.codec import Codec, Frame
from batchwright.encoding.embedding_prompts import side_of_input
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
_NO_PROMPTS = (
    'The model declares no prompts. If it was made for some, write them as in --task embed --input "query: {COLUMN}" '
    '--target "passage: {COLUMN}".'
)


class MatchEncoder(Encoder):
    def __init__(self, source: ModelSource, recipe: Recipe) -> None:
        self.recipe = recipe
        objective: Any = recipe.objective
        self._objective = objective
        self._inputs = InputEncoder(Frame.around_text(Codec(source.tokenizer)), keep_cue=False)
        query, document = objective.prompt(QUERY), objective.prompt(POSITIVE)
        prompts = (
            f"Queries start with {query!r}, and documents with {document!r}." if query or document else _NO_PROMPTS
        )
        self.notices = (f"A text's vector is {_POOLINGS[objective.pooling]}. {prompts}",)
        # Only such as "query: " can be told from a text's own first words.
        self._marked_prompts = tuple(prompt for prompt in (query, document) if ":" in prompt)

    def encode(self, records: Sequence[Record]) -> list[Encoded | BadRow]:
        rows = [
            [(QUERY, record.inputs[0]), (POSITIVE, record.answer or ())]
            + [(NEGATIVE, self._as_a_positive(text, record)) for text in record.negatives]
            for record in records
        ]
        tokens = iter(self._tokens([text for row in rows for text in row]))
        return [
            self._row(record, [(side, next(tokens)) for side, _ in row])
            for record, row in zip(records, rows, strict=True)
        ]

    def prompts(self, records: Sequence[Record]) -> list[Prompt | BadRow]:
        """Texts from a column of documents are read as those were."""
        side = side_of_input(self.recipe.columns)
        rows = zip(records, self._tokens([(side, record.inputs[0]) for record in records]), strict=True)
        return [
            no_tokens(record, "input") if self._inputs.is_empty(row) else Prompt(row.ids, cuts=row.cuts)
            for record, row in rows
        ]

    def _as_a_positive(self, negative: str, record: Record) -> Text:
        """Put it into the positives' template, or the model would tell the two apart by the template's words."""
        pieces = record.answer or ()
        if not self._objective.prompts_once or sum(piece.column is not None for piece in pieces) != 1:
            return (Piece(negative, NEGATIVE),)
        return tuple(piece if piece.column is None else Piece(negative, NEGATIVE) for piece in pieces)

    def _brings_its_prompt(self, text: Text) -> bool:
        opens_with_words = bool(text) and text[0].column is None
        return bool(self._objective.prompts_once) and (
            opens_with_words or joined(text).startswith(self._marked_prompts)
        )

    def _tokens(self, texts: Sequence[tuple[str, Text]]) -> list[Tokens]:
        def prompted(side: str, text: Text) -> Text:
            pieces = text if self._brings_its_prompt(text) else (Piece(self._objective.prompt(side), None), *text)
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
