"""Add LoRA adapters through PEFT."""

from collections.abc import Sequence
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from batchwright.errors import BatchwrightError, require
from batchwright.example import Objective
from batchwright.modeling.anatomy import stacks
from batchwright.modeling.loading import Loaded

_TASK_TYPES = {"causal": "CAUSAL_LM", "seq2seq": "SEQ_2_SEQ_LM", "masked": None, "tag": "TOKEN_CLS"}


def add_lora(loaded: Loaded, objective: Objective, rank: int, *, token_ids: Sequence[int] = ()) -> Loaded:
    """Adapt every linear layer in the blocks. New layers and the embedding rows of `token_ids` train in full."""
    peft = require("peft", package="peft", purpose="--lora")
    model = loaded.model
    if isinstance(model, peft.PeftModel):
        own_rank = model.active_peft_config.r
        if own_rank != rank:
            raise BatchwrightError(f"The model already has an adapter, of rank {own_rank}.", f"Pass --lora {own_rank}.")
        return loaded

    new = {id(parameter) for parameter in loaded.new_parameters}
    new_layers = [name for name, m in model.named_modules() if any(id(p) in new for p in m.parameters(recurse=False))]
    targets = _block_linears(model)
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=2 * rank,
        task_type=_TASK_TYPES.get(objective, "SEQ_CLS"),
        target_modules=list(targets),
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in targets.values()),
        modules_to_save=new_layers or None,
        trainable_token_indices=_token_rows(model, token_ids),
    )
    adapted = peft.get_peft_model(model, config)
    # PEFT trains copies of the new layers.
    copies = [p for name, p in adapted.named_parameters() if "modules_to_save" in name] if new else []
    return Loaded(adapted, copies, loaded.notices)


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
