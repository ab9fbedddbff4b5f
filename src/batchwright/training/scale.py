"""Decide how many processes run, under which engine, and refuse what cannot work."""

import os
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from batchwright.errors import BatchwrightError
from batchwright.options.training import ScaleOptions
from batchwright.training.hardware import gpu_count
from batchwright.training.ranks import Ranks
from batchwright.training.settings import Settings


def options_from_accelerate() -> dict[str, Any]:
    """What `accelerate launch` was asked for, by our names."""
    environment = {
        name.removeprefix("ACCELERATE_"): value for name, value in os.environ.items() if name.startswith("ACCELERATE_")
    }
    options: dict[str, Any] = {}
    if environment.get("MIXED_PRECISION", "no") != "no":
        options["precision"] = environment["MIXED_PRECISION"]
    if environment.get("USE_FSDP", "").lower() == "true":
        options["engine"] = "fsdp"
    if environment.get("USE_DEEPSPEED", "").lower() == "true":
        offload = environment.get("DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE") == "cpu"
        options |= {"engine": "deepspeed", "offload": offload or None}
        for name, key in (("zero_stage", "DEEPSPEED_ZERO_STAGE"), ("deepspeed_config", "DEEPSPEED_CONFIG_FILE")):
            if environment.get(key, "none").lower() != "none":
                options[name] = environment[key]
    return options


def count_processes(asked: int | None, ranks: Ranks) -> int:
    count = ranks.count if ranks.group else asked or max(1, gpu_count())
    if ranks.group and asked not in (None, ranks.count):
        raise BatchwrightError(
            f"--processes is {asked}, but the launcher started {ranks.count}.", "Leave --processes out."
        )
    if 0 < gpu_count() < (local := ranks.local_count if ranks.group else count):
        raise BatchwrightError(
            f"There are {local} processes on this machine, but only {gpu_count()} visible GPUs.",
            f"Start at most {gpu_count()}.",
        )
    return count


def choose_engine(options: ScaleOptions, ranks: Ranks) -> ScaleOptions:
    """The options with `processes`, `engine` and `zero_stage` decided. No engine means one plain process."""
    processes, engine = count_processes(options.processes, ranks), options.engine
    if options.zero_stage or options.offload or options.deepspeed_config:
        if engine not in (None, "deepspeed"):
            raise BatchwrightError(
                f"--zero-stage, --offload and --deepspeed-config do nothing with --engine {engine}.",
                "Drop them, or use --engine deepspeed.",
            )
        engine = "deepspeed"
    if engine == "deepspeed" and find_spec("deepspeed") is None:
        raise BatchwrightError("DeepSpeed is not installed.", "Run: pip install deepspeed ninja")
    if engine is None and (processes > 1 or ranks.group):
        engine = "ddp"
    stage = (options.zero_stage or 2) if engine == "deepspeed" else None
    return replace(options, processes=processes, engine=engine, zero_stage=stage)


def refuse_what_cannot_shard(settings: Settings, config: Any) -> None:
    if settings.engine not in ("fsdp", "deepspeed"):
        return
    dropping = [name for name, value in config.to_dict().items() if name.endswith("layerdrop") and value]
    obstacles = {
        "Adafactor needs each matrix whole": settings.optimizer == "adafactor",
        "4-bit weights are packed": settings.four_bit,
        f"The model's {' and '.join(dropping)} would make processes skip different layers": bool(dropping),
    }
    for obstacle, present in obstacles.items():
        if present:
            raise BatchwrightError(f"{obstacle}, so --engine {settings.engine} cannot be used.", "Use --engine ddp.")
