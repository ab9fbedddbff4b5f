"""Run one stack of layers on a stream: padded inputs go in, and the hidden states that were asked for come out."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from batchwright.batching.stream import Indices, Stream
from batchwright.model import upstream
from batchwright.model.anatomy import blocks, first_position, on_device
from batchwright.model.attention import attend_over
from batchwright.model.backend import Backend, default_backend
from batchwright.model.masks import Scope
from batchwright.model.patching import Patches

PER_TOKEN = ("input_ids", "inputs_embeds", "token_type_ids", "position_ids")


@dataclass(frozen=True, kw_only=True)
class StackPass:
    """How to run a stack. Positions are indices into the flattened padded batch."""

    stream: Stream | None
    memory: Stream | None = None
    read: Indices | None = None
    """Return the hidden states of only these positions, as one row."""
    needed: Indices | None = None
    """Only these positions need the last layer's MLP."""
    poison: bool = False
    """Put NaN where that MLP was skipped, to prove that nothing reads there."""
    backend: Backend | None = None
    """None for the default of the device that the inputs are on."""


def named_arguments(stack: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    names = list(inspect.signature(type(stack).forward).parameters)[1:]
    return dict(zip(names, args, strict=False)) | kwargs


def takes_position_ids(stack: Any) -> bool:
    return "position_ids" in inspect.signature(type(stack).forward).parameters


def default_positions(stack: Any, tokens: Tensor) -> Tensor:
    """[B, L] The positions that the stack gives a padded batch when it is passed none."""
    if first_position(stack.config) and tokens.ndim == 2:
        counted = tokens != stack.config.pad_token_id
        return torch.as_tensor(counted.cumsum(1) * counted + stack.config.pad_token_id)
    return (torch.arange(tokens.shape[1], device=tokens.device) + first_position(stack.config)).expand(tokens.shape[:2])


def run_stack(stack: Any, forward: Callable[..., Any], inputs: dict[str, Any], how: StackPass) -> Any:
    tokens = inputs["input_ids"] if inputs.get("input_ids") is not None else inputs["inputs_embeds"]
    device, stream = tokens.device, how.stream
    patches = Patches(stack)
    if stream is not None:
        inputs = _packed_inputs(stack, inputs, tokens, stream, how.memory)
        eager = getattr(stack.config, upstream.ATTENTION) == "eager"
        attend_over(patches, stack, Scope(stream, how.memory, eager, how.backend or default_backend(device)))
        _number_positions_by_example(patches, stack, stream, device)

    def computed_at(positions: Indices) -> Indices:
        return positions if stream is None else stream.slots.ravel()[positions]

    if how.needed is not None:
        _skip_last_mlp(patches, stack, on_device(np.unique(computed_at(how.needed)), device), how.poison)

    def unpack(output: Any) -> Any:
        if how.read is not None:
            output.last_hidden_state = _rows(output.last_hidden_state, on_device(computed_at(how.read), device))
        elif stream is not None:
            output.last_hidden_state = padded_states(output.last_hidden_state, stream)
        return output

    # A pooler sits inside the stack and takes each example's first token, so it needs the padded form.
    pooled = getattr(stack, "pooler", None) is not None and hasattr(stack, "encoder")
    if pooled:
        patches.wrap(stack.encoder, "forward", lambda encode, *args, **kwargs: unpack(encode(*args, **kwargs)))
    with patches.applied():
        output = forward(**inputs)
    return output if pooled else unpack(output)


def padded_states(states: Tensor, stream: Stream) -> Tensor:
    """[1, T, hidden] to [B, L, hidden], with zeros at padding."""
    slots = on_device(stream.slots, states.device)
    return _rows(states, slots.clamp(min=0).flatten()).view(*slots.shape, -1).masked_fill(slots[..., None] < 0, 0)


def _rows(padded: Tensor, positions: Tensor) -> Tensor:
    return padded.flatten(0, 1).index_select(0, positions).unsqueeze(0)


def _packed_inputs(
    stack: Any, inputs: dict[str, Any], tokens: Tensor, stream: Stream, memory: Stream | None
) -> dict[str, Any]:
    packed = dict(inputs)
    if packed.get("position_ids") is None and takes_position_ids(stack):
        packed["position_ids"] = default_positions(stack, tokens)
    source = on_device(stream.source, tokens.device)
    for name in PER_TOKEN:
        if (value := packed.get(name)) is not None:
            packed[name] = _rows(value.expand(len(tokens), *value.shape[1:]), source)
    # With no mask at all, transformers would read each jump in the positions as the start of a sequence.
    packed["attention_mask"] = torch.ones((1, len(stream)), dtype=torch.bool, device=tokens.device)
    if memory is not None:
        encoded = packed["encoder_hidden_states"]
        packed["encoder_hidden_states"] = _rows(encoded, on_device(memory.source, encoded.device))
        packed["encoder_attention_mask"] = None
    return packed


def _number_positions_by_example(patches: Patches, stack: Any, stream: Stream, device: torch.device) -> None:
    """For stacks that take no position ids: BART's kin embed positions themselves, and T5's bias attention."""
    longest = int(stream.depth.max()) + 1

    def embed_depth(embed: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        return embed(*args, **kwargs | {"position_ids": on_device(stream.depth, device)})

    def bias_by_distance(compute: Callable[..., Tensor], *_: Any, **__: Any) -> Tensor:
        return compute(1, 2 * longest - 1, past_seen_tokens=longest - 1)

    if hasattr(stack, "embed_positions") and not takes_position_ids(stack):
        patches.wrap(stack.embed_positions, "forward", embed_depth)
    for module in upstream.all_modules(stack):
        if vars(module).get("has_relative_attention_bias"):
            patches.wrap(module, "compute_bias", bias_by_distance)


def _skip_last_mlp(patches: Patches, stack: Any, needed: Tensor, poison: bool) -> None:
    def only_needed(mlp: Callable[[Tensor], Tensor], states: Tensor) -> Tensor:
        result = mlp(_rows(states, needed)).squeeze(0)
        everywhere = result.new_full((states.shape[0] * states.shape[1], result.shape[-1]), torch.nan if poison else 0)
        return everywhere.index_copy(0, needed, result).view(*states.shape[:2], -1)

    for last in blocks(stack)[-1:]:
        if hasattr(last, "feed_forward_chunk"):
            patches.wrap(last, "feed_forward_chunk", only_needed)
        elif hasattr(last, "mlp"):
            patches.wrap(last.mlp, "forward", only_needed)
