import pytest
import torch

from batchwright.model import head
from batchwright.model.head import LogitRule, chunked_cross_entropy


@pytest.mark.parametrize(("scale", "shifted", "cap"), [(1.0, False, None), (0.3, True, None), (2.0, True, 1.5)])
def test_many_chunks_give_the_loss_and_gradients_of_whole_logits(monkeypatch, scale, shifted, cap):
    monkeypatch.setitem(head._CHUNK_LOGITS, "cpu", 50)
    torch.manual_seed(0)
    projection, hidden = torch.nn.Linear(6, 11).double(), torch.randn(23, 6, dtype=torch.double, requires_grad=True)
    targets, shift = torch.randint(11, (23,)), torch.randn(1, 11) * shifted
    logits = projection(hidden) * scale + shift
    plain = torch.nn.functional.cross_entropy(cap * (logits / cap).tanh() if cap else logits, targets, reduction="sum")
    chunked = chunked_cross_entropy(hidden, projection, targets, LogitRule(scale, shift, cap))
    leaves = [hidden, *projection.parameters()]
    torch.testing.assert_close(chunked, plain)
    torch.testing.assert_close(torch.autograd.grad(chunked / 7, leaves), torch.autograd.grad(plain / 7, leaves))
