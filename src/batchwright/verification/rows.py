"""Examples of random tokens, in the shapes that exercise each layout."""

import random
from dataclasses import dataclass, replace

from batchwright.example import IGNORE, Example
from batchwright.model.anatomy import position_limit
from batchwright.verification.specimens import Specimen

_FIRST_ORDINARY_TOKEN = 8


@dataclass(frozen=True, kw_only=True)
class RowShape:
    """A step's rows. The lengths of prompts and answers are drawn evenly between two bounds."""

    rows: int
    prefix: int = 0
    prompt: tuple[int, int]
    answer: tuple[int, int]

    @property
    def longest(self) -> int:
        return self.prefix + self.prompt[1] + self.answer[1]

    @property
    def mean(self) -> int:
        return self.prefix + (sum(self.prompt) + sum(self.answer)) // 2

    def within(self, specimen: Specimen) -> "RowShape":
        share = min(1.0, (position_limit(specimen.config) or self.longest) / self.longest)

        def cut(bounds: tuple[int, int]) -> tuple[int, int]:
            return max(1, int(bounds[0] * share)), max(1, int(bounds[1] * share))

        return replace(self, prefix=int(self.prefix * share), prompt=cut(self.prompt), answer=cut(self.answer))


class _Draw:
    def __init__(self, specimen: Specimen, seed: int) -> None:
        self.random = random.Random(seed)
        self._specimen = specimen

    def tokens(self, count: int) -> list[int]:
        return self.random.choices(range(_FIRST_ORDINARY_TOKEN, self._specimen.config.vocab_size), k=count)

    def example(self, ids: list[int], answer: int) -> Example:
        """`answer` tokens of the row are learned, where the head learns tokens."""
        head = self._specimen.head
        if head.has_decoder:
            return Example(ids[:-answer], ids[-answer:])
        if head.predicts_next:
            return Example(ids, [IGNORE] * (len(ids) - answer) + ids[-answer:])
        if not head.per_token:
            return Example(ids, self.random.randrange(len(self._specimen.labels)))
        chosen = set(self.random.sample(range(len(ids)), answer))
        return Example(ids, [token if place in chosen else IGNORE for place, token in enumerate(self.tokens(len(ids)))])


def random_steps(specimen: Specimen, shape: RowShape, count: int) -> list[list[Example]]:
    """Each step has new rows, so that a kernel which prepares itself for each shape pays as it would in training."""
    draw = _Draw(specimen, seed=0)
    prefix = draw.tokens(shape.prefix)

    def row() -> Example:
        prompt = draw.random.randint(*shape.prompt)
        answer = draw.random.randint(*shape.answer)
        return draw.example(prefix + draw.tokens(prompt + answer), answer)

    return [[row() for _ in range(shape.rows)] for _ in range(count)]


def awkward_step(specimen: Specimen, longest: int) -> list[Example]:
    """Nested common prefixes, a duplicate, a row that is a prefix of another, a very short one and a long one."""
    draw = _Draw(specimen, seed=0)
    schema = draw.tokens(21)
    rows = [schema + draw.tokens(count) for count in (9, 17)]
    rows += [rows[0], rows[1][:30], schema[:7] + draw.tokens(5), draw.tokens(3), schema[:2] + draw.tokens(longest - 2)]
    rows = [row[: position_limit(specimen.config)] for row in rows]
    return [draw.example(row, max(1, len(row) // 3)) for row in rows]
