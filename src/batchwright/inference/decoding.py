"""A batch of prompts, advanced one token at a time. Finished rows can leave it."""

import inspect
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers.modeling_outputs import BaseModelOutput

from batchwright.inference.batches import Ids, by_length, pad_id, padded
from batchwright.inference.caches import Prefix, grow_in_place


class Decoding:
    logits: Tensor
    """[B, V] for each row's next token."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._cache: Any = None
        self._per_row: dict[str, Tensor] = {}

    def advance(self, tokens: Tensor) -> None:
        """`tokens` is [B]."""
        raise NotImplementedError

    def keep(self, rows: Tensor) -> None:
        self._cache.reorder_cache(rows)
        self._per_row = {name: values[rows] for name, values in self._per_row.items()}

    def _run(self, **inputs: Any) -> None:
        self.logits, self._cache = _forward(self._model, self._cache, **inputs)
        grow_in_place(self._cache)


class CausalDecoding(Decoding):
    def __init__(self, model: Any, prompts: Sequence[Ids], prefix: Prefix | None = None) -> None:
        super().__init__(model)
        ids, mask = padded(prompts, pad_id(model), model.device, left=True)
        self._per_row["mask"] = mask
        if prefix is not None:
            self._cache = prefix.for_batch((1 - mask).sum(1))
            grow_in_place(self._cache)
        self._feed(ids[:, len(prefix.ids) if prefix else 0 :])

    def advance(self, tokens: Tensor) -> None:
        self._per_row["mask"] = functional.pad(self._per_row["mask"], (0, 1), value=1)
        self._feed(tokens[:, None])

    def _feed(self, ids: Tensor) -> None:
        mask = self._per_row["mask"]
        inputs = {"input_ids": ids, "attention_mask": mask}
        if "position_ids" in _arguments(self._model.__class__):
            inputs["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        self._run(**inputs)


class Seq2SeqDecoding(Decoding):
    def __init__(self, model: Any, sources: Sequence[Ids], start: Ids, pass_tokens: int) -> None:
        super().__init__(model)
        _, mask = padded(sources, 0, model.device)
        self._per_row = {"mask": mask, "memory": _encoded(model, sources, pass_tokens)}
        self._feed(torch.tensor([start] * len(sources), device=model.device))

    def advance(self, tokens: Tensor) -> None:
        self._feed(tokens[:, None])

    def _feed(self, ids: Tensor) -> None:
        memory = BaseModelOutput(last_hidden_state=self._per_row["memory"])
        self._run(encoder_outputs=memory, attention_mask=self._per_row["mask"], decoder_input_ids=ids)


def compute_prefix(model: Any, ids: Ids) -> Prefix:
    return Prefix(ids, _forward(model, None, input_ids=torch.tensor([ids], device=model.device))[1])


def _forward(model: Any, held: Any, **inputs: Any) -> tuple[Tensor, Any]:
    arguments = _arguments(model.__class__)
    name = next((name for name in ("cache", "cache_params") if name in arguments), "past_key_values")
    if "logits_to_keep" in arguments:
        inputs["logits_to_keep"] = 1
    output = model(**inputs, **{name: held}, use_cache=True, return_dict=True)
    return output.logits[:, -1], output[name]


def _encoded(model: Any, sources: Sequence[Ids], pass_tokens: int) -> Tensor:
    """[B, L, H] The encoder's memory is quadratic in length, so it takes fewer rows at once than the decoder."""
    states: dict[int, Tensor] = {}
    for batch in by_length([len(source) for source in sources], len(sources), pass_tokens):
        ids, mask = padded([sources[row] for row in batch], pad_id(model), model.device)
        states.update(zip(batch, model.get_encoder()(input_ids=ids, attention_mask=mask)[0], strict=True))
    return torch.nn.utils.rnn.pad_sequence([states[row] for row in range(len(sources))], batch_first=True)


@cache
def _arguments(model_class: Any) -> frozenset[str]:
    return frozenset(inspect.signature(model_class.forward).parameters)
