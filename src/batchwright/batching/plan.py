"""How a run arranges its tokens."""

from dataclasses import dataclass
from typing import Literal

from batchwright.example import Objective

Layout = Literal["padded", "packed", "shared"]

LAYOUTS: tuple[Layout, ...] = ("shared", "packed", "padded")
"""In the order of fallback."""


@dataclass(frozen=True, kw_only=True)
class LayoutPlan:
    layout: Layout
    objective: Objective
    pad_id: int = 0
    alone_above: int | None = None
    """A longer example gets a micro-batch to itself, because its neighbours would change its result."""

    def goes_alone(self, length: int) -> bool:
        return self.alone_above is not None and length > self.alone_above
