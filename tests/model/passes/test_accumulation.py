import pytest
import torch

from batchwright.model.passes import cross_entropy
from batchwright.model.passes.accumulation import StepSoFar
from batchwright.model.passes.loss import ModelWithLoss
from batchwright.model.probing.probe import choose_layout
from support.architectures import ARCHITECTURES, build
from support.heads import HEADS
from support.oracle import gradient, lay_out, one_at_a_time_gradient, relative_error, step_examples


def in_place_gradient(model, examples, objective):
    module = ModelWithLoss(model, HEADS[objective])
    plan = choose_layout(module, examples, "auto", longest=200).plan
    step = StepSoFar(1 / sum(map(plan.head.items, examples)))
    module.zero_grad()
    for batch in lay_out(examples, plan, 60):
        (module(batch, step=step) * step.factor).backward()
    return gradient(model)


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("model_type", ["llama", "granite", "gemma2", "t5", "bert"])
def test_adding_in_place_gives_the_one_at_a_time_gradient(monkeypatch, model_type, tied):
    monkeypatch.setattr(cross_entropy, "_CPU_PART", 500)
    objective = ARCHITECTURES[model_type][0]
    model, examples = build(model_type, tie_word_embeddings=tied), step_examples(objective)
    model.get_input_embeddings().padding_idx = examples[0].input_ids[0]  # its row learns nothing as an input
    found = in_place_gradient(model, examples, objective)
    assert relative_error(found, one_at_a_time_gradient(model, examples, objective)) < 1e-5


def test_a_hook_on_the_embedding_still_sees_its_whole_gradient():
    model, examples = build("llama", tie_word_embeddings=True), step_examples("causal")
    weight = model.get_input_embeddings().weight
    weight.register_hook(lambda rows: rows * (torch.arange(len(rows)) >= 50)[:, None])
    in_place_gradient(model, examples, "causal")
    assert not weight.grad[:50].any() and weight.grad[50:].any()
