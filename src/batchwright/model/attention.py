"""Attention over a stream, through transformers' attention and mask interfaces. The back end's kernels compute it."""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from batchwright.model import upstream
from batchwright.model.anatomy import configs
from batchwright.model.kernels.base import AttentionCall
from batchwright.model.masks import MaskRule, Scope, StreamMask
from batchwright.model.patching import Patches

_IMPLEMENTATION = "batchwright"
_SCOPE = "_batchwright_scope"


def attend_over(patches: Patches, stack: torch.nn.Module, scope: Scope) -> None:
    AttentionInterface.register(_IMPLEMENTATION, _attention)
    AttentionMaskInterface.register(_IMPLEMENTATION, _mask)
    patches.enter(scope.backend.running)
    for config in configs(stack):
        patches.set(config, upstream.STORED_ATTENTION, _IMPLEMENTATION)
        patches.set(config, _SCOPE, scope)


def _mask(
    *, config: Any, mask_function: MaskRule, device: Any, local_size: int | None = None, **other: Any
) -> StreamMask:
    # transformers asks for vmap where a model adds rules of its own to the window.
    window = None if other.get("use_vmap") else local_size
    return StreamMask(getattr(config, _SCOPE), mask_function, window, torch.device(device))


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """[1, heads, T, head size] each, to [1, T, heads, head size]."""
    mask = attention_mask
    if not isinstance(mask, StreamMask) or (query.shape[2], key.shape[2]) != (len(mask.queries), len(mask.keys)):
        raise NotImplementedError("its attention builds a mask or keys of its own")
    # T5 gives cross-attention a bias of zeros.
    by_distance = None if (bias := options.pop("position_bias", None)) is None or mask.cross else bias
    if by_distance is not None and by_distance.shape[2:] != (1, 2 * mask.longest - 1):
        raise NotImplementedError("its attention bias depends on the place in the batch")
    causal = options.pop("is_causal", None)
    causal = bool(getattr(module, "is_causal", True) if causal is None else causal)
    return mask.scope.backend.attend(AttentionCall(module, mask, causal, by_distance, options), query, key, value), None
