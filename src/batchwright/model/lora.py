"""Add LoRA adapters through PEFT."""

from collections.abc import Sequence
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from batchwright.errors import require
from batchwright.model.anatomy import stacks
from batchwright.model.loading import Loaded
from batchwright.objectives.base import Objective


def add_lora(loaded: Loaded, objective: Objective, rank: int, *, token_ids: Sequence[int] = ()) -> Loaded:
    """Adapt every linear layer in the blocks. A head and the embedding rows of `token_ids` train in full."""
    peft = require("peft", package="peft", purpose="--lora")
    model = loaded.model
    if isinstance(model, peft.PeftModel):
        return loaded

    new = {id(parameter) for parameter in loaded.new_parameters}
    new_names = {name for name, parameter in model.named_parameters() if id(parameter) in new}
    in_full = _outermost_holders(new_names) if objective.over_vocabulary else _head(model)
    targets = _block_linears(model)
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=2 * rank,
        task_type=objective.peft_task,
        target_modules=list(targets),
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in targets.values()),
        modules_to_save=in_full or None,
        trainable_token_indices=_token_rows(model, token_ids),
    )
    adapted = peft.get_peft_model(model, config)
    # PEFT trains copies of those layers.
    copies = [p for name, p in model.named_parameters() if name.replace(".modules_to_save.default", "") in new_names]
    return Loaded(adapted, copies, loaded.notices)


def _head(model: Any) -> list[str]:
    """All above the backbone, and its pooler. A checkpoint may lack any of it, so the adapter must hold it."""
    parts = [child for child in model.children() if child is not model.base_model]
    parts.append(getattr(model.base_model, "pooler", None))
    return [name for name, m in model.named_modules() if any(m is part for part in parts) and list(m.parameters())]


def _outermost_holders(parameter_names: set[str]) -> list[str]:
    """PEFT cannot save one whole layer inside another, as a masked head with a bias of its own would ask."""
    holders = {name.rpartition(".")[0] for name in parameter_names}
    return sorted(name for name in holders if not any(name.startswith(f"{other}.") for other in holders))


def _block_linears(model: Any) -> dict[str, nn.Module]:
    lists = (m for stack in stacks(model) if stack is not None for m in stack.modules() if isinstance(m, nn.ModuleList))
    inside = {id(module) for layers in lists for module in layers.modules()}
    # Mamba's mixer reads these layers' weights without calling them, so an adapter there would do nothing.
    return {
        name: module
        for name, module in model.named_modules()
        if id(module) in inside
        and isinstance(module, nn.Linear | Conv1D)
        and not (
            name.endswith(("out_proj", "dt_proj")) and hasattr(model.get_submodule(name.rpartition(".")[0]), "A_log")
        )
    }


def _token_rows(model: Any, token_ids: Sequence[int]) -> dict[str, list[int]] | None:
    if not token_ids:
        return None
    embedding, projection = model.get_input_embeddings(), model.get_output_embeddings()
    # PEFT follows tied weights by itself; an untied projection has to learn to say the tokens, too.
    layers = [embedding] if projection is None or projection.weight is embedding.weight else [embedding, projection]
    return {name: list(token_ids) for name, module in model.named_modules() if any(module is layer for layer in layers)}
