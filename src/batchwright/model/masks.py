"""What a model gets in place of an attention mask when it runs on a stream.

A `StreamMask` carries the model's own rule (causal, sliding window, chunked), which is applied to each token's place
in its example. A model that treats it as a tensor fails at once, and the probe falls back.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from transformers.masking_utils import bidirectional_mask_function, causal_mask_function

from batchwright.batching.stream import Stream
from batchwright.model.anatomy import on_device

MaskRule = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
"""transformers' mask function: (batch, head, query place, key place) to whether the key is seen."""

Made = TypeVar("Made")


@dataclass(frozen=True)
class Scope:
    """What one pass through one stack attends over."""

    stream: Stream
    memory: Stream | None
    """The encoder's stream, when the stack is a decoder."""
    eager: bool
    tile_tokens: int
    block_sparse: bool


class StreamMask:
    def __init__(self, scope: Scope, rule: MaskRule, window: int | None, device: torch.device) -> None:
        self.scope, self.rule, self.device = scope, rule, device
        self.cross = scope.memory is not None and rule is bidirectional_mask_function
        self.queries = scope.stream
        self.keys = scope.memory if self.cross and scope.memory is not None else scope.stream
        self.longest = int(self.queries.depth.max()) + 1
        self.plain = rule in (causal_mask_function, bidirectional_mask_function) or self.longest <= (window or 0)
        self._made: dict[Any, Any] = {}

    def once(self, make: Callable[..., Made], *arguments: Any) -> Made:
        """`make(self, *arguments)`, worked out in the first layer and reused by the rest."""
        if (key := (make, *arguments)) not in self._made:
            self._made[key] = make(self, *arguments)
        made: Made = self._made[key]
        return made

    def visibility(self, multiple: int = 1) -> Callable[[Tensor, Tensor], Tensor]:
        """Whether a query sees a key, both given as stream indices.

        Indices up to the next `multiple` are padding, which sees other padding only.
        """
        arrays = self.queries.first_rank, self.queries.depth, self.keys.first_rank, self.keys.last_rank, self.keys.depth
        rank, query_depth, first, last, key_depth = (
            on_device(np.pad(array, (0, -len(array) % multiple), constant_values=-1), self.device) for array in arrays
        )
        zero, rule = torch.zeros((), dtype=torch.long, device=self.device), self.rule

        def sees(query: Tensor, key: Tensor) -> Tensor:
            same_example = (first[key] <= rank[query]) & (rank[query] <= last[key])
            return same_example & rule(zero, zero, query_depth[query], key_depth[key])

        return sees
