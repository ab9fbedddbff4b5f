"""What the user asked `train` for: options from every source, checked, and the command that says the same."""

import dataclasses
import os
import re
import shlex
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from batchwright.errors import BatchwrightError
from batchwright.model.hardware import gpu_count
from batchwright.options import (
    DataOptions,
    OutputOptions,
    ResultOptions,
    ScaleOptions,
    TrainingOptions,
    build,
    flag,
    refuse_unknown,
    with_config_file,
)
from batchwright.training.engines import zero_config
from batchwright.training.ranks import Ranks
from batchwright.training.run import Settings

GROUPS = (DataOptions, OutputOptions, TrainingOptions, ScaleOptions, ResultOptions)


@dataclass(frozen=True, kw_only=True)
class Request:
    model: Any
    data: Any
    given: dict[str, Any]
    """The options that the call and its config file name."""
    data_options: DataOptions
    output: OutputOptions
    training: TrainingOptions
    scale: ScaleOptions
    results: ResultOptions
    deepspeed_config: dict[str, Any] | None

    @property
    def folder(self) -> Path:
        if self.output.output_dir:
            return Path(self.output.output_dir).expanduser()
        names = [Path(name).name for name in (_name(self.model), _name(self.data)) if name]
        if _name(self.data):
            names[-1] = names[-1].partition(".")[0]
        return Path("runs") / (re.sub(r"[^\w.]+", "-", "-".join(names)).strip("-.") or "model")

    @property
    def data_name(self) -> str | None:
        return _name(self.data)

    def stored_data_options(self) -> dict[str, Any]:
        """By their public names, which never change."""
        options = {field.name: getattr(self.data_options, field.name) for field in dataclasses.fields(DataOptions)}
        return options | {"input": list(options["input"]), "eval_data": _name(options["eval_data"])}

    def command(self, *, resume: bool = False) -> str:
        """A shell command, or a Python call where the model or the rows were objects in memory."""
        options = {name: value for name, value in self.given.items() if name not in ("overwrite", "resume")}
        options |= {"output_dir": str(self.folder)} | ({"resume": True} if resume else {})
        objects = [self.model, self.data, options.get("eval_data", "")]
        if not all(isinstance(value, str | os.PathLike) for value in objects):
            arguments = [_literal("model", self.model), _literal("data", self.data)]
            arguments += [f"{name}={_literal(name, value)}" for name, value in options.items()]
            return f"batchwright.train({', '.join(arguments)})"
        words = ["batchwright", "train", str(self.model), str(self.data)]
        words += [word for name, value in options.items() for word in _flag_words(name, value)]
        return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def read_request(model: Any, data: Any, options: Mapping[str, Any], ranks: Ranks) -> Request:
    """The call wins over its config file, that over a DeepSpeed config, and that over `accelerate launch`."""
    given = with_config_file({"model": model, "data": data, **options})
    model, data = given.pop("model", None), given.pop("data", None)
    refuse_unknown(given, GROUPS)
    if model is None or data is None:
        raise BatchwrightError(
            f"There is no {'MODEL' if model is None else 'DATA'} to train with.",
            "Run: batchwright train MODEL DATA, or give `model:` and `data:` in the --config file.",
        )
    launched = options_from_accelerate()
    scale = build(ScaleOptions, launched | given)
    config = zero_config.read_config(scale.deepspeed_config) if scale.deepspeed_config else None
    fixed = zero_config.options_in(config, count_processes(scale.processes, ranks)) if config else {}
    values = (
        launched | fixed | {name: value for name, value in given.items() if (name, str(value)) != ("precision", "auto")}
    )
    output = build(OutputOptions, values)
    refuse_missing_trackers(output.report_to)
    return Request(
        model=model,
        data=data,
        given=given,
        data_options=build(DataOptions, values),
        output=output,
        training=build(TrainingOptions, values),
        scale=choose_engine(build(ScaleOptions, values), ranks),
        results=build(ResultOptions, values),
        deepspeed_config=config,
    )


def _name(source: Any) -> str | None:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else None


def _literal(name: str, value: Any) -> str:
    if name in ("model", "data", "eval_data"):
        return repr(_name(value)) if _name(value) else name
    return repr(_name(value) or value)


def _flag_words(name: str, value: Any) -> list[str]:
    if value is False:
        on_by_default = any(f.name == name and f.default is True for g in GROUPS for f in dataclasses.fields(g))
        return [flag(f"no_{name}")] if on_by_default else []
    if value is True:
        return [flag(name)]
    items = value if isinstance(value, list | tuple) else [value]
    return [word for item in items for word in (flag(name), str(item).replace("\n", "\\n"))]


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


def refuse_missing_trackers(names: tuple[str, ...]) -> None:
    """Accelerate would leave one out in silence."""
    from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers

    for name in names:
        if name not in LOGGER_TYPE_TO_CLASS:
            raise BatchwrightError(f"There is no tracker {name!r}.", f"Give one of: {', '.join(LOGGER_TYPE_TO_CLASS)}.")
        if name not in map(str, get_available_trackers()):
            raise BatchwrightError(f"--report-to needs {name}, which is not installed.", f"Run: pip install {name}")
