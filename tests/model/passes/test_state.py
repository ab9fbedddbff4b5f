"""Models that a pass changes. tests/model/passes/test_loss.py holds them to the one-at-a-time gradient."""

import copy

import pytest
import torch

from batchwright.encoding.encoder import Prompt
from batchwright.inference.batches import BatchLimits, Labeller
from batchwright.model.passes.loss import ModelWithLoss
from batchwright.model.patching import evaluating
from batchwright.model.probing.probe import choose_layout
from support.architectures import ARCHITECTURES, build
from support.heads import HEADS
from support.oracle import laid_out_gradient, lay_out, one_at_a_time_gradient, relative_error, step_examples


@pytest.mark.parametrize(
    ("model_type", "notice"),
    [("big_bird", "Examples over 28 tokens run one at a time"), ("nllb-moe", "Examples run one at a time")],
)
def test_neither_the_probe_nor_an_evaluation_changes_what_is_trained(model_type, notice):
    model, objective = build(model_type), ARCHITECTURES[model_type][0]
    examples, module = step_examples(objective), ModelWithLoss(model, HEADS[objective])
    counts = [module.head.items(example) for example in examples]
    expected = sum(
        one_at_a_time_gradient(copy.deepcopy(model), [example], objective) * count / sum(counts)
        for example, count in zip(examples, counts, strict=True)
    )
    layers = list(model.modules())
    verdict = choose_layout(module, examples, "auto", longest=200)
    with evaluating(module):
        for batch in lay_out(examples, verdict.plan, 4096):
            module(batch)
    assert relative_error(laid_out_gradient(module, examples, verdict.plan, 4096), expected) < 1e-5
    assert verdict.notices[0].startswith(notice) and layers == list(model.modules())


def test_bigbird_labels_each_row_as_a_fresh_model_would():
    model, notices = build("big_bird", initializer_range=0.3).eval(), []
    rows = [example.input_ids for example in step_examples("classify")]
    labeller = Labeller(model, HEADS["classify"], BatchLimits(), notices.append)
    with torch.no_grad():
        expected = torch.cat([copy.deepcopy(model)(torch.tensor([ids])).logits for ids in rows])
        for _ in range(2):
            found = {}
            labeller.run(list(map(Prompt, rows)), found.__setitem__)
            assert relative_error(torch.stack([found[row] for row in range(len(rows))]), expected) < 1e-5
    assert notices == ["Rows over 28 tokens run one at a time: this model's sparse attention depends on the padding."]
