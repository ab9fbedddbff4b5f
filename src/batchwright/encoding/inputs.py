"""A row's input (one text or a pair) to framed tokens, cut to a length.

Rows are first encoded whole. In one that is too long, the inserted fields are lowered to a common level, longest
first; the template's own words are left alone. The cut is made in the text, at a token's edge, and the text is encoded
again, so the tokens are the natural ones of what is left and no character is split. That repeats until the row fits.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

from batchwright.data.records import Text, joined
from batchwright.encoding.codec import Frame, Offsets
from batchwright.encoding.encoder import Cut, Unknown
from batchwright.errors import BatchwrightError

Texts = tuple[Text, ...]


@dataclass(slots=True)
class Tokens:
    ids: list[int]
    """With the special tokens around them."""
    texts: Sequence[str]
    bodies: Sequence[list[int]]
    cuts: Sequence[Cut] = ()


@dataclass(slots=True)
class _Field:
    """An inserted value, and how many of its tokens stay."""

    text: str
    offsets: Offsets
    loses_middle: bool
    kept: int

    @property
    def least(self) -> int:
        return min(len(self.offsets), 2 if self.loses_middle else 1)

    def gap(self) -> tuple[int, int]:
        """The characters that go."""
        if self.kept == len(self.offsets):
            return len(self.text), len(self.text)
        after = (self.kept + 1) // 2 if self.loses_middle else 0
        before = self.kept - after
        start = min(self.offsets[before - 1][1], self.offsets[before][0])
        return start, self.offsets[-after - 1][1] if after else len(self.text)


_Draft = list[list[_Field | str]]
"""For each text of a row, its pieces: fields and the template's own words."""


class InputEncoder:
    def __init__(self, frame: Frame, *, keep_cue: bool) -> None:
        """`keep_cue`: a text given whole, as one column, loses its middle and not its end."""
        self.frame = frame
        self.codec = frame.codec
        self._keep_cue = keep_cue

    def whole(self, rows: Sequence[Texts]) -> list[Tokens]:
        texts = [[joined(text) for text in row] for row in rows]
        ids = iter(self.codec.ids([text for row in texts for text in row]))
        bodies = [[next(ids) for _ in row] for row in texts]
        return [Tokens(self.frame.wrap(body), text, body) for text, body in zip(texts, bodies, strict=True)]

    def within(self, rows: Sequence[Texts], limit: int | None) -> list[Tokens]:
        tokens = self.whole(rows)
        if limit is None:
            return tokens
        tokens = self.shorten(rows, tokens, [limit] * len(rows))
        if (longest := max((len(row.ids) for row in tokens), default=0)) > limit:
            raise no_room(limit, longest)
        return tokens

    def shorten(self, rows: Sequence[Texts], whole: Sequence[Tokens], limits: Sequence[int]) -> list[Tokens]:
        """A row stays above its limit only if its template and a token of each field do."""
        tokens = list(whole)
        over = [i for i, limit in enumerate(limits) if len(tokens[i].ids) > limit]
        drafts = dict(zip(over, self._drafts([rows[i] for i in over]), strict=True))
        while over := [i for i in over if _lower(drafts[i], len(tokens[i].ids) - limits[i])]:
            for i, shorter in zip(over, self._encode([drafts[i] for i in over]), strict=True):
                tokens[i] = shorter
        return tokens

    def unknown(self, tokens: Tokens) -> list[Unknown]:
        sides = zip(tokens.texts, tokens.bodies, strict=True)
        return [unknown for text, body in sides for unknown in self.codec.unknown("input", text, body)]

    def is_empty(self, tokens: Tokens) -> bool:
        return not any(map(self.frame.bare, tokens.bodies))

    def _drafts(self, rows: Sequence[Texts]) -> list[_Draft]:
        values = [piece.text for row in rows for text in row for piece in text if piece.column is not None]
        spans = iter(self.codec.spans(values))

        def pieces(text: Text) -> list[_Field | str]:
            given_whole = self._keep_cue and sum(bool(piece.text.strip()) for piece in text) == 1
            return [piece.text if piece.column is None else field(piece.text, given_whole) for piece in text]

        def field(value: str, loses_middle: bool) -> _Field:
            _, offsets = next(spans)
            return _Field(value, offsets, loses_middle, kept=len(offsets))

        return [[pieces(text) for text in row] for row in rows]

    def _encode(self, drafts: Sequence[_Draft]) -> list[Tokens]:
        written = [[_write(pieces) for pieces in draft] for draft in drafts]
        spans = iter(self.codec.spans([text for row in written for text, _ in row]))
        return [self._assemble(row, [next(spans) for _ in row]) for row in written]

    def _assemble(
        self, row: Sequence[tuple[str, list[tuple[int, _Field]]]], spans: Sequence[tuple[list[int], Offsets]]
    ) -> Tokens:
        bodies = [ids for ids, _ in spans]
        cuts = []
        for side, ((_, gaps), (ids, offsets)) in enumerate(zip(row, spans, strict=True)):
            for position, field in gaps:
                before = self.frame.bare(ids[: bisect_left(offsets, (position, 0))])
                at = self.frame.start_of(bodies, side) + len(before)
                cuts.append(Cut("input", field.text[slice(*field.gap())], len(field.offsets) - field.kept, at))
        return Tokens(self.frame.wrap(bodies), [text for text, _ in row], bodies, cuts)


def no_room(limit: int, needed: int) -> BatchwrightError:
    return BatchwrightError(
        f"A length limit of {limit} leaves no room for the rows' text. "
        "The template's own words and the special tokens are never cut.",
        f"Set --max-length well above {needed}, or shorten the template.",
    )


def _lower(draft: _Draft, excess: int) -> bool:
    """Take `excess` tokens from the longest fields. False if none had to go, or none could."""
    fields = [piece for pieces in draft for piece in pieces if isinstance(piece, _Field)]
    total = sum(field.kept for field in fields)
    wanted = max(total - excess, sum(field.least for field in fields))
    if wanted >= total:
        return False

    def at_level(level: int) -> list[int]:
        return [min(field.kept, max(level, field.least)) for field in fields]

    level = bisect_right(range(total), wanted, key=lambda level: sum(at_level(level))) - 1
    spare = wanted - sum(at_level(level))
    for field, low, high in zip(fields, at_level(level), at_level(level + 1), strict=True):
        field.kept = min(high, low + spare)
        spare -= field.kept - low
    return True


def _write(pieces: Sequence[_Field | str]) -> tuple[str, list[tuple[int, _Field]]]:
    """The text that stays, and where in it each shortened field has its gap."""
    text = ""
    gaps = []
    for piece in pieces:
        if isinstance(piece, str):
            text += piece
            continue
        start, end = piece.gap()
        if start < end:
            gaps.append((len(text) + start, piece))
        text += piece.text[:start] + piece.text[end:]
    return text, gaps
