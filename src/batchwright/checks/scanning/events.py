"""What a scan of the rows can observe. Rules import it, so it loads no torch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from batchwright.checks.events import Event

if TYPE_CHECKING:
    from batchwright.checks.scanning.row_facts import RowFacts


@dataclass(frozen=True)
class NoLabelsReachedModel(Event):
    facts: RowFacts
    loss_needed: bool
