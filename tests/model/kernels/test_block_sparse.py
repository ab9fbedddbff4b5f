from dataclasses import replace

import numpy as np
import pytest
import torch

from batchwright.batching.layouts import micro_batch
from batchwright.batching.stream import build_stream
from batchwright.model.backend import Backend
from batchwright.model.kernels.block_sparse import BlockSparse, block_mask
from batchwright.model.loss import ModelWithLoss
from batchwright.model.masks import Reach, Scope, StreamMask, window_rule
from batchwright.model.probe import choose_layout
from batchwright.objectives import OBJECTIVES
from support.architectures import ARCHITECTURES, build
from support.cards import CARDS
from support.oracle import relative_error, step_examples


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize("model_type", ["llama", "gemma2", "bart", "modernbert"])
def test_flex_attention_sees_what_the_tiles_see(model_type):
    objective = ARCHITECTURES[model_type][0]
    module, examples = ModelWithLoss(build(model_type), OBJECTIVES[objective]), step_examples(objective)
    batch = micro_batch(examples, choose_layout(module, examples, "auto", longest=200).plan)
    module.shortcuts = replace(module.shortcuts, chunk=False, kernels=False)
    with torch.no_grad():
        expected = module(batch, inspect=True).logits
        module.backend = Backend(kernels=(BlockSparse(),))
        assert relative_error(module(batch, inspect=True).logits, expected) < 1e-5


def test_the_blocks_hold_every_visible_pair_and_few_others():
    identities = np.zeros((3, 1500), dtype=np.int64)
    identities[:, 700] = range(3)
    stream = build_stream(np.ones(identities.shape, dtype=bool), identities)
    mask = StreamMask(Scope(stream, None, False, Backend()), window_rule(200, causal=True), 200, torch.device("cpu"))
    assert mask.window == Reach(199, 0)
    live, tokens = block_mask(mask, mask.window).to_dense()[0, 0].bool(), torch.arange(len(stream))
    queries, keys = mask.sees(tokens[:, None], tokens).nonzero().T
    assert live[queries // 128, keys // 128].all()
    assert live.sum() < 1.2 * len(torch.stack([queries // 128, keys // 128]).unique(dim=1).T)


def test_it_is_used_only_on_request(monkeypatch):
    assert BlockSparse.name not in [kernel.name for kernel in CARDS["H100"].backend().kernels]
    monkeypatch.setenv("BATCHWRIGHT_FLEX", "1")
    assert CARDS["H100"].backend().kernels[0].name == BlockSparse.name
