import pytest
import torch

from batchwright.model.cpu import products


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (9, 1), (7, 5), (33, 130)])
def test_a_product_is_the_same_however_its_operands_lie_in_memory(shape, monkeypatch):
    monkeypatch.setattr(products, "prefers_onednn", torch.backends.mkldnn.is_available)
    monkeypatch.setattr(products, "_WORTHWHILE", 1)
    torch.manual_seed(0)
    left, right = torch.randn(shape), torch.randn(6, shape[1])
    sliced = torch.cat([left, left]).T.contiguous().T[: len(left)]
    for same_left in (left, left.T.contiguous().T, sliced):
        for same_right in (right, right.T.contiguous().T):
            torch.testing.assert_close(products.product(same_left, same_right), left @ right.T)
