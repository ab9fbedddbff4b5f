"""Which padding a model reads. A stream computes none, so such batches must stay padded.

Both experiments run the plain model twice on inputs of one shape, and ask whether a single bit changes. So they need no
tolerance, and a device that is not deterministic errs towards padding.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product, starmap
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from batchwright.heads import Head
from batchwright.model.anatomy import blocks, on_device, pad_id, position_limit, stacks
from batchwright.model.passes.stack import named_arguments, takes_position_ids
from batchwright.model.patching import Patches, evaluating

if TYPE_CHECKING:
    from batchwright.model_types import Model


class _PaddingKind(NamedTuple):
    left: bool
    with_pad_id: bool
    """The id in the model's config, by which some heads find an example's end."""


@dataclass(frozen=True)
class PaddingHabits:
    head_reads: frozenset[_PaddingKind]
    relative_up_to: int
    """In a batch up to this long, moving an example changes nothing, because only RoPE sees its positions."""

    @classmethod
    def of(cls, model: Model, head: Head, ids: list[int]) -> PaddingHabits:
        """`ids` are an ordinary example's."""
        kinds = () if head.per_token else starmap(_PaddingKind, product((True, False), repeat=2))
        with evaluating(model):
            return cls(
                frozenset(kind for kind in kinds if _head_reads(model, ids, kind)),
                0 if head.has_decoder else _relative_up_to(model, ids),
            )

    def head_reads_padding(self, model: Model, input_ids: Tensor | None, real: NDArray[np.bool_]) -> bool:
        if not self.head_reads or real.all():
            return False
        configured = getattr(model.config.get_text_config(), "pad_token_id", None)
        is_pad = np.zeros_like(real) if input_ids is None else input_ids.cpu().numpy() == configured
        if is_pad.all(1).any():  # a head finds no end in such a row
            return True
        sides = [left for left, edge in ((True, real[:, 0]), (False, real[:, -1])) if not edge.all()]
        return any(_PaddingKind(left, bool(is_pad[~real].all())) in self.head_reads for left in sides)


def _head_reads(model: Model, ids: list[int], kind: _PaddingKind) -> bool:
    """Whether the scores change when the last layer's output is disturbed at padded positions."""
    filler = pad_id(model) if kind.with_pad_id else next(token for token in ids if token != pad_id(model))
    real = np.roll(np.arange(len(ids) + 3) < len(ids), 3 * kind.left)
    row = np.full(len(real), filler)
    row[real] = ids
    tokens, mask = (on_device(array[None].astype(np.int64), model.device) for array in (row, real))

    def disturbed(layer: Callable[..., Any], *args: Any, **kwargs: Any) -> object:
        output = layer(*args, **kwargs)
        states = output[0] if isinstance(output, tuple) else output
        padding = mask.to(states.device) == 0
        states[padding] = torch.linspace(-9, 9, states.shape[-1], dtype=states.dtype, device=states.device)
        return output

    expected = model(input_ids=tokens, attention_mask=mask).logits
    patches = Patches(model)
    patches.wrap(blocks(stacks(model)[0])[-1], "forward", disturbed)
    with patches.applied():
        return not torch.equal(model(input_ids=tokens, attention_mask=mask).logits, expected)


def _relative_up_to(model: Model, ids: list[int]) -> int:
    """Move an example to the last positions, and move it back for RoPE alone. Any other reader of them then shows."""
    stack = stacks(model)[0]
    limit = position_limit(model.config) or 0
    rotaries = [m for m in stack.modules() if any(n.endswith("inv_freq") for n, _ in m.named_buffers(recurse=False))]
    if not (rotaries and takes_position_ids(stack) and limit > len(ids)):
        return 0
    tokens = torch.tensor([ids], device=model.device)
    positions = torch.arange(len(ids), device=model.device)[None]
    distance = limit - len(ids)

    def moved_back(rotary: Any) -> Callable[..., Any]:
        def forward(plain: Callable[..., Any], *args: object, **kwargs: object) -> Any:
            given = named_arguments(rotary, args, kwargs)
            return plain(**{name: v - distance if name == "position_ids" else v for name, v in given.items()})

        return forward

    def states(at: Tensor) -> Any:
        return stack(input_ids=tokens, attention_mask=torch.ones_like(tokens), position_ids=at)[0]

    expected = states(positions)
    patches = Patches(model)
    for rotary in rotaries:
        patches.wrap(rotary, "forward", moved_back(rotary))
    with patches.applied():
        return limit if torch.equal(states(positions + distance), expected) else 0


def on_gradient_at_padding(tensor: Tensor, real: NDArray[np.bool_], found: Callable[[], None]) -> None:
    """Call `found` in backward if the loss read `tensor`, [B, L, width] or [B x L, width], at a padded position."""

    def look(gradient: Tensor | None) -> None:
        if gradient is None:
            return
        largest = torch.linalg.vector_norm(gradient, torch.inf, dim=-1).flatten()
        if (largest[on_device(np.flatnonzero(~real), gradient.device)] > 0).any():
            found()

    if tensor.requires_grad and not real.all():
        tensor.register_hook(look)
