"""One FlexAttention call over a whole stream, for CUDA.

It gathers nothing and skips the blocks that the mask empties. It has to be compiled, which pays back only on long
examples. Lengths are rounded up so that the compiler sees few shapes.
"""

from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from batchwright.model.masks import StreamMask

_MULTIPLE = 256
_PAYS_BACK_FROM = 1024


def worth_trying(device: torch.device, longest: int, head_size: int) -> bool:
    """The probe runs forward only, so backward is tried here."""
    if device.type != "cuda" or longest < _PAYS_BACK_FROM or find_spec("triton") is None:
        return False
    dtype = torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    try:
        with torch.enable_grad():
            states = [
                torch.ones(1, 2, _MULTIPLE, head_size, dtype=dtype, device=device).requires_grad_() for _ in "qkv"
            ]
            _kernel(compiled=True)(*states).sum().backward()
    except Exception:  # no compiler, an old card or an odd head size: tiles serve instead
        return False
    return True


def supports(options: dict[str, Any]) -> bool:
    return not options.get("dropout") and options.get("s_aux") is None


def attend(query: Tensor, key: Tensor, value: Tensor, mask: StreamMask, options: dict[str, Any]) -> Tensor:
    cap = options.get("softcap")
    # Under autocast, RoPE leaves queries and keys in fp32.
    padded = [functional.pad(t.to(value.dtype), (0, 0, 0, -t.shape[2] % _MULTIPLE)) for t in (query, key, value)]
    output = _kernel(compiled=query.is_cuda)(
        *padded,
        score_mod=None if cap is None else lambda score, *_: cap * torch.tanh(score / cap),
        block_mask=mask.once(_block_mask),
        scale=options.get("scaling"),
        enable_gqa=True,
    )
    return output[:, :, : query.shape[2]].transpose(1, 2).contiguous()


def _block_mask(mask: StreamMask) -> Any:
    from torch.nn.attention.flex_attention import create_block_mask

    sees = mask.visibility(_MULTIPLE)
    queries, keys = (len(stream) + -len(stream) % _MULTIPLE for stream in (mask.queries, mask.keys))
    return create_block_mask(lambda _batch, _head, query, key: sees(query, key), None, None, queries, keys, mask.device)


@cache
def _kernel(*, compiled: bool) -> Callable[..., Tensor]:
    from torch.nn.attention.flex_attention import flex_attention

    return torch.compile(flex_attention, dynamic=True) if compiled else flex_attention
