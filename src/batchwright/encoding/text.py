"""Whole texts, in blocks: every token learned in turn (causal), or a share of them masked (encoders).

A text that is too long is divided, and nothing is dropped. Texts are never joined, since the packed layout saves the
padding without letting one text see another.
"""

import hashlib
import random
from collections.abc import Sequence

from batchwright.data.records import Record, joined
from batchwright.data.rows import BadRow
from batchwright.encoding.answers import no_tokens
from batchwright.encoding.codec import Codec, Frame, end_token
from batchwright.encoding.encoder import Encoded, Encoder, Prompt
from batchwright.encoding.inputs import InputEncoder, no_room
from batchwright.errors import BatchwrightError
from batchwright.example import IGNORE, Example
from batchwright.model.source import ModelSource
from batchwright.recipe import Recipe

# BERT's recipe: of the chosen tokens, 80% become the mask, 10% a random token, and 10% stay.
_CHOSEN_SHARE, _MASKED_SHARE, _RANDOM_SHARE = 0.15, 0.8, 0.1


class _BlockEncoder(Encoder):
    examples_are_rows = True

    def __init__(self, recipe: Recipe, frame: Frame, *, least: int) -> None:
        """`least`: the fewest tokens of text with which a block can teach something."""
        assert recipe.max_length is not None
        self.recipe, self._frame, self._codec = recipe, frame, frame.codec
        special = len(frame.head) + len(frame.tail)
        self._room = recipe.max_length - special
        if self._room < least:
            raise no_room(recipe.max_length, special + least)

    def encode(self, records: Sequence[Record]) -> list[Encoded | BadRow]:
        texts = ["\n".join(map(joined, record.inputs)) for record in records]
        results: list[Encoded | BadRow] = []
        for record, text, ids in zip(records, texts, self._codec.ids(texts), strict=True):
            examples = self._examples(self._frame.bare(ids))
            unknown = self._codec.unknown("input", text, ids)
            results.append(Encoded(examples, unknown=unknown) if examples else no_tokens(record, "input"))
        return results

    def prompts(self, records: Sequence[Record]) -> list[Prompt | BadRow]:
        inputs = InputEncoder(self._frame, keep_cue=True)
        tokens = inputs.within([record.inputs[:1] for record in records], self.recipe.max_length)
        return [
            no_tokens(record, "input") if inputs.is_empty(row) else Prompt(row.ids, cuts=row.cuts)
            for record, row in zip(records, tokens, strict=True)
        ]

    def _blocks(self, ids: list[int]) -> list[list[int]]:
        return [ids[start : start + self._room] for start in range(0, len(ids), self._room)]

    def _examples(self, ids: list[int]) -> list[Example]:
        raise NotImplementedError


class CausalTextEncoder(_BlockEncoder):
    def __init__(self, source: ModelSource, recipe: Recipe) -> None:
        frame = Frame.around_text(Codec(source.tokenizer)).open_ended()
        super().__init__(recipe, frame, least=1 if frame.head else 3)
        self._end = end_token(source)
        self.stop_token_ids = (self._end,)

    def _examples(self, ids: list[int]) -> list[Example]:
        if not (ids := self._frame.without_trailing(self._end, ids)):
            return []
        head, blocks = self._frame.head, self._blocks([*ids, self._end])
        if not head and len(blocks[-1]) == 1:
            # A block's first token is not predicted, so the end token needs one before it.
            blocks[-1].insert(0, blocks[-2].pop())
        return [Example(head + block, [IGNORE] * len(head) + block) for block in blocks]


class MaskedTextEncoder(_BlockEncoder):
    def __init__(self, source: ModelSource, recipe: Recipe) -> None:
        tokenizer = source.tokenizer
        if tokenizer.mask_token_id is None:
            raise BatchwrightError(
                f"{source.name} has no mask token, so it cannot learn from plain text.",
                "Choose a masked language model such as BERT, or a causal one.",
            )
        super().__init__(recipe, Frame.around_text(Codec(tokenizer)), least=1)
        self._mask = tokenizer.mask_token_id
        self._special = set(tokenizer.all_special_ids)
        size = min(len(tokenizer), source.vocabulary_size or len(tokenizer))
        self._ordinary = [token for token in range(size) if token not in self._special]

    def _examples(self, ids: list[int]) -> list[Example]:
        return [self._masked(block) for block in self._blocks(ids)]

    def _masked(self, block: list[int]) -> Example:
        """The masks follow from the seed and the block's own tokens, wherever it stands in the data."""
        draw = random.Random(hashlib.sha256(repr((self.recipe.seed, block)).encode()).digest())
        head = self._frame.head
        ids = head + block + self._frame.tail
        labels = [IGNORE] * len(ids)
        positions = range(len(head), len(head) + len(block))
        candidates = [position for position in positions if ids[position] not in self._special] or positions
        for position in draw.sample(candidates, max(1, round(_CHOSEN_SHARE * len(candidates)))):
            labels[position], fate = ids[position], draw.random()
            if fate < _MASKED_SHARE:
                ids[position] = self._mask
            elif fate < _MASKED_SHARE + _RANDOM_SHARE:
                ids[position] = draw.choice(self._ordinary)
        return Example(ids, labels)
