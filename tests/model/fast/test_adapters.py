"""A LoRA layer as products alone is PEFT's layer."""

import peft
import pytest
import torch
from torch import nn

from batchwright.model.fast.adapters import fused_forwards


def adapted(*, bias=True, **config):
    torch.manual_seed(0)
    block = nn.Sequential(nn.Linear(12, 20, bias=bias))
    settings = peft.LoraConfig(r=4, lora_alpha=11, target_modules=["0"], init_lora_weights=False, **config)
    return peft.inject_adapter_in_model(settings, block)


def results(block, forward, *, learns_inputs=True):
    inputs = torch.randn(1, 7, 12, generator=torch.Generator().manual_seed(1), requires_grad=learns_inputs)
    output = forward(inputs)
    leaves = [each for each in (inputs, *block.parameters()) if each.requires_grad]
    return output, torch.autograd.grad(output.sin().sum(), leaves, materialize_grads=True)


@pytest.mark.parametrize("learns_inputs", [False, True])
@pytest.mark.parametrize("config", [{}, {"bias": False}, {"use_rslora": True}])
def test_the_output_and_the_gradients_are_pefts(config, learns_inputs):
    block = adapted(**config)
    ((_, fused),) = fused_forwards(block.modules())
    with torch.profiler.profile() as profile:
        found = results(block, fused, learns_inputs=learns_inputs)
    torch.testing.assert_close(found, results(block, block, learns_inputs=learns_inputs))
    assert sum(event.name == "batchwright::two_products" for event in profile.events()) == 1 + learns_inputs


@pytest.mark.parametrize("config", [{"use_dora": True}, {"lora_dropout": 0.1}, {"lora_bias": True}])
def test_any_other_adapter_is_left_to_peft(config):
    assert fused_forwards(adapted(**config).modules()) == []


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.enable_adapters(False),
        lambda layer: layer.merge(),
        lambda layer: layer.base_layer.bias.requires_grad_(),
        lambda layer: layer.base_layer.weight.requires_grad_(),
        lambda layer: layer.set_scale("default", 3.0),
    ],
    ids=["disabled", "merged", "bias trains", "weight trains", "rescaled"],
)
def test_a_later_change_of_the_layer_is_followed(change):
    block = adapted()
    ((layer, fused),) = fused_forwards(block.modules())
    change(layer)
    torch.testing.assert_close(results(block, fused), results(block, block))
