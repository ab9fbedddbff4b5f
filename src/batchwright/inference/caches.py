"""Keys and values that grow in place, and a prefix's keys and values handed to a whole batch."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

_SPARE_TOKENS = 32


class _GrowingLayer(DynamicLayer):  # type: ignore[misc]
    """The stock layer copies all it holds for each new token, which in a large batch costs more than the model does."""

    keys: Tensor
    values: Tensor

    def __init__(self, layer: Any) -> None:
        self.__dict__.update(vars(layer))
        self._buffers = [layer.keys, layer.values]

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        start = self.keys.shape[2]
        end = start + keys.shape[2]
        if end > self._buffers[0].shape[2]:
            spare = (0, 0, 0, end - start + _SPARE_TOKENS)
            self._buffers = [torch.nn.functional.pad(held, spare) for held in (self.keys, self.values)]
        for buffer, new in zip(self._buffers, (keys, values), strict=True):
            buffer[:, :, start:end] = new
        return self._show(end)

    def reorder_cache(self, rows: Tensor) -> None:
        self._buffers = [buffer.index_select(0, rows.to(buffer.device)) for buffer in self._buffers]
        self._show(self.keys.shape[2])

    def _show(self, length: int) -> tuple[Tensor, Tensor]:
        self.keys, self.values = (buffer[:, :, :length] for buffer in self._buffers)
        return self.keys, self.values


def grow_in_place(cache: Any) -> None:
    layers = getattr(getattr(cache, "self_attention_cache", cache), "layers", [])
    for index, layer in enumerate(layers):
        if type(layer) is DynamicLayer and layer.get_seq_length():
            layers[index] = _GrowingLayer(layer)


@dataclass(frozen=True)
class Prefix:
    """The tokens that several prompts start with, and the model's cache after them."""

    ids: list[int]
    cache: Any

    @property
    def is_whole(self) -> bool:
        """Whether the cache holds each token apart. A recurrent state does not, nor a window that has moved on."""
        layers = getattr(self.cache, "layers", None)
        plain = (DynamicLayer, DynamicSlidingWindowLayer)
        return bool(layers) and all(
            type(layer) in plain and layer.keys is not None and layer.keys.shape[2] == len(self.ids)
            for layer in layers or ()
        )

    def for_batch(self, padding: Tensor) -> Any:
        """The cache of a left-padded batch's first `len(ids)` columns.

        Each row gets the prefix moved right by its padding, and is left to compute the few tokens that this pushes out.
        The batch is thus an ordinary left-padded one, with no gap to upset a sliding window or ALiBi.
        """
        source = (torch.arange(len(self.ids), device=padding.device) - padding[:, None]).clamp(min=0)  # [B, P]
        cache = copy.copy(self.cache)
        cache.layers = [copy.copy(layer) for layer in self.cache.layers]
        for layer in cache.layers:
            layer.keys, layer.values = (
                held[0][:, source.to(held.device)].transpose(0, 1) for held in (layer.keys, layer.values)
            )
        return cache
