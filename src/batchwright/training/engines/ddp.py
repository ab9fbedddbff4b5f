"""DistributedDataParallel: every rank holds everything, and gradients are averaged once a step."""

from contextlib import nullcontext
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from batchwright.batching.layouts import MicroBatch
from batchwright.training.engines.base import Engine

# Ranks make unequal numbers of forward passes, so a forward pass must not talk to the others (broadcast_buffers).
# Looking for unused parameters also stops DDP from reordering its buckets after the first step, which would change
# the order of its sums, and with it the last bits of a resumed run.
DDP_OPTIONS = {"broadcast_buffers": False, "find_unused_parameters": True, "gradient_as_bucket_view": True}


class DdpEngine(Engine):
    def _wrap(self) -> Any:
        # With no unused parameter at all, DDP prints advice on every rank that users could not follow.
        self.module.register_parameter("unused", torch.nn.Parameter(torch.zeros(1)))
        wrapped = super()._wrap()
        assert isinstance(wrapped, DistributedDataParallel), "Accelerate fell back to one process"
        assert wrapped.process_group.size() == self.ranks.count
        return wrapped

    def describe(self) -> str:
        return f"DDP on {self.wrapped.process_group.size()} processes"

    def accumulate(self, batch: MicroBatch, weight: float, scale: float, *, last: bool) -> torch.Tensor:
        with nullcontext() if last else self.accelerator.no_sync(self.wrapped):
            return super().accumulate(batch, weight, scale, last=last)

    def clear_gradients(self) -> None:
        self.optimizer.zero_grad(set_to_none=False)  # they are views of DDP's buckets; new ones would double them

    def close(self) -> None:
        self.optimizer.zero_grad()
