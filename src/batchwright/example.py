"""The unit that encoders produce and layouts consume."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from numpy.typing import NDArray

IGNORE = -100


Labels = list[int] | int | list[float] | float


@dataclass(frozen=True, slots=True)
class Example:
    """One unpadded sequence, with `labels` as transformers expects them. Each head says what they hold."""

    input_ids: list[int]
    labels: Labels
    token_type_ids: list[int] | None = None
    weight: float = 1.0
    """Multiplies its loss."""
    side: str | None = None
    """Its part in a loss over several examples, such as "chosen"."""
    reference: float = 0.0
    """Its summed loss under the reference model, where the head has one."""

    @property
    def identities(self) -> list[int]:
        if self.token_type_ids is None:
            return self.input_ids
        return list(map(token_identity, self.input_ids, self.token_type_ids))


def token_identity(ids: Any, token_types: Any = 0, positions: Any = 0) -> Any:
    """Two tokens may be computed as one only if all that is embedded with them agrees. Takes numbers or tensors."""
    return ids + (positions << 22) + (token_types << 44)


def padded_rows(rows: Sequence[Sequence[int]], fill: int) -> "NDArray[Any]":
    import numpy as np  # `batchwright --help` loads this module

    array = np.full((len(rows), max(map(len, rows))), fill, dtype=np.int64)
    for index, row in enumerate(rows):
        array[index, : len(row)] = row
    return array
