"""What an attention kernel is asked.

Shapes: H query heads, T tokens, D head size. Keys and values may have fewer heads than queries.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from batchwright.model.anatomy import compute_dtype
from batchwright.model.kernels.masks import CallKind, Reach, Scope, StreamMask


@dataclass(frozen=True)
class AttentionCall:
    """All that one layer gives its attention, but for the queries, keys and values."""

    module: nn.Module
    mask: StreamMask
    causal: bool
    by_distance: Tensor | None
    """A relative bias [1, H, 1, 2 * longest - 1]."""
    options: dict[str, Any]
    """The keywords of transformers' attention interface."""

    @property
    def dropout(self) -> float:
        return self.options.get("dropout") or 0.0

    @property
    def reach(self) -> Reach | None:
        """None where the model's rule is no band around the query."""
        return Reach(None, 0 if self.causal else None) if self.mask.plain else self.mask.window

    def scale(self, head_size: int) -> float:
        scaling = self.options.get("scaling")
        return float(head_size**-0.5 if scaling is None else scaling)

    def kind(self, query: Tensor, key: Tensor, value: Tensor) -> CallKind:
        mask = self.mask
        capped = self.options.get("softcap") is not None or self.options.get("s_aux") is not None
        return CallKind(
            dtype=compute_dtype(value),
            heads=int(query.shape[1]),
            key_heads=int(key.shape[1]),
            head_size=int(query.shape[3]),
            value_size=int(value.shape[3]),
            causal=self.causal,
            cross=mask.cross,
            plain=mask.plain,
            banded=mask.plain or mask.window is not None,
            has_dropout=self.dropout > 0,
            has_bias=self.by_distance is not None,
            changes_scores=capped or mask.scope.eager,
            fixed_rows=mask.is_rounded and mask.key_offsets.key_index is None,
        )


class AttentionKernel:
    name: str
    takes_tensors = False
    """Whether it reads the stream from its `Offsets` alone. Only then can it be compiled and recorded."""

    def serves(self, kind: CallKind) -> bool:
        """Whether such calls meet the kernel's conditions. If not, they go to the back end's next kernel."""
        return True

    def has_room(self, kind: CallKind, scope: Scope) -> bool:
        """Whether its working memory stays small in this pass. If not, the pass goes to the safe kernel."""
        return True

    def attend(self, call: AttentionCall, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """[1, H, T, D] each, to [1, T, H, D]."""
        raise NotImplementedError
