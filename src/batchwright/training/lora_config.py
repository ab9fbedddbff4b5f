"""A PEFT `LoraConfig`, from `lora=` or the `AdapterOptions`, as options and plain values that a run can store."""

import dataclasses
from typing import Any

from batchwright.errors import BatchwrightError
from batchwright.options import AdapterOptions, build

# The run decides these, or they only describe a saved adapter.
_OURS = (
    "task_type",
    "peft_type",
    "peft_version",
    "auto_mapping",
    "base_model_name_or_path",
    "revision",
    "inference_mode",
    "fan_in_fan_out",
    "runtime_config",
)
_OPTIONS = {"r": "lora", "lora_alpha": "lora_alpha", "lora_dropout": "lora_dropout"}
ADAPTER_OPTIONS = {"use_dora": "dora", "use_rslora": "rslora", "modules_to_save": "modules_to_save"}
"""By PEFT's names, under which a run stores them."""


def unpack_lora_config(given: dict[str, object]) -> tuple[dict[str, object], dict[str, object] | None]:
    """The options with the config's values among them, and those of its arguments that have no option."""
    config = given.get("lora")
    if not (dataclasses.is_dataclass(config) and getattr(config, "peft_type", None) == "LORA"):
        return given, _as_peft_arguments(build(AdapterOptions, given)) or None
    if twice := [name for name in given if name.startswith("lora_") or name in ADAPTER_OPTIONS.values()]:
        raise BatchwrightError(f"{twice[0]} is given beside a LoraConfig.", "Set it in the config.")
    values, usual = (_plain_values(each) for each in (config, type(config)()))  # type: ignore[misc]
    options = {option: values.pop(name) for name, option in _OPTIONS.items()}
    more = {name: value for name, value in values.items() if value != usual[name] or name == "target_modules"}
    targets = more["target_modules"]
    if isinstance(targets, list) or targets == "all-linear":
        options["lora_targets"] = more.pop("target_modules")
    _refuse_what_cannot_be_stored(more)
    return given | options, more or None


def _as_peft_arguments(options: AdapterOptions) -> dict[str, object]:
    values = {argument: getattr(options, name) for argument, name in ADAPTER_OPTIONS.items()}
    return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items() if value}


def _plain_values(config: Any) -> dict[str, object]:
    values = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
    kept = {name: value for name, value in values.items() if name not in _OURS}
    return {name: sorted(value) if isinstance(value, set) else value for name, value in kept.items()}


def _refuse_what_cannot_be_stored(more: dict[str, object]) -> None:
    if more.get("init_lora_weights", True) not in (True, False, "gaussian", "orthogonal"):
        raise BatchwrightError(
            f"init_lora_weights={more['init_lora_weights']!r} changes the frozen weights, or needs data to start from.",
            "Make the adapter with peft.get_peft_model, and pass that as the model.",
        )
    for name, value in more.items():
        if not isinstance(value, str | int | float | list | dict | None) or (
            name == "trainable_token_indices" and not isinstance(value, list)
        ):
            raise BatchwrightError(
                f"The LoraConfig's {name} cannot be stored with a run.",
                "Make the adapter with peft.get_peft_model, and pass that as the model.",
            )
