"""What a model gets in place of an attention mask when it runs on a stream.

A `StreamMask` carries the model's own rule (causal, sliding window, chunked), which is applied to each token's place
in its example. A model that treats it as a tensor fails at once, and the probe falls back.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from types import FunctionType
from typing import Any, NamedTuple, Self, TypeVar

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.masking_utils import bidirectional_mask_function, causal_mask_function

from batchwright.batching.stream import Indices, Stream
from batchwright.model.anatomy import on_device
from batchwright.model.kernels.offsets import Offsets

MaskRule = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
"""transformers' mask function: (batch, head, query place, key place) to whether the key is seen."""

Made = TypeVar("Made")


class Reach(NamedTuple):
    """How many tokens a query sees on each side of itself; None for all of its example's."""

    before: int | None
    after: int | None


class CallKind(NamedTuple):
    """All that decides which kernels can take a call. It is the same in every pass of a run."""

    dtype: torch.dtype
    heads: int
    key_heads: int
    head_size: int
    value_size: int
    causal: bool
    cross: bool
    plain: bool
    """Whether a query sees all of its example, or all before it."""
    banded: bool
    """Whether it is plain, or a sliding window."""
    has_dropout: bool
    has_bias: bool
    changes_scores: bool
    """By a soft cap, a sink, or whatever the model's eager attention does."""
    fixed_rows: bool
    """Whether the stream is rounded and shares no prefix, so that its examples fill a batch of a round shape."""


@dataclass(frozen=True, kw_only=True)
class DeviceTraits:
    """What a kernel needs to know of its back end. The defaults suit a CPU."""

    device: str = "cpu"
    tile_tokens: int = 128
    tile_waste: float = 0.0
    """The share of idle work that stacking tiles may add. A GPU pays for each call, a CPU for each product."""

    def fuses(self, dropout: float) -> bool:
        """Whether `scaled_dot_product_attention` can train here without keeping a number for each score."""
        return self.device == "cuda" or (self.device == "cpu" and not dropout)


@dataclass(kw_only=True)
class Scope:
    """What one pass through one stack attends over."""

    stream: Stream
    memory: Stream | None
    """The encoder's stream, when the stack is a decoder."""
    offsets: Offsets
    memory_offsets: Offsets | None
    eager: bool
    backend: DeviceTraits
    longest_in_run: int | None = None
    """Where it is known, all passes treat a window alike, whatever their own lengths."""
    kinds: set[CallKind] = field(default_factory=set)
    """Of the calls for which the back end has chosen a kernel."""

    @classmethod
    def of(
        cls, stream: Stream, memory: Stream | None, device: torch.device, *, eager: bool, backend: DeviceTraits
    ) -> Self:
        return cls(
            stream=stream,
            memory=memory,
            offsets=Offsets.of(stream, device),
            memory_offsets=None if memory is None else Offsets.of(memory, device),
            eager=eager,
            backend=backend,
        )

    def key_offsets(self, *, cross: bool) -> Offsets:
        return self.memory_offsets if cross and self.memory_offsets is not None else self.offsets


class StreamMask:
    def __init__(self, scope: Scope, rule: MaskRule, window: int | None, device: torch.device) -> None:
        self.scope = scope
        self.rule = rule
        self.device = device
        self.cross = scope.memory is not None and rule is bidirectional_mask_function
        self.queries = scope.stream
        self.keys = scope.memory if self.cross and scope.memory is not None else scope.stream
        self.is_rounded = scope.stream.is_rounded
        longest = scope.longest_in_run or scope.offsets.longest
        self.plain = rule in (causal_mask_function, bidirectional_mask_function) or longest <= (window or 0)
        self.window = _sliding_reach(rule, window) if window else None
        self._made: dict[Any, Any] = {}

    @property
    def longest(self) -> int:
        """No example is longer."""
        return self.scope.offsets.longest

    @property
    def key_offsets(self) -> Offsets:
        return self.scope.key_offsets(cross=self.cross)

    def __getitem__(self, index: object) -> "StreamMask":
        """Gemma 4 slices its masks to the queries whose logits are kept, which here are all of them."""
        parts = index if isinstance(index, tuple) else (index,)
        if not all(isinstance(part, slice) and part in (slice(None), slice(0, None)) for part in parts):
            raise NotImplementedError("it takes a part of its attention mask")
        return self

    def once(self, make: Callable[..., Made], *arguments: Any) -> Made:
        """`make(self, *arguments)`, worked out in the first layer and reused by the rest."""
        if (key := (make, *arguments)) not in self._made:
            self._made[key] = make(self, *arguments)
        made: Made = self._made[key]
        return made

    @property
    def places(self) -> tuple[Indices, ...]:
        """Each query's rank and depth; each key's first rank, last rank and depth."""
        return self.queries.first_rank, self.queries.depth, self.keys.first_rank, self.keys.last_rank, self.keys.depth

    def sees(self, query: Tensor, key: Tensor) -> Tensor:
        """Whether a query sees a key, both given as stream indices."""
        rank, query_depth, first, last, key_depth = self._places_on_device
        zero = rank.new_zeros(())
        own = rank[query]
        return (first[key] <= own) & (own <= last[key]) & self.rule(zero, zero, query_depth[query], key_depth[key])

    @cached_property
    def _places_on_device(self) -> list[Tensor]:
        return [on_device(array, self.device) for array in self.places]


def window_rule(window: int | None, *, causal: bool) -> MaskRule:
    rule: MaskRule
    if window is None:
        rule = causal_mask_function if causal else bidirectional_mask_function
    elif causal:
        rule = masking_utils.sliding_window_causal_mask_function(window)
    else:
        rule = masking_utils.sliding_window_bidirectional_mask_function(window)
    return rule


def _sliding_reach(rule: MaskRule, window: int) -> Reach | None:
    """A rule qualifies by being built just as transformers builds a sliding window, so no variant passes for it."""
    reaches = {True: Reach(window - 1, 0), False: Reach(window, window)}
    built = _structure(rule)
    return next(
        (each for causal, each in reaches.items() if built == _structure(window_rule(window, causal=causal))), None
    )


def _structure(part: object) -> object:
    if isinstance(part, FunctionType):
        return part.__code__, [_structure(cell.cell_contents) for cell in part.__closure__ or ()]
    if isinstance(part, tuple):
        return list(map(_structure, part))
    return part if isinstance(part, int) else object()
