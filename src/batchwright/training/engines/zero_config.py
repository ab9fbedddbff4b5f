"""Write DeepSpeed's config from our settings, over a user's own where there is one.

A user's config supplies the options that were left out, is judged against the rest, and keeps every key that we have
no setting for (bucket sizes, NVMe paths). Its optimizer, schedule and batch arithmetic are carried out by our loop.
"""

import json
from pathlib import Path
from typing import Any

from batchwright.deepspeed_config import AUTO, ExpectedSettings, find_conflicts, value_at
from batchwright.errors import BatchwrightError
from batchwright.training.optimizer import ADAM_EPSILON, adam_betas
from batchwright.training.run import Settings

_OPTIMIZERS = {"adam": "adamw", "adamw": "adamw"}
_SCHEDULES = {"warmuplr": "constant", "warmupdecaylr": "linear", "warmupcosinelr": "cosine"}
_DONE_BY_THE_LOOP = ("optimizer", "scheduler", "train_batch_size", "torch_autocast")


def read_config(name: str) -> dict[str, object]:
    try:
        config = json.loads(Path(name).read_bytes())
    except (OSError, ValueError) as error:
        raise BatchwrightError(f"Cannot read {name}: {error}", "Give --deepspeed-config a JSON file.") from error
    if not isinstance(config, dict):
        raise BatchwrightError(f"{name} is not a JSON object.", "Give --deepspeed-config a DeepSpeed config.")
    _refuse_fatal(config, ExpectedSettings())
    if not value_at(config, "zero_optimization.stage"):
        raise BatchwrightError(f"{name} sets no ZeRO stage.", 'Set "stage" to 1, 2 or 3, or use --engine ddp.')
    return config


def options_in(config: dict[str, Any], processes: int) -> dict[str, Any]:
    """The options that the config fixes, by our names."""
    fixed = _without_auto(config)
    micro_batch = fixed.get("train_micro_batch_size_per_gpu", 0) * fixed.get("gradient_accumulation_steps", 1)
    options = {
        "zero_stage": value_at(fixed, "zero_optimization.stage"),
        "offload": value_at(fixed, "zero_optimization.offload_optimizer.device") in ("cpu", "nvme") or None,
        "precision": next((name for name in ("bf16", "fp16") if value_at(fixed, f"{name}.enabled")), None),
        "max_grad_norm": fixed.get("gradient_clipping"),
        "batch_size": fixed.get("train_batch_size") or micro_batch * processes or None,
        "optimizer": _named(fixed, "optimizer", _OPTIMIZERS),
        "learning_rate": value_at(fixed, "optimizer.params.lr") or value_at(fixed, "scheduler.params.warmup_max_lr"),
        "adam_betas": value_at(fixed, "optimizer.params.betas"),
        "weight_decay": value_at(fixed, "optimizer.params.weight_decay"),
        "schedule": _named(fixed, "scheduler", _SCHEDULES),
        "warmup": value_at(fixed, "scheduler.params.warmup_num_steps"),
        "max_steps": value_at(fixed, "scheduler.params.total_num_steps"),
    }
    if options["precision"] is None and value_at(fixed, "bf16.enabled") is False:
        options["precision"] = "fp32"
    return {name: value for name, value in options.items() if value is not None}


def _named(config: dict[str, object], section: str, known: dict[str, str]) -> str | None:
    kind = value_at(config, f"{section}.type")
    if kind is not None and str(kind).lower() not in known:
        raise BatchwrightError(
            f"The DeepSpeed config asks for the {section} {kind!r}, which is not offered here.",
            f'Remove "{section}" from it, and use --optimizer and --schedule.',
        )
    return known.get(str(kind).lower())


def judge(config: dict[str, object], settings: Settings) -> list[str]:
    """Refuse a config that contradicts the settings; give a notice for each key that does nothing."""
    run = ExpectedSettings(
        processes=settings.processes,
        fp16=settings.precision == "fp16",
        bf16=settings.precision == "bf16",
        max_grad_norm=settings.max_grad_norm,
        learning_rate=settings.learning_rate,
        betas=adam_betas(settings),
        epsilon=ADAM_EPSILON,
        weight_decay=settings.weight_decay,
        warmup_steps=settings.warmup,
        total_steps=settings.max_steps,
        zero_stage=settings.zero_stage,
    )
    notices = _refuse_fatal({"gradient_clipping": AUTO} | config, run)
    fixed = options_in(config, settings.processes)
    for name in ("batch_size", "optimizer", "schedule", "offload"):
        ours = getattr(settings, name)
        if fixed.get(name, ours) != ours:
            raise BatchwrightError(
                f"The DeepSpeed config makes the {name.replace('_', ' ')} {fixed[name]}, but the run's is {ours}.",
                'Set its value in the config to "auto", or remove it there.',
            )
    return notices


def _refuse_fatal(config: dict[str, object], run: ExpectedSettings) -> list[str]:
    conflicts = find_conflicts(config, run)
    if fatal := [conflict for conflict in conflicts if conflict.fatal]:
        raise BatchwrightError(
            "\n".join(conflict.message for conflict in fatal),
            "In the config: " + "; ".join(conflict.fix for conflict in fatal),
        )
    return [f"{conflict.message} {conflict.fix}" for conflict in conflicts]


def build_config(settings: Settings, user_config: dict[str, Any] | None, hidden_size: int) -> dict[str, Any]:
    config = {key: value for key, value in _without_auto(user_config or {}).items() if key not in _DONE_BY_THE_LOOP}
    zero = config.get("zero_optimization", {}) | {"stage": settings.zero_stage}
    if settings.zero_stage == 3:  # norms and biases stay whole on every rank; every matrix is sharded
        zero.setdefault("stage3_param_persistence_threshold", 10 * hidden_size)
    if settings.offload and value_at(zero, "offload_optimizer.device") not in ("cpu", "nvme"):
        zero["offload_optimizer"] = {"device": "cpu"}
        if settings.zero_stage == 3:
            zero.setdefault("offload_param", {"device": "cpu"})
    return config | {
        "zero_optimization": zero,
        # The loop weighs each micro-batch itself and says when a step ends.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": settings.max_grad_norm,  # left out, it would be 1
        "bf16": {"enabled": settings.precision == "bf16"},
        "fp16": {"enabled": settings.precision == "fp16", "loss_scale": 1},  # the loop sets the scale
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,  # torch's fused AdamW needs no compiler
    }


def _without_auto(config: dict[str, object]) -> dict[str, Any]:
    return {
        key: _without_auto(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if value != AUTO
    }
