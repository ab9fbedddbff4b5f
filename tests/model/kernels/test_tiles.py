"""Long examples, whose tiles are cut into bands."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from batchwright.batching import stream
from batchwright.batching.grouping import LayoutPlan
from batchwright.batching.layouts import micro_batch
from batchwright.example import Example
from batchwright.model.fast.backend import Backend
from batchwright.model.kernels import tiles
from batchwright.model.passes.loss import ModelWithLoss
from batchwright.model.probing.probe import choose_layout
from batchwright.model.weights.loading import enable_gradient_checkpointing
from support.architectures import ARCHITECTURES, build
from support.heads import HEADS
from support.oracle import laid_out_gradient, one_at_a_time_gradient, relative_error, step_examples


@pytest.fixture
def small_bands(monkeypatch):
    """Gives the bands that are computed, repeats included."""
    for name in ("_MOST_MASKED", "_MOST_SCORED", "_BAND_CELLS"):
        monkeypatch.setattr(tiles, name, 50**2)
    monkeypatch.setattr(stream, "_BAND_QUERIES", (40, 40))
    computed, attend = [], tiles._attend_in_band
    monkeypatch.setattr(tiles, "_attend_in_band", lambda *args: computed.append(args[1]) or attend(*args))
    return computed


@pytest.mark.parametrize("model_type", ["mistral", "gemma2", "gpt_oss", "t5", "modernbert"])
def test_bands_give_the_one_at_a_time_gradient(small_bands, model_type):
    objective = ARCHITECTURES[model_type][0]
    module, examples = ModelWithLoss(build(model_type), HEADS[objective]), step_examples(objective)
    expected = one_at_a_time_gradient(module.model, examples, objective)
    plan = choose_layout(module, examples, "auto", longest=200).plan
    assert relative_error(laid_out_gradient(module, examples, plan, 4096), expected) < 1e-5
    enable_gradient_checkpointing(module.model)
    assert relative_error(laid_out_gradient(module, examples, plan, 4096), expected) < 1e-5
    assert small_bands


def test_a_band_draws_the_same_dropout_again_in_backward(small_bands, monkeypatch):
    module, examples = ModelWithLoss(build("mistral"), HEADS["causal"]), step_examples("causal")
    for layer in module.model.model.layers:
        layer.self_attn.attention_dropout = 0.3
    plan = choose_layout(module, examples, "auto", longest=200).plan
    torch.manual_seed(0)
    found = laid_out_gradient(module, examples, plan, 4096)
    monkeypatch.setattr(tiles, "recomputed", lambda function, *arguments: function(*arguments))
    torch.manual_seed(0)
    assert relative_error(found, laid_out_gradient(module, examples, plan, 4096)) < 1e-6
    assert small_bands and module.shortcuts.kernels


class LargestTensor(TorchDispatchMode):
    bytes = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        tensors = (leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))
        self.bytes = max([self.bytes, *(tensor.untyped_storage().nbytes() for tensor in tensors)])
        return result


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [("mistral", {"sliding_window": 4096}), ("gemma2", {"layer_types": ["full_attention"]})],
)
def test_no_tensor_of_a_long_example_is_quadratic_and_little_is_kept(model_type, overrides):
    length, kept = 16_000, {}
    with torch.device("meta"):
        module = ModelWithLoss(build(model_type, num_hidden_layers=1, **overrides), HEADS["causal"])
    module.backend = Backend()
    batch = micro_batch([Example([5] * length, [5] * length)], LayoutPlan(layout="shared", head=module.head))

    def keep(tensor):
        kept[tensor.untyped_storage()._cdata] = tensor
        return tensor

    with LargestTensor() as largest, torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        module(batch)
    assert largest.bytes < length**2 / 4  # a sixteenth of one fp32 mask
    assert sum(tensor.untyped_storage().nbytes() for tensor in kept.values()) < 4000 * length


def test_long_blocks_of_one_length_are_not_left_to_the_padded_layout():
    rows = [[5 + row] * 3000 for row in range(2)]
    module = ModelWithLoss(build("mistral"), HEADS["causal"])
    assert choose_layout(module, [Example(ids, ids) for ids in rows], "auto", longest=3000).plan.layout == "shared"
