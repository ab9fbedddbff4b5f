"""Ranked or judged answers. Each is encoded as supervised training would, and a pair is then cut alike."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import takewhile

from batchwright.data.records import Record
from batchwright.data.rows import BadRow
from batchwright.encoding.encoder import Encoded, Encoder, Prompt
from batchwright.example import IGNORE, Example
from batchwright.objectives.prefer import CHOSEN, MISMATCHED, PROMPT, REJECTED
from batchwright.recipe import Recipe

_IDENTICAL = "Both answers give the same tokens, so the pair teaches nothing."
_NOTABLE_BIAS = 0.1


class PreferenceEncoder(Encoder):
    def __init__(self, answers: Encoder) -> None:
        self._answers, self.recipe = answers, answers.recipe
        self.stop_token_ids, self.template_token_ids = answers.stop_token_ids, answers.template_token_ids
        self._helper_side: str | None = getattr(self.recipe.objective, "helper_side", None)
        self._tally = Counter[str]()

    def settled(self, records: Iterable[Record]) -> Recipe:
        return self._answers.settled(side for record in records for _, side in _sides(record))

    def prompts(self, records: Sequence[Record]) -> Sequence[Prompt | BadRow]:
        return self._answers.prompts(records)

    def encode(self, records: Sequence[Record]) -> list[Encoded | BadRow]:
        sides = [_sides(record) for record in records]
        results = iter(self._answers.encode([side for row in sides for _, side in row]))
        rows = [
            self._row(record, {name: next(results) for name, _ in row})
            for record, row in zip(records, sides, strict=True)
        ]
        if self._helper_side == MISMATCHED:
            self._add_mismatched(
                [(record, row) for record, row in zip(records, rows, strict=True) if isinstance(row, Encoded)]
            )
        return rows

    def take_tally(self) -> Counter[str]:
        tally, self._tally = self._tally + self._answers.take_tally(), Counter()
        return tally

    def conclude(self, tally: Counter[str]) -> None:
        self._answers.conclude(tally)
        self.notices, self.remarks = self._answers.notices, tuple(_biases(tally))

    def _row(self, record: Record, results: dict[str, Encoded | BadRow]) -> Encoded | BadRow:
        sides: dict[str, Encoded] = {}
        for name, result in results.items():
            if isinstance(result, BadRow):
                return result
            if len(result.examples) > 1:
                problem = f"the {name} answer has several turns, which this chat template cannot put into one example"
                return BadRow(record.place, problem, "Let the answers differ in their last turn only.")
            sides[name] = result
        if len(sides) == 1:
            ((name, row),) = sides.items()
            self._tally["up" if name == CHOSEN else "down"] += 1
            return replace(row, examples=[replace(row.examples[0], side=name)])
        return self._pair(sides[CHOSEN], sides[REJECTED])

    def _pair(self, *sides: Encoded) -> Encoded:
        """Both get the prompt that the longer answer left room for."""
        parts = [_parted(side.examples[0]) for side in sides]
        shorter = min((0, 1), key=lambda index: len(parts[index][0]))
        prompt = parts[shorter][0]
        examples = [
            Example(prompt + ids, [IGNORE] * len(prompt) + labels, side=name)
            for name, (_, ids, labels) in zip((CHOSEN, REJECTED), parts, strict=True)
        ]
        cuts = [replace(cut, example=0) for cut in sides[shorter].cuts if cut.part != "answer"]
        for index, (side, example) in enumerate(zip(sides, examples, strict=True)):
            cuts += [
                replace(cut, example=index, at=len(example.input_ids)) for cut in side.cuts if cut.part == "answer"
            ]
        chosen, rejected = (example.input_ids for example in examples)
        if len(chosen) != len(rejected):
            self._tally["longer" if len(chosen) > len(rejected) else "shorter"] += 1
        if self._helper_side == PROMPT and len(prompt) > 1:
            examples.append(Example(prompt, prompt, side=PROMPT))
        warnings = [warning for side in sides for warning in side.warnings] + [_IDENTICAL] * (chosen == rejected)
        return Encoded(examples, cuts, list(dict.fromkeys(lost for side in sides for lost in side.unknown)), warnings)

    def _add_mismatched(self, rows: Sequence[tuple[Record, Encoded]]) -> None:
        """Each answer lends itself to the next row with another prompt. Rows with one prompt often lie together."""
        prompts = [_parted(row.examples[0])[0] for _, row in rows]
        starts = [index for index, prompt in enumerate(prompts) if prompt != prompts[index - 1]]
        wanted: list[tuple[Encoded, Record]] = []
        for start, end in zip(starts, [*starts[1:], *(first + len(rows) for first in starts[:1])], strict=True):
            for record, row in (rows[index % len(rows)] for index in range(start, end)):
                lenders = [side for _, side in _sides(rows[start - 1][0])]
                wanted += [(row, _with_answer_of(record, lender)) for lender in lenders[: len(row.examples)]]
        for (row, _), result in zip(
            wanted, self._answers.encode([record for _, record in wanted]) if wanted else (), strict=True
        ):
            if isinstance(result, Encoded):
                row.examples.append(replace(result.examples[-1], side=MISMATCHED))


def _biases(tally: Counter[str]) -> list[str]:
    notices = []
    if (pairs := tally["longer"] + tally["shorter"]) and _is_lopsided(tally["longer"], pairs):
        usual = "longer" if tally["longer"] > pairs / 2 else "shorter"
        notices.append(
            f"Of {pairs:,} pairs whose answers differ in length, the chosen one is the {usual} in "
            f"{tally[usual] / pairs:.0%}, so the model may learn just that. --loss simpo and ipo judge by the token."
        )
    if (rows := tally["up"] + tally["down"]) and min(tally["up"], tally["down"]) < rows / 4:
        notices.append(
            f"{tally['up']:,} of {rows:,} answers have a thumbs up, and KTO learns best from about as many "
            "of each. --weight can even them out."
        )
    return notices


def _is_lopsided(count: int, total: int) -> bool:
    """By more than chance would make it."""
    return abs(count / total - 0.5) > max(_NOTABLE_BIAS, 1 / math.sqrt(total))


def _sides(record: Record) -> list[tuple[str, Record]]:
    if record.rejected is not None:
        return [(CHOSEN, record), (REJECTED, record.rejected)]
    return [(REJECTED if record.liked is False else CHOSEN, record)]


def _parted(example: Example) -> tuple[list[int], list[int], list[int]]:
    """The prompt's tokens, and the answer's tokens and labels."""
    labels: list[int] = example.labels  # type: ignore[assignment]
    start = next(index for index, label in enumerate(labels) if label != IGNORE)
    return example.input_ids[:start], example.input_ids[start:], labels[start:]


def _with_answer_of(record: Record, other: Record) -> Record:
    if not (record.conversation and other.conversation):
        return replace(record, answer=other.answer)
    prompt = takewhile(lambda turn: not turn.learned, record.conversation.turns)
    return replace(record, conversation=replace(record.conversation, turns=(*prompt, other.conversation.turns[-1])))
