"""Load the model and hand it to the engine that the settings name."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch

from batchwright.errors import BatchwrightError
from batchwright.modeling.cpu.allocator import keep_freed_memory
from batchwright.modeling.loading import Loaded, enable_gradient_checkpointing, load_model
from batchwright.modeling.lora import add_lora
from batchwright.modeling.loss import ModelWithLoss
from batchwright.training.engines.base import Engine
from batchwright.training.engines.ddp import DDP_OPTIONS, DdpEngine
from batchwright.training.hardware import DTYPES, device_kind
from batchwright.training.job import Job, Observer
from batchwright.training.quiet import quietly
from batchwright.training.ranks import Ranks


@contextmanager
def running_engine(job: Job, ranks: Ranks, observer: Observer) -> Iterator[Engine]:
    with _accelerator(job) as accelerator, ExitStack() as undo:
        if job.settings.engine == "deepspeed" and accelerator.device.type == "cpu":
            os.environ.setdefault("DS_ACCELERATOR", "cpu")  # it would look for a GPU by itself
        loaded = _load(job, accelerator.device, undo)
        for notice in loaded.notices:
            observer.notice(notice)
        new_ids = set(map(id, loaded.new_parameters))
        new = {name for name, parameter in loaded.model.named_parameters() if id(parameter) in new_ids}
        module = ModelWithLoss(loaded.model, job.data.recipe.objective).train()
        engine = _engine_class(job.settings.engine)(module, new, job, accelerator, ranks)
        try:
            with keep_freed_memory() if engine.device.type == "cpu" else nullcontext():
                yield engine
        finally:
            engine.close()
            module.eval()  # a loaded model goes back to its owner ready for use


def _engine_class(name: str | None) -> type[Engine]:
    if name == "fsdp":
        from batchwright.training.engines.fsdp import FsdpEngine

        return FsdpEngine
    if name == "deepspeed":
        with quietly():
            from batchwright.training.engines.zero import ZeroEngine

        return ZeroEngine
    return DdpEngine if name == "ddp" else Engine


def _load(job: Job, device: torch.device, undo: ExitStack) -> Loaded:
    settings, recipe = job.settings, job.data.recipe
    torch.manual_seed(settings.seed)  # every rank draws the same new weights
    loaded = load_model(
        job.model,
        job.info,
        recipe.objective,
        labels=recipe.labels,
        dtype=_loading_dtype(job),
        four_bit=settings.four_bit,
        device=torch.device("cpu") if settings.shards_weights else device,
        trust_remote_code=job.trust_remote_code,
    )
    if settings.lora:
        plain, trainable = loaded.model, [p for p in loaded.model.parameters() if p.requires_grad]
        loaded = add_lora(loaded, recipe.objective, settings.lora, token_ids=recipe.template_token_ids)
        if plain is job.model and loaded.model is not plain and not settings.engine:
            undo.callback(_take_adapter_off, loaded.model, trainable)
        for parameter in loaded.model.parameters():
            if parameter.requires_grad:
                parameter.data = parameter.data.float()
    if not any(parameter.requires_grad for parameter in loaded.model.parameters()):
        raise BatchwrightError("Every weight of the model is frozen.", "Set requires_grad on those to train.")
    if settings.gradient_checkpointing:
        enable_gradient_checkpointing(loaded.model)
    return loaded


def _take_adapter_off(adapted: Any, trainable: list[torch.nn.Parameter]) -> None:
    """PEFT puts its layers inside the user's own model, which could then be neither saved nor trained again."""
    adapted.unload()
    for parameter in trainable:
        parameter.requires_grad_(True)


def _loading_dtype(job: Job) -> torch.dtype:
    """Trained weights are fp32, however they were stored. Sharding engines widen them shard by shard."""
    settings = job.settings
    compute = DTYPES[settings.precision]
    if getattr(job.model, "dtype", compute) != compute:  # never round a loaded model of the user's
        return torch.float32
    if settings.lora or settings.engine == "deepspeed":
        return compute
    stored = getattr(job.info.config, "dtype", None)
    has_its_head = job.data.recipe.objective in ("causal", "seq2seq")
    return compute if settings.engine == "fsdp" and stored == compute and has_its_head else torch.float32


@contextmanager
def _accelerator(job: Job) -> Iterator[Any]:
    """A fresh Accelerator. Its state is global and read from the environment, so both are set aside meanwhile."""
    from accelerate import Accelerator, DistributedDataParallelKwargs
    from accelerate.state import AcceleratorState, PartialState

    on_cpu = device_kind(distributed=job.settings.engine is not None) == "cpu"
    environment = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith("ACCELERATE_")}
    states = [(state._shared_state, dict(state._shared_state)) for state in (AcceleratorState, PartialState)]
    for shared, _ in states:
        shared.clear()
    try:
        yield Accelerator(
            cpu=on_cpu,
            log_with=list(job.settings.report_to) or None,
            project_dir=job.folder / "logs",
            kwargs_handlers=[DistributedDataParallelKwargs(**DDP_OPTIONS)],
        )
    finally:
        os.environ.update(environment)
        for shared, before in states:
            shared.clear()
            shared.update(before)
