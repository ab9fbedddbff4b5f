"""Outputs with a model's shapes, made without running it: one stored zero, seen through strides of 0.

The shapes come from two tiny real passes. Between them the batch grows by 1, the input by 2 and the decoder's input by
3, so the growth of each output dimension tells which of the three it follows.
"""

from typing import Any

import torch
from torch.nn import functional

from batchwright.checks.profile import unwrapped
from batchwright.modeling.patching import evaluating

_PROBES = ((2, 5, 3), (3, 7, 6))
_FLAGS = ("output_hidden_states", "output_attentions")
_KEEP_THE_SHAPE = (
    torch.Tensor.contiguous, torch.Tensor.float, torch.Tensor.clone, torch.Tensor.log_softmax, torch.Tensor.softmax,
    torch.log_softmax, torch.softmax, functional.log_softmax, functional.softmax,
)  # fmt: skip


class Hollow:
    def __init__(self) -> None:
        self._zeros: dict[tuple[Any, Any], torch.Tensor] = {}
        self._probes: dict[tuple[Any, ...], list[Any]] = {}

    def output(self, model: Any, inputs: dict[str, Any]) -> Any:
        """None where the shapes cannot be told."""
        ids, probes = inputs["input_ids"], self._probe(model, inputs)
        if not (probes and torch.is_tensor(ids) and ids.ndim):
            return None
        decoded = inputs.get("decoder_input_ids", inputs.get("labels", ids))
        sizes = (len(ids) if ids.ndim > 1 else 1, ids.shape[-1], (*getattr(decoded, "shape", ()), 1)[:2][-1])
        small, large = probes
        fields = {name: self._like(value, large[name], sizes) for name, value in small.items()}
        if ("labels" in inputs or "start_positions" in inputs) and hasattr(small, "loss"):
            fields["loss"] = torch.ones((), device=ids.device, requires_grad=torch.is_grad_enabled()).clone()
        output = type(small)(**fields)
        return output if inputs.get("return_dict", unwrapped(model).config.return_dict) else output.to_tuple()

    def shortcut(self, function: Any, args: Any, kwargs: dict[str, Any]) -> torch.Tensor | None:
        """The result of an operation that would otherwise fill memory with zeros."""
        argmax = function in (torch.argmax, torch.Tensor.argmax)
        if not ((argmax or function in _KEEP_THE_SHAPE) and args and self._holds(args[0])):
            return None
        scores: torch.Tensor = args[0]
        if not argmax:
            return scores
        return function(scores[..., :1], *args[1:], **kwargs) if kwargs.get("dim", args[-1]) in (-1, 2) else None

    def _holds(self, tensor: torch.Tensor) -> bool:
        return any(tensor.data_ptr() == zero.data_ptr() for zero in self._zeros.values())

    def _probe(self, model: Any, inputs: dict[str, Any]) -> list[Any]:
        flags = {name: True for name in _FLAGS if inputs.get(name)}
        key = (id(model), *flags)
        if key not in self._probes:
            try:
                self._probes[key] = [_tiny_pass(model, sizes, flags) for sizes in _PROBES]
            except Exception:
                self._probes[key] = []
        return self._probes[key]

    def _like(self, small: Any, large: Any, sizes: tuple[int, ...]) -> Any:
        if isinstance(small, tuple):
            return tuple(self._like(*pair, sizes) for pair in zip(small, large, strict=False))
        if not (torch.is_tensor(small) and small.is_floating_point()):
            return None
        growth = {later - first: size - first for first, later, size in zip(*_PROBES, sizes, strict=True)}
        shape = [first + growth.get(later - first, 0) for first, later in zip(small.shape, large.shape, strict=True)]
        key = (small.dtype, small.device)
        if key not in self._zeros:
            self._zeros[key] = torch.zeros((), dtype=small.dtype, device=small.device, requires_grad=True)
        return self._zeros[key].expand(shape)


def _tiny_pass(model: Any, sizes: tuple[int, int, int], flags: dict[str, bool]) -> Any:
    base = unwrapped(model)
    rows, length, decoder_length = sizes
    ids = torch.full((rows, length), 5, device=base.device)
    eos = getattr(base.config, "eos_token_id", None)
    if isinstance(eos, int) and eos < base.config.get_text_config().vocab_size:
        ids[:, -1] = eos  # the classifiers of BART and T5 look for it
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if getattr(base.config, "is_encoder_decoder", False) and not type(base).__name__.endswith("Classification"):
        inputs["decoder_input_ids"] = ids[:, :decoder_length]
    with evaluating(model):
        return model(**inputs, **flags, return_dict=True)
