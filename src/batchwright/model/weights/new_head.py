"""A head that the checkpoint lacks, or that learned other labels. It starts alike on every device and engine."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import nn

from batchwright.heads import REGRESSION, Head, TagHead, problem_type_of
from batchwright.model import upstream
from batchwright.model.files.source import ModelSource

if TYPE_CHECKING:
    from batchwright.model_types import Model


def head_modules(model: Model) -> list[str]:
    """Names all above the backbone, and its pooler. A checkpoint may lack any of it, so the adapter must hold it."""
    parts = [child for child in model.children() if child is not model.base_model]
    parts.append(getattr(model.base_model, "pooler", None))
    return [name for name, m in model.named_modules() if any(m is part for part in parts) and list(m.parameters())]


def head_fits(source: ModelSource, head: Head, labels: Sequence[str]) -> bool:
    """Whether the checkpoint's head serves as it is. So does none, since transformers then makes a new one."""
    if not (head.is_sized and source.head_labels):
        return True
    if _tags_tokens(source) != head.per_token:
        return False
    if head.named_labels:
        return tuple(labels) in (source.head_labels, ())
    return len(source.head_labels) == len(head.output_names(labels))


def gets_a_new_head(source: ModelSource, head: Head, labels: Sequence[str]) -> bool:
    """Whether a head for labels or a number starts, at least in part, from random values."""
    if head.over_vocabulary or not head.has_layers or source.loaded is not None or source.adapter:
        return False
    if not head.is_sized:
        return not head.is_saved_in(source.config)
    return not (source.head_labels and head_fits(source, head, labels))


def known_labels(source: ModelSource, head: Head, labels: Sequence[str]) -> set[str]:
    """Where the labels have changed, those whose rows in the head are worth keeping."""
    if head_fits(source, head, labels) or _tags_tokens(source) != head.per_token:
        return set()
    is_a_number = not head.per_token and problem_type_of(source.config) == REGRESSION
    return set() if is_a_number else set(labels) & set(source.head_labels)


def _tags_tokens(source: ModelSource) -> bool:
    return TagHead().is_saved_in(source.config)


def draw_on_the_host(model: Model, names: Collection[str], generator_state: torch.Tensor) -> None:
    """Draw these parameters again, since a GPU's generator gives other numbers for one seed."""
    drawn = {name: (p, p.device) for name, p in model.named_parameters() if name in names}
    for name, (parameter, _) in drawn.items():
        parameter.data = parameter.data.cpu()
        setattr(parameter, upstream.HAS_ITS_VALUES, False)
        # ModernBERT draws a layer's values when it comes to the module that holds the layer.
        steps = name.split(".")
        for depth in range(len(steps)):
            setattr(model.get_submodule(".".join(steps[:depth])), upstream.HAS_ITS_VALUES, False)
    torch.set_rng_state(generator_state)
    model.initialize_weights()
    for parameter, device in drawn.values():
        parameter.data = parameter.data.to(device)


def resize_output_layer(model: Model, outputs: int, kept: Mapping[int, int]) -> set[str]:
    """`kept` gives the old row for some new ones. The rest are random: another label's row would be confidently wrong.

    Gives the names of the layer's parameters.
    """
    name, layer = [(n, m) for n, m in model.named_modules() if isinstance(m, nn.Linear)][-1]
    weight = torch.empty(outputs, layer.in_features, dtype=layer.weight.dtype)
    weight.normal_(std=getattr(model.config, "initializer_range", 0.02))
    for parameter, values in ((layer.weight, weight), (layer.bias, weight.new_zeros(outputs))):
        if parameter is not None:
            values[list(kept)] = parameter.detach().cpu()[list(kept.values())]
            parameter.data = values.to(parameter.device)
    layer.out_features = model.num_labels = outputs
    return {f"{name}.weight", f"{name}.bias"}
