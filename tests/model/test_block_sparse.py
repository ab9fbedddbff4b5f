from dataclasses import replace

import pytest
import torch

from batchwright.batching.layouts import micro_batch
from batchwright.model import block_sparse
from batchwright.model.loss import ModelWithLoss
from batchwright.model.probe import choose_layout
from batchwright.objectives import OBJECTIVES
from support.architectures import ARCHITECTURES, build
from support.oracle import laid_out_gradient, one_at_a_time_gradient, relative_error, step_examples


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize("model_type", ["llama", "gemma2", "bart", "modernbert"])
def test_flex_attention_sees_what_the_tiles_see(monkeypatch, model_type):
    objective = ARCHITECTURES[model_type][0]
    module, examples = ModelWithLoss(build(model_type), OBJECTIVES[objective]), step_examples(objective)
    batch = micro_batch(examples, choose_layout(module, examples, "auto", longest=200).plan)
    module.shortcuts = replace(module.shortcuts, chunk=False, kernels=False)
    with torch.no_grad():
        expected = module(batch, inspect=True).logits
        monkeypatch.delattr("batchwright.model.attention.attend_in_tiles")
        module.shortcuts = replace(module.shortcuts, block_sparse=True)
        assert relative_error(module(batch, inspect=True).logits, expected) < 1e-5


def test_it_is_not_tried_on_a_cpu():
    assert not block_sparse.worth_trying(torch.device("cpu"), longest=4096, head_size=64)


@pytest.mark.gpu
@pytest.mark.parametrize(("longest", "sparse"), [(200, False), (4096, True)])
def test_both_kernels_give_the_one_at_a_time_gradient_on_cuda(longest, sparse):
    module, examples = ModelWithLoss(build("llama", head_dim=64).cuda(), OBJECTIVES["causal"]), step_examples("causal")
    expected = one_at_a_time_gradient(module.model, examples, "causal")
    plan = choose_layout(module, examples, "auto", longest=longest).plan
    assert (plan.layout, module.shortcuts.block_sparse) == ("shared", sparse)
    assert relative_error(laid_out_gradient(module, examples, plan, 4096), expected) < 1e-5
