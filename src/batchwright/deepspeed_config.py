"""Judge a DeepSpeed config against a run's settings, without starting DeepSpeed.

A fatal conflict stops the run. Any other is a setting that silently does nothing, or something else than it says.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

AUTO = "auto"
_BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")


@dataclass(frozen=True, kw_only=True)
class ExpectedSettings:
    """What the run asks for outside the config. None means unknown, and is compared with nothing."""

    processes: int | None = None
    micro_batch_size: int | None = None
    accumulation_steps: int | None = None
    fp16: bool | None = None
    bf16: bool | None = None
    max_grad_norm: float | None = None
    learning_rate: float | None = None
    betas: tuple[float, float] | None = None
    epsilon: float | None = None
    weight_decay: float | None = None
    warmup_steps: int | None = None
    total_steps: int | None = None
    zero_stage: int | None = None
    fills_auto: bool = True
    """False where the config goes straight to `deepspeed.initialize`, which does not know "auto"."""


@dataclass(frozen=True)
class Conflict:
    key: str
    """Dotted, such as `zero_optimization.offload_param`."""
    message: str
    fix: str
    fatal: bool


def find_conflicts(config: dict[str, object], settings: ExpectedSettings) -> list[Conflict]:
    """Every conflict, the fatal ones first. `config` is as the user wrote it, "auto" values included."""
    judges = (_mismatches, _batch_arithmetic, _precision, _zero, _offload, _clipping, _unfilled)
    conflicts: dict[str, Conflict] = {}
    for judge in judges:
        for conflict in judge(config, settings):
            conflicts.setdefault(conflict.key, conflict)
    return sorted(conflicts.values(), key=lambda conflict: not conflict.fatal)


def value_at(config: dict[str, object], key: str) -> object:
    """The value under a dotted key; None where it is absent."""
    node: object = config
    for part in key.split("."):
        node = node.get(part) if isinstance(node, dict) else None
    return node


def _fixed(config: dict[str, object], key: str) -> Any:
    value = value_at(config, key)
    return None if value == AUTO else value


def _entry(key: str, value: str) -> str:
    *parents, last = key.split(".")
    text = f'"{last}": {value}'
    for parent in reversed(parents):
        text = f'"{parent}": {{{text}}}'
    return text


def _mismatches(config: dict[str, object], settings: ExpectedSettings) -> Iterator[Conflict]:
    expected = {
        "train_micro_batch_size_per_gpu": ("batch size per device", settings.micro_batch_size),
        "gradient_accumulation_steps": ("number of accumulation steps", settings.accumulation_steps),
        "gradient_clipping": ("maximum gradient norm", settings.max_grad_norm),
        "fp16.enabled": ("fp16 setting", settings.fp16),
        "bf16.enabled": ("bf16 setting", settings.bf16),
        "optimizer.params.lr": ("learning rate", settings.learning_rate),
        "optimizer.params.betas": ("pair of Adam betas", settings.betas and list(settings.betas)),
        "optimizer.params.eps": ("Adam epsilon", settings.epsilon),
        "optimizer.params.weight_decay": ("weight decay", settings.weight_decay),
        "scheduler.params.warmup_max_lr": ("learning rate", settings.learning_rate),
        "scheduler.params.warmup_num_steps": ("number of warm-up steps", settings.warmup_steps),
        "scheduler.params.total_num_steps": ("number of steps", settings.total_steps),
        "zero_optimization.stage": ("ZeRO stage", settings.zero_stage),
    }
    for key, (name, wanted) in expected.items():
        value = _fixed(config, key)
        value = list(value) if isinstance(value, tuple) else value
        if value is not None and wanted is not None and value != wanted:
            message = f"The DeepSpeed config sets {key} to {value}, but the run's {name} is {wanted}."
            yield Conflict(key, message, _entry(key, f'"{AUTO}"'), fatal=True)


def _batch_arithmetic(config: dict[str, Any], settings: ExpectedSettings) -> Iterator[Conflict]:
    """DeepSpeed demands: train_batch_size = micro-batch x accumulation steps x processes."""
    values = {key: _fixed(config, key) for key in _BATCH_KEYS}
    malformed = [key for key, value in values.items() if value is not None and (type(value) is not int or value < 1)]
    for key in malformed:
        message = f"{key} is {values[key]!r}, which is not a whole number above 0."
        yield Conflict(key, message, _entry(key, f'"{AUTO}"'), fatal=True)
    total, micro, steps = values.values()
    if malformed or total is None:
        return
    factors = {
        "per device": settings.micro_batch_size or micro,
        "accumulation step(s)": settings.accumulation_steps or steps,
        "process(es)": settings.processes,
    }
    product = 1
    for factor in factors.values():
        product *= factor or 1
    if total != product if all(factors.values()) else total % product:
        sums = " x ".join(f"{factor} {name}" for name, factor in factors.items() if factor)
        relation = "but the run gives" if all(factors.values()) else "which is not a multiple of"
        message = f"The DeepSpeed config fixes train_batch_size at {total}, {relation} {sums} = {product}."
        yield Conflict("train_batch_size", message, _entry("train_batch_size", f'"{AUTO}"'), fatal=True)


def _precision(config: dict[str, object], settings: ExpectedSettings) -> Iterator[Conflict]:
    def enabled(name: str, asked: bool | None) -> bool:
        value = value_at(config, f"{name}.enabled")
        return bool(asked) if value in (AUTO, None) else bool(value)

    fp16 = enabled("fp16", settings.fp16)
    bf16 = enabled("bf16", settings.bf16)
    if fp16 and bf16:
        fix = f'"fp16": {{"enabled": "{AUTO}"}}, "bf16": {{"enabled": "{AUTO}"}}'
        yield Conflict("bf16", "fp16 and bf16 are both enabled; DeepSpeed accepts one.", fix, fatal=True)
    if _fixed(config, "amp.enabled") and (fp16 or _stage(config, settings)):
        yield Conflict("amp", "Apex AMP works with neither fp16 nor ZeRO.", 'Remove "amp".', fatal=True)


def _stage(config: dict[str, object], settings: ExpectedSettings) -> object:
    stage = value_at(config, "zero_optimization.stage")
    return settings.zero_stage if stage == AUTO else stage or 0


def _zero(config: dict[str, object], settings: ExpectedSettings) -> Iterator[Conflict]:
    stage = _stage(config, settings)
    if stage not in (None, 0, 1, 2, 3):
        key = "zero_optimization.stage"
        yield Conflict(key, f"The ZeRO stage is {stage!r}; it must be 0, 1, 2 or 3.", _entry(key, "2"), fatal=True)


def _offload(config: dict[str, object], settings: ExpectedSettings) -> Iterator[Conflict]:
    stage = _stage(config, settings)
    for name, first_stage in (("offload_param", 3), ("offload_optimizer", 1)):
        key = f"zero_optimization.{name}"
        device = _fixed(config, f"{key}.device")
        if device in (None, "none"):
            continue
        needed = 3 if device == "nvme" else first_stage
        if device not in ("cpu", "nvme"):
            message = f'{name} names the device {device!r}; DeepSpeed knows "cpu", "nvme" and "none".'
            yield Conflict(key, message, _entry(f"{key}.device", '"cpu"'), fatal=True)
        elif isinstance(stage, int) and stage < needed:
            message = f"{name} to {device} does nothing under ZeRO stage {stage}: it needs stage {needed}."
            yield Conflict(key, message, f'Remove "{name}", or set "stage": {needed}.', fatal=False)
        elif device == "nvme" and not value_at(config, f"{key}.nvme_path"):
            yield Conflict(key, f"{name} to nvme has no nvme_path.", _entry(f"{key}.nvme_path", '"..."'), fatal=True)


def _clipping(config: dict[str, object], settings: ExpectedSettings) -> Iterator[Conflict]:
    """With no key, DeepSpeed uses a default of its own, which is 1.0 today and was 0 in older releases."""
    if "gradient_clipping" not in config and settings.max_grad_norm not in (None, 1.0):
        message = (
            f"The run's maximum gradient norm is {settings.max_grad_norm}, but the DeepSpeed config has no "
            "gradient_clipping, so DeepSpeed uses its own default."
        )
        yield Conflict("gradient_clipping", message, _entry("gradient_clipping", f'"{AUTO}"'), fatal=False)


def _unfilled(config: dict[str, object], settings: ExpectedSettings, prefix: str = "") -> Iterator[Conflict]:
    if settings.fills_auto:
        return
    for name, value in config.items():
        if isinstance(value, dict):
            yield from _unfilled(value, settings, f"{prefix}{name}.")
        elif value == AUTO:
            message = f'{prefix}{name} is "auto", which only Trainer and Accelerate fill in; DeepSpeed does not.'
            yield Conflict(prefix + name, message, f"Give {prefix}{name} a value.", fatal=True)
