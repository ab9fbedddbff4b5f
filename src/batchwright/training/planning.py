"""From options, a model's config, its data and this machine to a run's settings. No weights are read."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from batchwright.batching.savings import economical_micro_batch
from batchwright.batching.steps import Steps
from batchwright.errors import require
from batchwright.model_info import ModelInfo
from batchwright.modeling.size import measure
from batchwright.options.training import RunOptions
from batchwright.training import defaults, hardware
from batchwright.training.adapters import adapter_rank
from batchwright.training.job import Data
from batchwright.training.memory import MOST_MICRO_BATCH_TOKENS, Budget
from batchwright.training.ranks import Ranks
from batchwright.training.scale import refuse_what_cannot_shard
from batchwright.training.settings import Settings


@dataclass(frozen=True)
class Plan:
    settings: Settings
    budget: Budget

    @property
    def memory(self) -> float:
        return self.budget.needed(self.settings, self.budget.largest_pass(self.settings))


def plan_run(
    model: Any,
    info: ModelInfo,
    data: Data,
    options: RunOptions,
    ranks: Ranks,
    *,
    seed: int,
    trust_remote_code: bool,
) -> Plan:
    """The scale options have been through `choose_engine`."""
    training, scale, output = options
    assert scale.processes is not None
    training = replace(training, lora=training.lora or adapter_rank(model))
    if training.lora:
        require("peft", package="peft", purpose="--lora")
    size = measure(info, data.recipe.objective, data.recipe.labels, trust_remote_code=trust_remote_code)
    machine = hardware.detect(distributed=scale.engine is not None)
    workload = defaults.Workload(
        generates=data.recipe.objective in ("causal", "seq2seq"),
        parameters=size.parameters,
        rows=len(data.train),
        tokens=data.train.tokens,
        eval_tokens=data.eval.tokens if data.eval else 0,
    )
    settings = Settings(
        **defaults.derive(training, workload),
        seed=seed,
        precision=hardware.choose_precision(training.precision, machine, info.config),
        layout=scale.layout,
        micro_batch_tokens=scale.micro_batch_tokens or 0,
        gradient_checkpointing=bool(scale.gradient_checkpointing),
        processes=scale.processes,
        engine=scale.engine,
        zero_stage=scale.zero_stage,
        offload=bool(scale.offload),
        save_every=output.save_every,
        keep_checkpoints=output.keep_checkpoints,
        report_to=output.report_to,
    )
    refuse_what_cannot_shard(settings, info.config)
    budget = Budget(
        size=size,
        hardware=machine,
        local_processes=ranks.local_count if ranks.group else scale.processes,
        longest=data.train.longest,
        loaded_bytes=0 if settings.engine else _bytes_on(machine.device, model),
    )
    tokens = scale.micro_batch_tokens or _micro_batch_tokens(budget, settings, data)
    return Plan(replace(settings, micro_batch_tokens=tokens), budget)


def _micro_batch_tokens(budget: Budget, settings: Settings, data: Data) -> int:
    """What memory allows. A CPU is about as fast with half of that, unless it splits a long common prefix."""
    tokens = budget.micro_batch_tokens(settings)
    if budget.hardware.device != "cpu" or tokens < MOST_MICRO_BATCH_TOKENS["cpu"]:
        return tokens
    first_step = data.train.examples(Steps(len(data.train), settings.batch_size, settings.seed).rows_of(1))
    return economical_micro_batch(first_step, data.recipe.objective, tokens)


def _bytes_on(device: str, model: Any) -> int:
    parameters = () if isinstance(model, str | Path) else model.parameters()
    return sum(parameter.nbytes for parameter in parameters if parameter.device.type == device)
