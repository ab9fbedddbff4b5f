"""Change one thing in a row, and see whether the model's output moves."""

from typing import Any

import torch

from batchwright.checks.profile import Profile
from batchwright.checks.scanning.views import View
from batchwright.modeling.patching import evaluating

_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")


def one_row(view: View, index: int, profile: Profile) -> dict[str, Any]:
    """The row's inputs, exactly as the model gets them."""
    if view.inputs["input_ids"].ndim != 2:
        raise ValueError("The batch is not a matrix.")
    given = {name: view.inputs[name] for name in _INPUTS if torch.is_tensor(view.inputs.get(name))}
    row = {name: value[[index if len(value) > 1 else 0]].to(profile.device) for name, value in given.items()}
    if int(row["input_ids"].min()) < 0 or int(row["input_ids"].max()) >= profile.vocabulary:
        raise ValueError("The row cannot go through the model.")
    return row


def states(profile: Profile, inputs: dict[str, Any], **more: Any) -> torch.Tensor:
    """The last hidden state of each token; for an encoder-decoder, that of the encoder."""
    base = profile.base
    body = base.base_model.get_encoder() if getattr(profile.config, "is_encoder_decoder", False) else base.base_model
    with evaluating(profile.model):
        return torch.as_tensor(body(**inputs, **more)[0][0].float())


def logits(profile: Profile, inputs: dict[str, Any]) -> torch.Tensor:
    with evaluating(profile.model):
        return torch.as_tensor(profile.model(**inputs, return_dict=True).logits.float())


def with_other_tokens(inputs: dict[str, Any], where: torch.Tensor, profile: Profile) -> dict[str, Any]:
    ids = inputs["input_ids"].clone()
    ids[0, where] = (ids[0, where] + 17) % profile.vocabulary
    return inputs | {"input_ids": ids}


def change(before: torch.Tensor, after: torch.Tensor) -> float:
    """Relative to the largest value."""
    return float((before - after).abs().max() / before.abs().max().clamp(min=1e-12))
