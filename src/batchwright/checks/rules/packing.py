"""Separate examples in one sequence that can see each other."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from batchwright.checks.findings import Finding, error_if
from batchwright.checks.profile import Profile
from batchwright.checks.rules import experiments, wording
from batchwright.checks.rules.endings import is_in_blocks
from batchwright.checks.scanning.ledger import Ledger
from batchwright.checks.scanning.sheets import Sheet
from batchwright.checks.scanning.views import Array, View
from batchwright.checks.subject import Subject

_SHORTEST_EXAMPLE = 4
_PACKS_BY_HAND = re.compile(r"(def|class) (\w+_)?pack(s|ed|er|ing)?(?![a-z])|\bpack(s|ed)\w*\.append", re.IGNORECASE)
_SPEAKS_OF_DIALOGUE = re.compile(r"(?<![a-z])(turns?|dialog\w*|conversations?|chats?|messages)(?![a-z])", re.IGNORECASE)
_FIX = """# Give each example a row of its own, or mark the boundaries and pass no attention_mask:
collator = DataCollatorWithFlattening()  # restarts position_ids for each example
model.config.use_cache = False  # older transformers, such as 4.48, also need flash attention"""


def measure(sheet: Sheet) -> dict[str, Array]:
    if sheet.kind != "causal":
        return {}
    room = sheet.real & (sheet.columns > sheet.start[:, None] + 1)
    room &= sheet.columns <= sheet.end[:, None] + 1 - _SHORTEST_EXAMPLE
    positions = sheet.extra("position_ids", 1)
    restarts: Any = room & (positions == 0) if positions is not None else np.zeros_like(room)
    boundaries: Any = restarts if restarts.any() else room & np.roll(sheet.is_ender, 1, axis=1)
    several = boundaries.any(1)
    return {"several": several, "restarts": restarts.any(1), "boundary": np.where(several, sheet.first(boundaries), 0)}


def packing_leak(subject: Subject, ledger: Ledger) -> Iterator[Finding]:
    profile = ledger.profile
    if not (profile and ledger["several"].any()):
        return
    view, index = ledger.samples["several"]
    text = profile.decode(view.ids[index].tolist())
    marked = bool(ledger["restarts"].any())
    exchanges = bool(ledger["prompted"].any()) or wording.answer_cues(text) > 1
    if not (marked or (exchanges and _are_separate(subject, ledger, text))):
        return
    if marked and "flash" in subject.asked.get("attention", "") and (view.mask is None or view.mask.all()):
        subject.not_covered("Whether flash attention keeps the packed examples apart: it cannot run here.")
        return
    moved = 0.0
    with suppress(Exception):
        moved = _change_behind(view, index, int(ledger["boundary"][ledger["several"]][0]), profile)
    if moved > profile.tolerance / 10:
        message = "Several examples share a sequence, and the later ones attend to the earlier ones."
        message += " The position_ids restart, but this call of the model does not act on that." * marked
        more = f"other tokens in the first example move the hidden states of the next by {moved:.2%}"
        yield ledger.finding("packing-leak", error_if(exchanges), "several", message, _FIX, more=more, collator=True)


def _are_separate(subject: Subject, ledger: Ledger, text: str) -> bool:
    """The turns of one conversation also follow each other behind end tokens, and are meant to see each other."""
    if ledger["merged"].any() or subject.rows_were_merged or is_in_blocks(ledger) or wording.system_turns(text) > 1:
        return True
    if wording.has_roles(text) or _SPEAKS_OF_DIALOGUE.search(subject.source):
        return _PACKS_BY_HAND.search(subject.source) is not None
    return ledger.share("several") > 0.5


def _change_behind(view: View, index: int, boundary: int, profile: Profile) -> float:
    row = experiments.one_row(view, index, profile)
    other = experiments.with_other_tokens(row, torch.arange(boundary), profile)
    # With a cache, transformers does not look for boundaries in position_ids; checkpointing turns the cache off.
    cache = {"use_cache": False} if profile.base.is_gradient_checkpointing else {}
    cache |= {name: view.inputs[name] for name in ("use_cache",) if name in view.inputs}
    behind = slice(boundary, boundary + _SHORTEST_EXAMPLE)
    return experiments.change(*(experiments.states(profile, inputs, **cache)[behind] for inputs in (row, other)))


RULES = (packing_leak,)
