"""Rows of the vocabulary that train while the rest is frozen.

PEFT merges them into a copy of the whole matrix on each use, and takes that copy's whole gradient. Here they cost only
themselves.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from batchwright.model.anatomy import on_device


@dataclass(frozen=True)
class TrainedRows:
    layer: Any
    """PEFT's TrainableTokensLayer."""
    adapter: str

    @classmethod
    def of(cls, module: nn.Module) -> "TrainedRows | None":
        """None where `module` has no such rows, or has those of several adapters."""
        layer: Any = dict(module.named_children()).get("token_adapter")
        if layer is None or layer.disable_adapters or layer.merged:
            return None
        active = [name for name in layer.active_adapters if name in layer.trainable_tokens_delta]
        return cls(layer, active[0]) if len(active) == 1 else None

    @property
    def frozen(self) -> Any:
        return self.layer.base_layer

    @property
    def values(self) -> Tensor:
        """[R, hidden]"""
        values: Tensor = self.layer.trainable_tokens_delta[self.adapter]
        return values

    @property
    def ids(self) -> Tensor:
        """[R]"""
        return _uploaded(tuple(self.layer.token_indices[self.adapter]), self.values.device)

    def forward(self, inputs: Tensor) -> Tensor:
        """What the embedding or the projection gives with these rows in place."""
        return self._embed(inputs) if isinstance(self.frozen, nn.Embedding) else self._project(inputs)

    def _project(self, states: Tensor) -> Tensor:
        logits: Tensor = self.frozen(states)
        bias = None if self.frozen.bias is None else self.frozen.bias[self.ids]
        return logits.index_copy(-1, self.ids, functional.linear(states, self.values.to(states.dtype), bias))

    def _embed(self, tokens: Tensor) -> Tensor:
        frozen: Tensor = self.frozen(tokens)
        is_trained, slots = (tokens[..., None] == self.ids).max(-1)
        listed = list(self.layer.token_indices[self.adapter])
        padding = listed.index(self.frozen.padding_idx) if self.frozen.padding_idx in listed else None
        own = functional.embedding(slots, self.values, padding).to(frozen.dtype)
        scale = getattr(self.frozen, "embed_scale", None)
        if scale is not None:
            own = own * (scale.to(own.dtype) if isinstance(scale, Tensor) else scale)
        return torch.where(is_trained[..., None], own, frozen)


@cache
def _uploaded(ids: tuple[int, ...], device: torch.device) -> Tensor:
    """Once, since a graph can record no upload."""
    with torch.inference_mode(False):
        return on_device(np.array(ids, dtype=np.int64), device)
