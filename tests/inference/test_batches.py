import torch

from batchwright.encoding.encoder import Prompt
from batchwright.inference.batches import BatchLimits, Labeller
from batchwright.model.patching import evaluating
from support.architectures import build
from support.heads import HEADS
from support.oracle import relative_error


def test_labels_come_from_the_plain_model_when_the_cpu_kernels_are_wrong(monkeypatch):
    monkeypatch.setattr("batchwright.model.cpu.layers._norm", lambda _, states: states)
    model, rows, notices = build("llama", "classify"), [[5, 6, 7, 8], [9, 10, 11]], []
    with evaluating(model):
        labeller = Labeller(model, HEADS["classify"], BatchLimits(), notices.append)
        labeller.run(list(map(Prompt, rows)), (found := {}).__setitem__)
        expected = torch.cat([model(torch.tensor([ids])).logits for ids in rows])
    assert relative_error(torch.stack([found[0], found[1]]), expected) < 1e-5
    assert notices == ["This model runs on torch's own CPU kernels: the faster ones change its result."]
