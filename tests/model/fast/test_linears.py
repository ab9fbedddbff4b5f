"""A linear layer that adds to its weight's `grad` itself leaves there what autograd would."""

import copy

import pytest
import torch
from torch import nn

from batchwright.model.fast.linears import accumulating_forwards, on_spare_gradients


def with_gradients(layer):
    for weight in layer.parameters():
        weight.grad = torch.full_like(weight, 0.5)
    return layer


def gradients(layer, forward, dtype):
    """It runs twice, as a layer that blocks share does."""
    inputs = torch.randn(1, 7, 8, generator=torch.Generator().manual_seed(1), requires_grad=True)
    with torch.autocast("cpu", dtype, enabled=dtype is not None):
        output = forward(forward(inputs).tanh())
    output.float().sin().sum().backward()
    return [each.grad for each in (inputs, *layer.parameters())]


@pytest.mark.parametrize(("dtype", "tolerance"), [(None, 1e-5), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize("bias", [False, True])
def test_the_gradients_are_autograds(bias, dtype, tolerance):
    torch.manual_seed(0)
    layer = nn.Linear(8, 8, bias=bias)
    plain = with_gradients(copy.deepcopy(layer))
    ((_, forward),) = accumulating_forwards([with_gradients(layer)])
    with torch.profiler.profile() as profile:
        found = gradients(layer, forward, dtype)
    torch.testing.assert_close(found, gradients(plain, plain, dtype), atol=tolerance, rtol=tolerance)
    assert sum(event.name == "batchwright::add_product_" for event in profile.events()) == 2


def test_a_weight_with_no_gradient_yet_gets_one():
    layer = nn.Linear(8, 8)
    plain = copy.deepcopy(layer)
    ((_, forward),) = accumulating_forwards([layer])
    torch.testing.assert_close(gradients(layer, forward, None), gradients(plain, plain, None))


def test_a_weight_that_is_hooked_frozen_or_narrow_is_left_to_autograd():
    hooked = nn.Linear(8, 8)
    hooked.weight.register_hook(lambda gradient: gradient * 0)
    assert accumulating_forwards([hooked, nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 8).bfloat16()]) == []


def test_a_trial_leaves_the_steps_gradient_as_it_was():
    layer = with_gradients(nn.Linear(8, 8))
    own = layer.weight.grad
    ((_, forward),) = accumulating_forwards([layer])
    with on_spare_gradients(layer.parameters()):
        assert gradients(layer, forward, None)[1].any()
    assert layer.weight.grad is own and (own == 0.5).all()
