"""Decoding on a card: a step is the model's own forward pass over a cache of fixed size, replayed as one graph.

The prompts are computed as usual, and their keys and values are then moved into that cache. A row that has finished
stays in it and idles, so a whole batch takes one graph, and the next batch of its size takes the same.
"""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer, StaticLayer
from transformers.modeling_outputs import BaseModelOutput

from batchwright.batching.rounding import round_up
from batchwright.inference.decoding import Decoding, GrowingLayer, next_logits, takes_positions
from batchwright.model import upstream
from batchwright.model.anatomy import embeddings, without_adapter
from batchwright.model.fast.graphs import Graphs, Recorder, without_cached_casts
from batchwright.model.hooks import outside_hooks
from batchwright.model.passes.trained_rows import TrainedRows
from batchwright.model.patching import Patches

if TYPE_CHECKING:
    from transformers import Cache

    from batchwright.model_types import Model

_LENGTH_UNIT = 64
_PLAIN_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer, GrowingLayer)


def can_replay(model: Model) -> bool:
    """A graph calls no hook, and runs on one device."""
    plain = without_adapter(model)
    return (
        upstream.takes_a_static_cache(plain)
        and upstream.uses_attention_interface(plain)
        and len({weight.device for weight in model.parameters()}) == 1
        and not (outside_hooks(None) or any(map(outside_hooks, model.modules())))
    )


class _FixedLayer(StaticLayer):  # type: ignore[misc]
    """It writes at the column that all layers share. A window is left to the mask."""

    def __init__(self, keys: Tensor, values: Tensor, column: Tensor) -> None:
        super().__init__(max_cache_len=keys.shape[2])
        self.keys = keys
        self.values = values
        self.cumulative_length = column
        self.is_initialized = True

    def update(self, keys: Tensor, values: Tensor, *_: object, **__: object) -> tuple[Tensor, Tensor]:
        self.keys.index_copy_(2, self.cumulative_length[None], keys.to(self.keys.dtype))
        self.values.index_copy_(2, self.cumulative_length[None], values.to(self.values.dtype))
        return self.keys, self.values


class FixedDecoder:
    """The fixed memory that a graph reads, and that graph."""

    def __init__(self, model: Model, recorder: Recorder) -> None:
        self._model = model
        self._graphs = Graphs(recorder)
        self._trained_rows = Patches(model)
        for layer in (*embeddings(model), without_adapter(model).get_output_embeddings()):
            if rows := TrainedRows.of(layer):
                self._trained_rows.set(rows.layer, "forward", rows.forward)
        self.release()

    def release(self) -> None:
        self._graphs.clear()
        self._buffers: dict[object, Tensor] = {}
        self._size: tuple[int, ...] = ()
        self._cache: Cache | None = None

    def take_over(self, begun: Decoding, most: int) -> int:
        """Move a batch in that has computed its prompts and may write `most` more tokens. Gives the rows it now has."""
        own = getattr(begun.cache, "self_attention_cache", begun.cache)
        if any(type(layer) not in _PLAIN_LAYERS for layer in own.layers):
            raise NotImplementedError("its cache holds more than keys and values")
        mask = begun.per_row["mask"]
        memory = begun.per_row.get("memory")
        width = int(own.get_seq_length())
        rows = round_up(len(mask), 2)
        length = round_up(width + most, 4, _LENGTH_UNIT)
        source = round_up(mask.shape[1], 2, _LENGTH_UNIT) if memory is not None else 0
        if self._size != (rows, length, source):
            self.release()
            self._size = rows, length, source
        self._column = self._filled("column", mask.new_full((1,), width), (1,))[0]
        fixed = copy.copy(own)
        fixed.layers = [
            _FixedLayer(*self._moved(("own", number), layer, length, end=width), self._column)
            for number, layer in enumerate(own.layers)
        ]
        self._cache = fixed
        self._inputs: dict[str, object] = {}
        if memory is None:
            self._inputs["attention_mask"] = self._filled("mask", mask, (rows, length), fill=1)
        else:
            self._inputs["decoder_attention_mask"] = self._filled("own mask", mask[:0, :0], (rows, length), fill=1)
            self._take_over_the_source(begun.cache, memory, mask, source)
        return rows

    def step(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """[rows] each, to the [rows, V] logits of the next tokens."""
        logits = self._graphs(self._forward, tokens, positions, mode=None, size=0)
        self._column += 1
        return logits

    def _forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        inputs = dict(self._inputs)
        inputs["decoder_input_ids" if "encoder_outputs" in inputs else "input_ids"] = tokens[:, None]
        if "input_ids" in inputs and takes_positions(self._model):
            inputs["position_ids"] = positions[:, None]
        with self._trained_rows.in_force(), without_cached_casts():
            return next_logits(self._model, self._cache, **inputs)[0]

    def _take_over_the_source(self, cache: Cache, memory: Tensor, mask: Tensor, source: int) -> None:
        rows = self._size[0]
        whole = copy.copy(cache)
        whole.self_attention_cache = self._cache
        for number, layer in enumerate(whole.cross_attention_cache.layers):
            layer.keys, layer.values = self._moved(("cross", number), layer, source, end=mask.shape[1])
        self._cache = whole
        # A mask in this form is taken as it is. A plain one would be read, to see whether it hides anything.
        lowest = torch.finfo(memory.dtype).min / 2
        hidden = torch.zeros_like(mask, dtype=memory.dtype).masked_fill(mask == 0, lowest)
        self._inputs["attention_mask"] = self._filled("mask", hidden, (rows, source), fill=lowest)[:, None, None]
        states = self._filled("memory", memory, (rows, source, memory.shape[2]))
        self._inputs["encoder_outputs"] = BaseModelOutput(last_hidden_state=states)

    def _moved(self, name: object, layer: Any, length: int, *, end: int) -> tuple[Tensor, Tensor]:
        """A layer's keys and values in fixed buffers, ending at that column. A window has kept only its last ones."""
        moved = []
        for part, held in (("keys", layer.keys), ("values", layer.values)):
            buffer = self._filled((name, part), held[:0, :, :0], (self._size[0], held.shape[1], length, held.shape[3]))
            buffer[: len(held), :, end - held.shape[2] : end] = held
            moved.append(buffer)
        return moved[0], moved[1]

    def _filled(self, name: object, values: Tensor, shape: tuple[int, ...], fill: float = 0) -> Tensor:
        """The buffer of that name, with `values` in its first corner."""
        if name not in self._buffers:
            self._buffers[name] = values.new_empty(shape)
        buffer = self._buffers[name].fill_(fill)
        buffer[tuple(map(slice, values.shape))] = values
        return buffer


class ReplayedDecoding(Decoding):
    def __init__(self, begun: Decoding, decoder: FixedDecoder, most: int) -> None:
        """`begun` has computed its prompts, and is used up."""
        self.logits = begun.logits
        self._decoder = decoder
        self._positions = begun.per_row["mask"].sum(1)
        self._slots = torch.arange(len(self._positions), device=self._positions.device)
        self._idle = self._positions.new_zeros(decoder.take_over(begun, most))

    def advance(self, tokens: Tensor) -> None:
        spread = (self._idle.index_copy(0, self._slots, each) for each in (tokens, self._positions))
        self.logits = self._decoder.step(*spread)[self._slots]
        self._positions = self._positions + 1

    def keep(self, rows: Tensor) -> None:
        self._slots = self._slots[rows]
        self._positions = self._positions[rows]
