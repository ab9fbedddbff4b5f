"""Find the parts of a transformers model."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn


def without_adapter(model: Any) -> Any:
    """The transformers model inside a PEFT wrapper. Its layers still hold the adapters."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def stacks(model: Any) -> tuple[Any, Any]:
    """The module that turns input ids into hidden states, and for seq2seq the decoder (else None)."""
    model = without_adapter(model)
    backbone = model.base_model
    if getattr(model.config, "is_encoder_decoder", False):
        return backbone.get_encoder(), backbone.get_decoder()
    if backbone is model:  # Llama 4's text model goes by another name than its prefix
        return next((child for child in model.children() if hasattr(child, "base_model")), model), None
    # OPT's head goes past the backbone, to the decoder inside it.
    return getattr(backbone, "decoder", backbone), None


def blocks(module: nn.Module) -> list[nn.Module]:
    """The repeated layers of a stack: the list that holds the most weights."""
    lists = [child for child in module.modules() if isinstance(child, nn.ModuleList)]
    return list(max(lists, key=lambda layers: len(list(layers.parameters())))) if lists else []


def configs(module: nn.Module) -> list[Any]:
    """Parts of one model may hold their own copies of its config."""
    found = (vars(child).get("config") for child in module.modules())
    return list({id(config): config for config in found if hasattr(config, "_attn_implementation")}.values())


def on_device(array: NDArray[Any], device: torch.device) -> Tensor:
    # Only CUDA stages a pageable copy at once; elsewhere the array could be freed before it is read.
    return torch.from_numpy(np.ascontiguousarray(array)).to(device, non_blocking=device.type == "cuda")
