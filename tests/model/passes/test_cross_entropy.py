import pytest
import torch

from batchwright.model.passes import cross_entropy
from batchwright.model.passes.cross_entropy import LogitRule, chunked_cross_entropy


def test_in_fp16_many_rows_that_miss_one_token_do_not_overflow_its_gradient():
    torch.manual_seed(0)
    projection, hidden, targets = torch.nn.Linear(6, 11), torch.randn(800, 6), torch.full((800,), 3)
    with torch.no_grad():
        hidden[:, 0], projection.weight[:, 0] = 200, 0  # as in GPT-2's outlying dimensions
    plain = torch.nn.functional.cross_entropy(projection(hidden), targets, reduction="sum")
    with torch.autocast("cpu", torch.float16):
        chunked = chunked_cross_entropy(hidden, projection, targets, LogitRule())
    found, expected = (torch.autograd.grad(loss, projection.weight)[0] for loss in (chunked, plain))
    assert expected.abs().max() > torch.finfo(torch.float16).max
    torch.testing.assert_close(found, expected, rtol=2e-3, atol=0.1)


@pytest.mark.parametrize(("smoothing", "is_traced"), [(0.0, False), (0.2, False), (0.2, True)])
@pytest.mark.parametrize(("scale", "shifted", "cap"), [(1.0, False, None), (0.3, True, None), (2.0, True, 1.5)])
def test_many_chunks_give_the_loss_and_gradients_of_whole_logits(
    monkeypatch, scale, shifted, cap, smoothing, is_traced
):
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: is_traced)
    monkeypatch.setitem(cross_entropy._CHUNK_LOGITS, "cpu", 50)
    torch.manual_seed(0)
    projection, hidden = torch.nn.Linear(6, 11).double(), torch.randn(23, 6, dtype=torch.double, requires_grad=True)
    targets, shift = torch.randint(11, (23,)), torch.randn(1, 11) * shifted
    logits = projection(hidden) * scale + shift
    logits = cap * (logits / cap).tanh() if cap else logits
    plain = torch.nn.functional.cross_entropy(logits, targets, reduction="sum", label_smoothing=smoothing)
    chunked = chunked_cross_entropy(hidden, projection, targets, LogitRule(scale, shift, cap, smoothing))
    leaves = [hidden, *projection.parameters()]
    torch.testing.assert_close(chunked, plain)
    torch.testing.assert_close(torch.autograd.grad(chunked / 7, leaves), torch.autograd.grad(plain / 7, leaves))
