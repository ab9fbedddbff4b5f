"""How large a model is, worked out from its config before any weights are read."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from batchwright.errors import BatchwrightError
from batchwright.model.anatomy import blocks, stacks
from batchwright.model.loading import auto_class, config_for
from batchwright.model.source import ModelSource
from batchwright.objectives.base import Objective


@dataclass(frozen=True)
class ModelSize:
    parameters: int
    layers: int
    hidden: int
    values_per_layer: int
    """Values that one layer keeps for backward, for each token."""
    lora_parameters_per_rank: int

    def activation_bytes_per_token(self, bytes_per_value: int, checkpointing: bool) -> int:
        kept = (
            self.layers * self.hidden + self.values_per_layer if checkpointing else self.layers * self.values_per_layer
        )
        return kept * bytes_per_value


def measure(source: ModelSource, objective: Objective, labels: Sequence[str] = ()) -> ModelSize:
    config = config_for(source, objective, labels)
    try:
        with torch.device("meta"):
            model = auto_class(objective, config).from_config(config, trust_remote_code=source.trust_remote_code)
    except ValueError as error:
        raise BatchwrightError(
            f"Cannot build {source.name} for this task: {str(error).splitlines()[0]}", "Choose another model or --task."
        ) from error
    layers = [block for stack in stacks(model) if stack is not None for block in blocks(stack)] or [model]
    hidden = model.get_input_embeddings().weight.shape[1]
    widths = [
        sum(sum(module.weight.shape) for module in layer.modules() if isinstance(module, nn.Linear | Conv1D))
        for layer in layers
    ]
    # Each linear layer's input and output are kept about once; norms, activations and residuals add the rest.
    values = max(max(widths), 16 * hidden)
    return ModelSize(
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        layers=len(layers),
        hidden=hidden,
        values_per_layer=values,
        lora_parameters_per_rank=sum(widths),
    )
