"""Attention over a stream, through transformers' attention and mask interfaces. The back end's kernels compute it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

from batchwright.model import upstream
from batchwright.model.fast.backend import StackScope
from batchwright.model.kernels.base import AttentionCall
from batchwright.model.kernels.masks import MaskRule, StreamMask
from batchwright.model.patching import Patches

_IMPLEMENTATION = "batchwright"
_SCOPE = "_batchwright_scope"


def attend_over(patches: Patches, configs: Sequence[PreTrainedConfig], scope: StackScope) -> None:
    """`configs` are all those of one stack."""
    AttentionInterface.register(_IMPLEMENTATION, _attention)
    AttentionMaskInterface.register(_IMPLEMENTATION, _mask)
    patches.enter(scope.backend.running)
    for config in configs:
        patches.set(config, upstream.STORED_ATTENTION, _IMPLEMENTATION)
        patches.set(config, _SCOPE, scope)


def _mask(
    *,
    config: PreTrainedConfig,
    mask_function: MaskRule,
    device: torch.device,
    local_size: int | None = None,
    **other: object,
) -> StreamMask:
    # transformers asks for vmap where a model adds rules of its own to the window.
    window = None if other.get("use_vmap") else local_size
    return StreamMask(getattr(config, _SCOPE), mask_function, window, torch.device(device))


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """[1, heads, T, head size] each, to [1, T, heads, head size]."""
    mask = attention_mask
    if not isinstance(mask, StreamMask):
        raise NotImplementedError("its attention builds a mask of its own")
    if query.shape[2] != mask.scope.offsets.tokens or key.shape[2] != mask.key_offsets.tokens:
        raise NotImplementedError("its attention builds queries or keys of its own")
    bias = options.pop("position_bias", None)
    by_distance = None if mask.cross else bias  # T5 gives cross-attention a bias of zeros
    if by_distance is not None and (by_distance.shape[2] != 1 or by_distance.shape[3] != 2 * mask.longest - 1):
        raise NotImplementedError("its attention bias depends on the place in the batch")
    causal = options.pop("is_causal", None)
    causal = bool(getattr(module, "is_causal", True) if causal is None else causal)
    call = AttentionCall(module, mask, causal, by_distance, options)
    kind = call.kind(query, key, value)
    assert isinstance(mask.scope, StackScope)
    return mask.scope.kernel_for(call, kind).attend(call, query, key, value), None
