"""Cut an architecture down until it fits. Depth goes first, since the layers repeat; a head keeps its size."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from batchwright.verification.specimens import Specimen

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

Sizes = dict[str, Any]

_DEPTHS = ("num_hidden_layers", "num_decoder_layers", "encoder_layers", "decoder_layers")
_VOCABULARIES = ("vocab_size", "decoder_vocab_size", "vocab_size_per_layer_input")
_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts")
_MLP_WIDTHS = (
    "intermediate_size", "intermediate_size_mlp", "moe_intermediate_size", "shared_expert_intermediate_size",
    "d_ff", "n_inner", "hidden_dim", "ffn_dim", "ffn_hidden_size", "encoder_ffn_dim", "decoder_ffn_dim",
)  # fmt: skip
_HEADS = ("num_attention_heads", "encoder_attention_heads", "decoder_attention_heads")
_KEY_HEADS = ("num_key_value_heads", "num_kv_heads")
_SMALLEST_VOCABULARY = 1024
_NARROWEST = 128
_MOST_KINDS = 4
"""A list with more values than this, one for each layer, holds sizes and not kinds."""


class Ladder:
    """An architecture, and ever smaller cuts of it."""

    def __init__(self, top: Specimen) -> None:
        self.top = top
        self._rungs = [top]

    def largest(self, fits: Callable[[Specimen], bool]) -> Specimen:
        """The smallest that can be built, if none fits."""
        if found := next(filter(fits, self._rungs), None):
            return found
        while smaller := _smaller(self._rungs[-1]):
            self._rungs.append(smaller)
            if fits(smaller):
                break
        return self._rungs[-1]

    def note(self, specimen: Specimen, purpose: str) -> list[str]:
        """Empty for the architecture itself."""
        old = self.top.config.to_dict()
        new = specimen.config.to_dict()
        sizes = (key for key in new if type(new[key]) is type(old.get(key)) is int and not key.endswith("token_id"))
        cuts = ", ".join(f"{key} {old[key]:,} to {new[key]:,}" for key in sizes if new[key] != old[key])
        return [f"For {purpose}, the model is cut to fit the device and the time: {cuts}."] if cuts else []


def _smaller(specimen: Specimen) -> Specimen | None:
    narrower = _built(specimen, _smaller_vocabulary, _fewer_experts, _narrower_mlp, _fewer_heads)
    return next(_built(specimen, _fewer_layers), None) or min(narrower, key=lambda cut: cut.parameters, default=None)


def _built(specimen: Specimen, *cuts: Callable[[object], Sizes]) -> Iterator[Specimen]:
    """Those of the cuts that the architecture accepts, and that leave it smaller."""
    config = specimen.config
    for sizes in filter(None, (cut(config) for cut in cuts)):
        # A config checks itself, and a model its config, each with exceptions of its own.
        with contextlib.suppress(Exception):
            named = {config.attribute_map.get(key, key): size for key, size in sizes.items()}
            smaller = replace(specimen, config=type(config).from_dict(config.to_dict() | named))
            if smaller.parameters < specimen.parameters:
                yield smaller


def _sizes(config: PreTrainedConfig, keys: tuple[str, ...]) -> dict[str, int]:
    stored = config.to_dict()
    return {key: size for key in keys if type(size := stored.get(config.attribute_map.get(key, key))) is int}


def _halved(config: PreTrainedConfig, keys: tuple[str, ...], least: int, multiple: int = 1) -> Sizes:
    halves = {key: max(least, size // 2 // multiple * multiple) for key, size in _sizes(config, keys).items()}
    return {key: half for key, half in halves.items() if half < getattr(config, key)}


def _fewer_layers(config: PreTrainedConfig) -> Sizes:
    """Every kind of layer stays, and a pattern of them stays whole."""
    depth = getattr(config, "num_hidden_layers", None)
    stored = config.to_dict()
    by_layer = {k: v for k, v in stored.items() if isinstance(v, list) and len(v) == depth and "layer" in k}
    kinds = [values for values in by_layer.values() if len(set(map(str, values))) <= _MOST_KINDS]
    shared = stored.get("num_kv_shared_layers") or 0  # the last layers reuse the keys of earlier ones
    least = max([2, 1 + (stored.get("first_k_dense_replace") or 0), *(1 + max(map(v.index, v)) for v in kinds)])
    sizes = _halved(config, _DEPTHS, least, multiple=least)
    if (kept := sizes.get("num_hidden_layers")) is None:
        return sizes
    sizes |= {key: values[:kept] for key, values in by_layer.items()}
    if overrides := stored.get("per_layer_config"):
        sizes["per_layer_config"] = {layer: own for layer, own in overrides.items() if int(layer) < kept}
    return sizes | ({"num_kv_shared_layers": min(shared, kept - least)} if shared else {})


def _smaller_vocabulary(config: PreTrainedConfig) -> Sizes:
    sizes = _halved(config, _VOCABULARIES, _SMALLEST_VOCABULARY, multiple=64)
    special = {key: ids for key, ids in config.to_dict().items() if key.endswith("token_id") and ids is not None}
    last = {key: max(ids, default=0) if isinstance(ids, list) else ids for key, ids in special.items()}
    return sizes and sizes | {key: 0 for key in special if last[key] >= min(sizes.values())}


def _fewer_experts(config: PreTrainedConfig) -> Sizes:
    chosen = getattr(config, "num_experts_per_tok", None) or 1
    groups = getattr(config, "n_group", None) or 1
    return _halved(config, _EXPERTS, 2 * max(chosen, groups), multiple=groups)


def _narrower_mlp(config: PreTrainedConfig) -> Sizes:
    return _halved(config, _MLP_WIDTHS, _NARROWEST, multiple=64)


def _fewer_heads(config: PreTrainedConfig) -> Sizes:
    """The width falls with them. Queries that were grouped stay so."""
    heads = getattr(config, "num_attention_heads", None) or 1
    keys = _sizes(config, _KEY_HEADS)
    kept = max(2, heads // 4 * 2) if heads > 1 else 1
    width = config.hidden_size * kept // heads if heads > 1 else config.hidden_size // 2
    if config.to_dict().get("head_dim"):  # so the width is free, and some kernels need it aligned
        width -= width % math.lcm(64, kept)
    if not _NARROWEST <= width < config.hidden_size:
        return {}
    sizes = dict.fromkeys(_sizes(config, _HEADS), kept) | {"hidden_size": width}
    return sizes | {key: kept if count == heads else min(count, 1 + (kept > 2)) for key, count in keys.items()}
