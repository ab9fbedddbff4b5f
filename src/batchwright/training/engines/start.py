"""Load the model and hand it to the engine that the settings name."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch

from batchwright.errors import BatchwrightError
from batchwright.model import upstream
from batchwright.model.cpu.allocator import keep_freed_memory
from batchwright.model.hardware import DTYPES, device_kind
from batchwright.model.loading import Loaded, enable_gradient_checkpointing, quietly
from batchwright.model.lora import add_lora
from batchwright.model.loss import ModelWithLoss
from batchwright.training.engines.base import DDP_OPTIONS, DdpEngine, Engine
from batchwright.training.ranks import Ranks
from batchwright.training.run import Observer, Run


@contextmanager
def running_engine(run: Run, ranks: Ranks, observer: Observer) -> Iterator[Engine]:
    with _accelerator(run) as accelerator, ExitStack() as undo:
        if run.settings.engine == "deepspeed" and accelerator.device.type == "cpu":
            os.environ.setdefault("DS_ACCELERATOR", "cpu")  # it would look for a GPU by itself
        loaded = _load(run, accelerator.device, undo)
        for notice in loaded.notices:
            observer.notice(notice)
        new_ids = set(map(id, loaded.new_parameters))
        new = {name for name, parameter in loaded.model.named_parameters() if id(parameter) in new_ids}
        module = ModelWithLoss(loaded.model, run.recipe.objective).train()
        engine = _engine_class(run.settings.engine)(module, new, run, accelerator, ranks)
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


def _load(run: Run, device: torch.device, undo: ExitStack) -> Loaded:
    settings, recipe = run.settings, run.recipe
    torch.manual_seed(settings.seed)  # every rank draws the same new weights
    loaded = run.source.load(
        recipe.objective,
        recipe.labels,
        dtype=_loading_dtype(run),
        four_bit=settings.four_bit,
        device=torch.device("cpu") if settings.shards_weights else device,
    )
    if settings.lora:
        plain, trainable = loaded.model, [p for p in loaded.model.parameters() if p.requires_grad]
        loaded = add_lora(loaded, recipe.objective, settings.lora, token_ids=recipe.template_token_ids)
        if plain is run.source.loaded and loaded.model is not plain and not settings.engine:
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


def _loading_dtype(run: Run) -> torch.dtype:
    """Trained weights are fp32, however they were stored. Sharding engines widen them shard by shard."""
    settings = run.settings
    compute = DTYPES[settings.precision]
    if getattr(run.source.loaded, "dtype", compute) != compute:  # never round a loaded model of the user's
        return torch.float32
    if settings.lora or settings.engine == "deepspeed":
        return compute
    stored = getattr(run.source.config, "dtype", None)
    has_its_head = run.recipe.objective.generates
    return compute if settings.engine == "fsdp" and stored == compute and has_its_head else torch.float32


@contextmanager
def _accelerator(run: Run) -> Iterator[Any]:
    """A fresh Accelerator. Its state is global and read from the environment, so both are set aside meanwhile."""
    from accelerate import Accelerator, DistributedDataParallelKwargs

    on_cpu = device_kind(distributed=run.settings.engine is not None) == "cpu"
    environment = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith("ACCELERATE_")}
    states = [(shared, dict(shared)) for shared in upstream.accelerate_states()]
    for shared, _ in states:
        shared.clear()
    try:
        yield Accelerator(
            cpu=on_cpu,
            log_with=list(run.settings.report_to) or None,
            project_dir=run.folder.path / "logs",
            kwargs_handlers=[DistributedDataParallelKwargs(**DDP_OPTIONS)],
        )
    finally:
        os.environ.update(environment)
        for shared, before in states:
            shared.clear()
            shared.update(before)
