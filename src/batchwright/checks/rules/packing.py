"""Separate examples in one sequence that can see each other."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from enum import auto
from typing import TYPE_CHECKING, Any

import numpy as np

from batchwright.checks.facts import Array, Basic, Fact, LossKind
from batchwright.checks.findings import Finding, error_if
from batchwright.checks.rules import wording
from batchwright.checks.rules.base import Rule
from batchwright.checks.rules.endings import Ending, is_in_blocks

if TYPE_CHECKING:
    from batchwright.checks.observations import Observations
    from batchwright.checks.scanning.row_facts import RowFacts
    from batchwright.checks.scanning.views import RowBlock


_SHORTEST_EXAMPLE = 4
_PACKS_BY_HAND = re.compile(r"(def|class) (\w+_)?pack(s|ed|er|ing)?(?![a-z])|\bpack(s|ed)\w*\.append", re.IGNORECASE)
_SPEAKS_OF_DIALOGUE = re.compile(r"(?<![a-z])(turns?|dialog\w*|conversations?|chats?|messages)(?![a-z])", re.IGNORECASE)
_PACKING_FIX = """# Give each example a row of its own, or mark the boundaries and pass no attention_mask:
collator = DataCollatorWithFlattening()  # restarts position_ids for each example
model.config.use_cache = False  # older transformers, such as 4.48, also need flash attention"""


class Packing(Fact):
    SEVERAL = auto()
    RESTARTS = auto()
    BOUNDARY = auto()


def measure_packing(block: RowBlock) -> dict[Fact, Array]:
    if block.kind is not LossKind.CAUSAL:
        return {}
    room = block.real & (block.columns > block.start[:, None] + 1)
    room &= block.columns <= block.end[:, None] + 1 - _SHORTEST_EXAMPLE
    positions = block.extra("position_ids", 1)
    restarts: Any = room & (positions == 0) if positions is not None else np.zeros_like(room)
    boundaries: Any = restarts if restarts.any() else room & np.roll(block.is_ender, 1, axis=1)
    several = boundaries.any(1)
    return {
        Packing.SEVERAL: several,
        Packing.RESTARTS: restarts.any(1),
        Packing.BOUNDARY: np.where(several, block.first(boundaries), 0),
    }


class PackingLeak(Rule):
    """Separate examples in one sequence attend to each other.

    Each answer is then learned with other examples as its context, which it never has in use. The check changes the
    first example and sees whether the second moves. Blocks of running text, and the turns of one conversation, are
    meant to be so.
    """

    name = "packing-leak"
    setting = "causal"
    example = """
    - pack = lambda first, second: {name: first[name] + second[name] for name in first}
    - rows = [pack(first, second) for first, second in zip(rows[::2], rows[1::2])]
    + collator = DataCollatorForSeq2Seq(tokenizer)  # one example in each row
    """
    explained_by = ("chat-template-mismatch",)
    measures = (measure_packing,)

    def in_split(self, seen: Observations, facts: RowFacts) -> Iterator[Finding]:
        from batchwright.checks import experiments

        profile = facts.profile
        if not (profile and facts[Packing.SEVERAL].any()):
            return
        view, index = facts.samples[Packing.SEVERAL]
        text = profile.decode(view.ids[index].tolist())
        marked = bool(facts[Packing.RESTARTS].any())
        exchanges = bool(facts[Ending.PROMPTED].any()) or wording.answer_cues(text) > 1
        if not (marked or (exchanges and _are_separate(seen, facts, text))):
            return
        if marked and "flash" in seen.asked.attention and (view.mask is None or view.mask.all()):
            seen.not_covered("Whether flash attention keeps the packed examples apart: it cannot run here.")
            return
        moved = 0.0
        boundary = int(facts[Packing.BOUNDARY][facts[Packing.SEVERAL]][0])
        with suppress(Exception):
            moved = experiments.change_behind(view, index, boundary, _SHORTEST_EXAMPLE, profile)
        if moved > profile.tolerance / 10:
            message = "Several examples share a sequence, and the later ones attend to the earlier ones."
            if marked:
                message += " The position_ids restart, but this call of the model does not act on that."
            more = f"other tokens in the first example move the hidden states of the next by {moved:.2%}"
            yield self.of_rows(
                facts, error_if(exchanges), Packing.SEVERAL, message, _PACKING_FIX, more=more, collator=True
            )


def _are_separate(seen: Observations, facts: RowFacts, text: str) -> bool:
    """The turns of one conversation also follow each other behind end tokens, and are meant to see each other."""
    if facts[Basic.MERGED].any() or seen.rows_were_merged or is_in_blocks(facts) or wording.system_turns(text) > 1:
        return True
    if wording.has_roles(text) or _SPEAKS_OF_DIALOGUE.search(seen.source):
        return _PACKS_BY_HAND.search(seen.source) is not None
    return facts.share(Packing.SEVERAL) > 0.5
