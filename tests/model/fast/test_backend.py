"""A kernel that is wrong, or that fails, gives way."""

from dataclasses import replace

import pytest
import torch

from batchwright.model.fast.backend import cuda_backend
from batchwright.model.kernels.tiles import Tiles
from batchwright.model.kernels.varlen import EfficientVarlen
from batchwright.model.passes.loss import ModelWithLoss
from batchwright.model.probing.probe import choose_layout
from batchwright.model.weights.loading import enable_gradient_checkpointing
from support.architectures import build
from support.cards import CARDS, operators_of
from support.heads import HEADS
from support.oracle import laid_out_gradient, one_at_a_time_gradient, relative_error, step_examples


class Failing(EfficientVarlen):
    def __init__(self, direction, error=RuntimeError("no kernel image\nmore")):  # noqa: B008
        self.direction, self.error = direction, error

    def attend(self, *arguments):
        output = super().attend(*arguments)
        if self.direction == "forward":
            self._fail()
        if output.requires_grad:
            output.register_hook(self._fail)
        return output

    def _fail(self, *_):
        raise self.error


def notices_of_an_exact_step(kernel, *, checkpointing=False, **options):
    model, examples, notices = build("llama", num_hidden_layers=3), step_examples("causal"), []
    expected = one_at_a_time_gradient(model, examples, "causal")
    if checkpointing:
        enable_gradient_checkpointing(model)
    module = ModelWithLoss(model, HEADS["causal"])
    module.backend = replace(CARDS["T4"].backend(notices), kernels=(kernel, Tiles()))
    with operators_of(CARDS["T4"]):
        plan = choose_layout(module, examples, "auto", longest=200, **options).plan
        for _ in range(2):
            assert relative_error(laid_out_gradient(module, examples, plan, 4096), expected) < 1e-5
    assert (plan.layout, module.backend.kernels_in_use) == ("shared", ["tiles"])
    return notices


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_a_kernel_that_fails_gives_way_and_the_step_stays_exact(direction, checkpointing):
    kernel = Failing(direction)
    notices = notices_of_an_exact_step(kernel, checkpointing=checkpointing)
    assert notices == [f"Using tiles, not {kernel.name}: it failed (RuntimeError: no kernel image)."]


def test_running_out_of_memory_is_no_fault_of_the_kernel():
    with pytest.raises(torch.OutOfMemoryError):
        notices_of_an_exact_step(Failing("backward", torch.OutOfMemoryError()))


def test_a_gradient_that_goes_wrong_only_past_the_probes_lengths_is_found_with_sharded_weights_too():
    class ShortSighted(EfficientVarlen):
        def attend(self, call, query, key, value):
            is_near = (torch.arange(key.shape[2]) < 128)[:, None]
            return super().attend(call, query, torch.where(is_near, key, key.detach()), value)

    (notice,) = notices_of_an_exact_step(ShortSighted(), sharded=True)
    assert "its gradient is off by" in notice


def test_a_kernel_that_is_wrong_only_inside_the_model_costs_no_layout():
    class WrongWhenShort(EfficientVarlen):
        def attend(self, call, *states):
            return super().attend(call, *states) * (1 + (call.mask.longest < 100))

    (notice,) = notices_of_an_exact_step(WrongWhenShort())
    assert "logits differ" in notice


def test_amds_cards_get_only_tiles():
    assert [kernel.name for kernel in cuda_backend((9, 4), built_with_flash=True, is_nvidia=False).kernels] == ["tiles"]
