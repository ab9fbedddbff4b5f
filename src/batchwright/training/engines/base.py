"""Engines in which every rank holds everything: one device, whose interface the others keep, and DDP."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from math import inf, isfinite
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.parallel import DistributedDataParallel

from batchwright.batching.layouts import MicroBatch
from batchwright.model import upstream
from batchwright.model.anatomy import HostCopy
from batchwright.model.device.hardware import DTYPES
from batchwright.model.fast.backend import Backend
from batchwright.model.passes.accumulation import StepSoFar
from batchwright.model.passes.loss import ModelWithLoss
from batchwright.model.passes.noise import EmbeddingNoise
from batchwright.model.patching import evaluating, hooks_as_they_are, in_dtype, swapped
from batchwright.training.engines.shares import WeightShares
from batchwright.training.optimizer import block_matrices, build_optimizer
from batchwright.training.ranks import Ranks
from batchwright.training.run import Run, Settings
from batchwright.training.savings import make_savings

if TYPE_CHECKING:
    from accelerate import Accelerator

_LEAST_NORM = 1e-6


class Engine:
    lockstep = False
    """Whether each forward pass is a collective, so that every rank must make the same number of them."""

    def __init__(
        self,
        module: ModelWithLoss,
        new: Collection[str],
        run: Run,
        accelerator: Accelerator,
        ranks: Ranks,
        shares: WeightShares,
    ) -> None:
        """`new` names the parameters of a new head. `shares` holds the blocks' weights for an engine that shards."""
        self.module = module
        self.run = run
        self.accelerator = accelerator
        self.ranks = ranks
        self.settings = run.settings
        self._shares = shares
        self.device: torch.device = accelerator.device
        matrices = {name for name, parameter in module.model.named_parameters() if parameter.ndim > 1}
        in_blocks = block_matrices(module.model)
        module.label_smoothing = self.settings.label_smoothing or 0.0
        module.noise = EmbeddingNoise(self.settings.neftune) if self.settings.neftune else None
        make_savings(module, self.settings)
        self._copies: dict[torch.Tensor, torch.Tensor] = {}
        self._reuses_gradients = False
        self._fixes_gradients = False
        self._own_hooks = hooks_as_they_are(module)
        self.wrapped: Any = self._wrap()
        self.parameters: dict[str, torch.nn.Parameter] = dict(module.model.named_parameters())
        self.trained = {name: parameter for name, parameter in self.parameters.items() if parameter.requires_grad}
        self.optimizer = build_optimizer(self.trained, new, matrices, in_blocks, self.settings)

    def _wrap(self) -> object:
        return self.accelerator.prepare_model(self.module)

    @property
    def backend(self) -> Backend:
        assert self.module.backend is not None
        return self.module.backend

    def describe(self) -> str:
        """Read from the running objects, never from the settings."""
        return "one process"

    def forward(self, batch: MicroBatch, **options: object) -> torch.Tensor:
        """`ModelWithLoss.forward`, through the engine and at the run's precision."""
        with self._autocast():
            return self.forward_in_fp32(batch, **options)

    def forward_in_fp32(self, batch: MicroBatch, **options: object) -> torch.Tensor:
        """Where the weights are in fp32, and whole."""
        return self.wrapped(batch.to(self.device), **options)  # type: ignore[no-any-return]

    @property
    def holds_weights_whole(self) -> bool:
        return self.settings.engine in (None, "ddp")

    def _autocast(self) -> AbstractContextManager[object]:
        precision = self.settings.precision
        return nullcontext() if precision == "fp32" else torch.autocast(self.device.type, DTYPES[precision])

    def accumulate(self, batch: MicroBatch, weight: float, scale: float, *, last: bool) -> torch.Tensor:
        """Add the gradient of weight x loss to this step's, and give the loss. `scale` is fp16's loss scale."""
        loss = self.forward(batch, step=None if self.settings.engine else StepSoFar(weight * scale, self._copies))
        self.accelerator.backward(loss * (weight * scale))
        return loss.detach()

    @contextmanager
    def accumulating(self, passes: int) -> Iterator[None]:
        """Around a step's passes, so that each weight is cast once and not for each of them.

        Autocast keeps its casts until its outermost block ends. They cost nothing more at the peak, which is the end of
        a forward pass, except under gradient checkpointing. Sharded weights are gathered anew for each pass.
        """
        keeps_casts = passes > 1 and not self.settings.gradient_checkpointing and self.holds_weights_whole
        # From the second pass on they are there anyway, and new ones each step would leave a CPU's heap full of gaps.
        self._reuses_gradients = passes > 1 and self.device.type == "cpu" and not self.settings.engine
        try:
            with torch.autocast(self.device.type, enabled=False) if keeps_casts else nullcontext():
                yield
        finally:
            self._copies.clear()

    @property
    def updates_on_the_device(self) -> bool:
        """Whether an update is queued without a word from the host."""
        is_fused = isinstance(self.optimizer, torch.optim.AdamW)
        return self.backend.device == "cuda" and is_fused and self.holds_weights_whole

    def update(self, rate_factor: float, scale: float, meanwhile: Callable[[], None] = lambda: None) -> float:
        """Clip, step and clear the gradients; give their norm. Where that is not finite, no weight changes.

        `meanwhile` is called before the host first waits for the device.
        """
        self._set_rates(rate_factor)
        if self.updates_on_the_device:
            return self._update_on_the_device(scale, meanwhile)
        meanwhile()
        gradients = self.gradients()
        norm = self._norm(gradients) / scale
        if isfinite(norm):
            limit = self.settings.max_grad_norm
            factor = (min(1.0, limit / (norm + _LEAST_NORM)) if limit else 1.0) / scale
            if factor != 1:
                upstream.multiply_all_(gradients, factor)
            self.optimizer.step()
        self.clear_gradients()
        return norm

    def _update_on_the_device(self, scale: float, meanwhile: Callable[[], None]) -> float:
        """Fused AdamW divides by `grad_scale` and obeys `found_inf`, so the host need not know the norm first."""
        norm = torch.nn.utils.get_total_norm(self.gradients()).float() / scale
        on_its_way = HostCopy(norm)  # ahead of the update in the queue, which runs on while the next step starts
        limit = self.settings.max_grad_norm or inf
        with (
            swapped(self.optimizer, "grad_scale", scale * ((norm + _LEAST_NORM) / limit).clamp(min=1.0)),
            swapped(self.optimizer, "found_inf", (~norm.isfinite()).float()),
        ):
            self.optimizer.step()
        self.clear_gradients()
        meanwhile()
        return float(on_its_way.read())

    def save_memory(self, settings: Settings) -> None:
        """From now on, passes make the savings of these settings, which are otherwise the run's own."""
        self.settings = settings
        make_savings(self.module, settings)

    def fix_gradients(self) -> None:
        """From now on each `grad` stays where it is, as a graph needs."""
        self._fixes_gradients = True
        self.gradients()

    def clear_gradients(self) -> None:
        self.optimizer.zero_grad(set_to_none=not (self._reuses_gradients or self._fixes_gradients))

    def _set_rates(self, rate_factor: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak"] * rate_factor

    def gradients(self) -> list[torch.Tensor]:
        """An unused parameter gets zeros, as it does under ZeRO, so that every engine treats it alike."""
        gradients = []
        for parameter in self.trained.values():
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(parameter.grad)
        return gradients

    def _norm(self, gradients: list[torch.Tensor]) -> float:
        return torch.nn.utils.get_total_norm(gradients).item()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        self.wrapped.eval()
        try:
            with self.without_gradients():
                yield
        finally:
            self.wrapped.train()

    def without_gradients(self) -> AbstractContextManager[None]:
        return torch.no_grad()

    @contextmanager
    def unwrapped(self) -> Iterator[None]:
        """Let each rank use `module` as a plain model with the present weights, whole and in the run's precision.

        All ranks enter and leave together, and need not keep step in between.
        """
        dtype = DTYPES[self.settings.precision]
        with self._gathered(), self._own_hooks.in_force(), evaluating(self.module), in_dtype(self.module.model, dtype):
            yield

    def _gathered(self) -> AbstractContextManager[object]:
        return nullcontext()

    def moments(self) -> list[str]:
        """The names of the optimizer's tensors, such as "exp_avg". Its step count is not among them."""
        states = self.optimizer.state.values()
        return sorted({key for state in states for key, value in state.items() if getattr(value, "ndim", 0)})

    def gather(self, name: str, moment: str | None = None) -> torch.Tensor | None:
        """A whole parameter, or one of its moments if it has that one. All ranks must call it together."""
        held = self._held(name, moment)
        return None if held is None else held.detach()

    def scatter(self, name: str, moment: str | None, whole: torch.Tensor) -> None:
        """The reverse of `gather`. The optimizer must have stepped once, so that its moments exist."""
        held = self._held(name, moment)
        assert held is not None
        held.detach().copy_(whole)

    def _held(self, name: str, moment: str | None) -> torch.Tensor | None:
        parameter = self.parameters[name]
        return parameter if moment is None else self.optimizer.state[parameter].get(moment)

    def set_step_count(self, steps: int) -> None:
        for state in self.optimizer.state.values():
            if "step" in state:
                state["step"] = state["step"] * 0 + steps  # keeps a tensor's type and device

    def not_syncing(self) -> AbstractContextManager[None]:
        """To surround passes whose gradients need not be summed over the ranks yet."""
        return nullcontext()

    def close(self) -> None:
        self.module.accelerate(None)
        self.optimizer.zero_grad()


# Ranks make unequal numbers of forward passes, so a forward pass must not talk to the others (broadcast_buffers).
# Looking for unused parameters also stops DDP from reordering its buckets after the first step, which would change
# the order of its sums, and with it the last bits of a resumed run.
DDP_OPTIONS = {"broadcast_buffers": False, "find_unused_parameters": True, "gradient_as_bucket_view": True}


class DdpEngine(Engine):
    def _wrap(self) -> object:
        # With no unused parameter at all, DDP prints advice on every rank that users could not follow.
        self.module.register_parameter("unused", torch.nn.Parameter(torch.zeros(1)))
        wrapped = super()._wrap()
        assert isinstance(wrapped, DistributedDataParallel), "Accelerate fell back to one process"
        assert wrapped.process_group.size() == self.ranks.count
        return wrapped

    def describe(self) -> str:
        return f"DDP on {self.wrapped.process_group.size()} processes"

    def accumulate(self, batch: MicroBatch, weight: float, scale: float, *, last: bool) -> torch.Tensor:
        with nullcontext() if last else self.not_syncing():
            return super().accumulate(batch, weight, scale, last=last)

    def not_syncing(self) -> AbstractContextManager[None]:
        context: AbstractContextManager[None] = self.accelerator.no_sync(self.wrapped)
        return context

    def clear_gradients(self) -> None:
        self.optimizer.zero_grad(set_to_none=False)  # they are views of DDP's buckets; new ones would double them
