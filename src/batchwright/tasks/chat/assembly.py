"""Join a script's tokenized units into examples.

Turns share an example for as long as each prompt's tokens extend what came before. A new example starts where the
template rewrote history, where a reply was cut, or where a reply's first characters would merge with the prompt's last
token: at inference the prompt is tokenized alone, so there the reply is too.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from batchwright.example import IGNORE, Example
from batchwright.tasks.answers import Answer
from batchwright.tasks.base import Cut
from batchwright.tasks.chat.scripts import Script
from batchwright.tasks.codec import Codec


@dataclass(slots=True)
class Chain:
    """An example, and which turns it teaches."""

    ids: list[int]
    labels: list[int] = field(default_factory=list)
    turns: list[int] = field(default_factory=list)
    last_reply: int = 0
    """Where the last turn's reply starts."""
    cuts: list[Cut] = field(default_factory=list)

    def learn(self, turn: int, reply: list[int]) -> None:
        self.last_reply = len(self.ids)
        self.labels += [IGNORE] * (self.last_reply - len(self.labels)) + reply
        self.ids += reply
        self.turns.append(turn)

    def example(self) -> Example:
        return Example(self.ids, self.labels)


def assemble(
    script: Script, tokens: Mapping[str, list[int]], codec: Codec, reply_limit: int | None, limit: int | None = None
) -> list[Chain]:
    """A reply is cut at `reply_limit` tokens, and where its example reaches `limit`."""
    units = [tokens[unit] for unit in script.units]
    chains: list[Chain] = []
    history: list[int] = []  # the open chain's own list, until the two part ways
    for turn, context, answered, continues in script.exchanges:
        added = _joined(units, context)
        if continues:
            history += added[1:]
        elif chains and chains[-1].ids is history and added[: len(history)] == history:
            history += added[len(history) :]
        else:
            history = added
        if not chains or chains[-1].ids is not history:
            chains.append(Chain(history))

        last, together = units[context[-1]], _joined(units, answered)
        follows = together[: len(last)] == last
        room = reply_limit if limit is None else max(1, min(limit - len(history), reply_limit or limit))
        if follows and (room is None or len(together) - len(last) <= room):
            chains[-1].learn(turn, together[len(last) :])
            continue
        text = "".join(script.units[unit] for unit in answered).removeprefix(script.units[context[-1]])
        whole = together[len(last) :] if follows else codec.continuation_ids([text])[0]
        reply, chains[-1].cuts = Answer(whole).within(room, codec, start=len(history))
        history = history[: len(history) - len(last)] + together
        chains[-1].learn(turn, reply)
    return chains


def _joined(units: list[list[int]], numbers: list[int]) -> list[int]:
    ids: list[int] = []
    for number in numbers:
        ids += units[number]
    return ids
