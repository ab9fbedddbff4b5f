"""What a short probe cannot see, read from the model's config and layers instead."""

from typing import Any

from torch import nn

from batchwright.batching.plan import Layout
from batchwright.example import Objective
from batchwright.model_info import family_of
from batchwright.modeling.anatomy import without_adapter


def objection(model: Any, objective: Objective, layout: Layout) -> str | None:
    """Why the layout cannot be exact for this model, if it is known beforehand."""
    if layout == "padded":
        return None
    model = without_adapter(model)
    family, config = family_of(model.config), model.config.get_text_config()
    if layout == "shared" and (family != "causal" or not getattr(config, "is_causal", True)):
        return "only in a causal model is a prefix independent of what follows it"
    if family == "seq2seq" and objective != "seq2seq":
        return "a seq2seq model's classifier builds its decoder's input from the padded batch"
    if not model._can_set_attn_implementation():
        return "the model does not use the transformers attention interface"
    if any(isinstance(module, nn.Conv1d) for module in model.modules()):
        return "its convolutional or recurrent layers would carry state from one example into the next"
    if getattr(config, "attn_temperature_tuning", False):
        return "it scales attention by the place in the batch, not by the position ids"
    return None


def length_that_changes_positions(model: Any) -> int | None:
    """Dynamic and long RoPE change every position's angle once a batch holds a sequence longer than this."""
    config = model.config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    kinds = [rope] if "rope_type" in rope else [kind for kind in rope.values() if isinstance(kind, dict)]
    limits = [
        kind["original_max_position_embeddings"] if kind["rope_type"] == "longrope" else config.max_position_embeddings
        for kind in kinds
        if kind.get("rope_type") == "longrope" or "dynamic" in kind.get("rope_type", "")
    ]
    return int(min(limits)) if limits else None


def has_balancing_loss(model: Any) -> bool:
    config = model.config.get_text_config()
    return bool(getattr(config, "router_aux_loss_coef", 0))
