"""Whether a loaded model still has the weights of the folder or the hub model that it was loaded from."""

import copy
import logging
import re
from collections.abc import Collection

import torch
from torch import nn
from transformers import PreTrainedModel

from batchwright.model.loading import quietly

_PEFT_WRAPPERS = re.compile(r"\.(base_layer|token_adapter)(?=\.)")
_HELD_BY_AN_ADAPTER = ("lora_", "modules_to_save", "original_module", "trainable_tokens_")


def changed_weights(model: PreTrainedModel, home: str, revision: str | None, skipped: Collection[str]) -> list[str]:
    """Names those that differ from the stored ones by more than rounding to 16 bits.

    `skipped` holds the ends of the names of modules that do not count. Nor do an adapter's own or packed weights.
    """
    stored = _stored_weights(model, home, revision)
    changed = []
    for path, weight in model.named_parameters():
        name = _PEFT_WRAPPERS.sub("", path)
        if any(part in name for part in _HELD_BY_AN_ADAPTER) or any(f".{end}." in f".{name}" for end in skipped):
            continue
        if weight.is_meta or not weight.is_floating_point() or hasattr(weight, "quant_state"):
            continue
        if name not in stored or not _is_rounded(stored[name], weight.detach().cpu()):
            changed.append(name)
    return changed


def _stored_weights(model: PreTrainedModel, home: str, revision: str | None) -> dict[str, nn.Parameter]:
    """On the host and in their stored type, so that they are mapped from their files."""
    config = copy.deepcopy(model.config)
    config.dtype = None
    vars(config).pop("quantization_config", None)
    with quietly(logging.ERROR), torch.random.fork_rng(devices=[]):
        stored, report = type(model).from_pretrained(
            home,
            config=config,
            revision=revision,
            dtype="auto",
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    random = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    return {name: weight for name, weight in stored.named_parameters(remove_duplicate=False) if name not in random}


def _is_rounded(stored: torch.Tensor, weight: torch.Tensor) -> bool:
    ways = dict.fromkeys([weight.dtype, torch.bfloat16, torch.float16])
    return any(torch.equal(stored.detach().to(dtype).to(weight.dtype), weight) for dtype in ways)
