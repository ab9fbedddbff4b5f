"""Whether a loaded model still has the weights of the folder or the hub model that it was loaded from."""

import copy
import logging
import re
from collections.abc import Collection

import torch
from torch import nn
from transformers import PreTrainedModel

from batchwright.model.weights.loading import quietly

_PEFT_WRAPPERS = re.compile(r"\.(base_layer|token_adapter)(?=\.)")
_HELD_BY_AN_ADAPTER = ("lora_", "modules_to_save", "original_module", "trainable_tokens_")


def changed_weights(model: PreTrainedModel, home: str, revision: str | None, skipped: Collection[str]) -> list[str]:
    """Names those that differ from the stored ones by more than rounding to 16 bits, or by packing.

    `skipped` holds the ends of the names of modules that do not count. Nor do an adapter's own weights.
    """
    stored = _stored_weights(model, home, revision)
    model.state_dict()  # bitsandbytes then undoes its rearranging of weights for a CPU
    changed = []
    for path, weight in model.named_parameters():
        name = _PEFT_WRAPPERS.sub("", path)
        if any(part in name for part in _HELD_BY_AN_ADAPTER) or any(f".{end}." in f".{name}" for end in skipped):
            continue
        if not weight.is_meta and (name not in stored or not _comes_from(weight, stored[name])):
            changed.append(name)
    return changed


def _stored_weights(model: PreTrainedModel, home: str, revision: str | None) -> dict[str, nn.Parameter]:
    """On the host and in their stored type, so that they are mapped from their files."""
    config = copy.deepcopy(model.config)
    config.dtype = None
    vars(config).pop("quantization_config", None)
    if own := type(config).get_config_dict(home, revision=revision)[0].get("quantization_config"):
        config.quantization_config = own
    with quietly(logging.ERROR), torch.random.fork_rng(devices=[]):
        stored, report = type(model).from_pretrained(
            home,
            config=config,
            revision=revision,
            dtype="auto",
            device_map={"": "cpu"},
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    random = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    return {name: weight for name, weight in stored.named_parameters(remove_duplicate=False) if name not in random}


def _comes_from(weight: nn.Parameter, stored: nn.Parameter) -> bool:
    if _is_packed(stored):
        return torch.equal(stored.data, weight.data.cpu())
    roundings = (stored.data.to(dtype) for dtype in (stored.dtype, torch.bfloat16, torch.float16))
    if not _is_packed(weight):
        return any(torch.equal(rounded.to(weight.device, weight.dtype), weight.data) for rounded in roundings)
    # GPT-2's layers hold their matrices transposed until they are packed.
    matrices = (matrix for rounded in roundings for matrix in (rounded, rounded.T))
    return any(torch.equal(_packed_like(weight, matrix), weight.data) for matrix in matrices)


def _is_packed(weight: nn.Parameter) -> bool:
    return type(weight).__module__.startswith("bitsandbytes")


def _packed_like(weight: nn.Parameter, matrix: torch.Tensor) -> torch.Tensor:
    """On the weight's own device, whose kernel may round a tie in its own way."""
    from bitsandbytes.functional import int8_vectorwise_quant, quantize_4bit

    matrix = matrix.contiguous().to(weight.device)
    packed: torch.Tensor
    if (state := getattr(weight, "quant_state", None)) is None:
        packed, *_ = int8_vectorwise_quant(matrix.half())
    else:
        options = {"blocksize": state.blocksize, "quant_type": state.quant_type, "quant_storage": weight.dtype}
        packed, _ = quantize_4bit(matrix.to(state.dtype), **options)
    return packed
