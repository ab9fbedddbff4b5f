"""Read the file that `--config` names, and lay the options of the call over it."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import yaml

from batchwright.errors import BatchwrightError
from batchwright.training.configs import axolotl, llama_factory
from batchwright.training.configs.translation import Translation
from batchwright.writing import expand_home

# Giving one of a pair sets aside the file's value for the other, which would override or contradict it.
_RIVALS = [
    ("epochs", "max_steps"),
    ("resume", "overwrite"),
    ("eval_data", "eval_fraction"),
    ("batch_size", "step_tokens"),
]
_LARGEST_CONFIG = 200_000


def with_config_file(
    given: Mapping[str, object], count_processes: Callable[[], int]
) -> tuple[dict[str, object], list[str]]:
    """Give the options that were given (not None) over those of the file that `config` names, and notices."""
    given = {name: value for name, value in given.items() if value is not None}
    if "config" not in given:
        return given, []
    path = Path(expand_home(str(given.pop("config"))))
    from_file = _read(path)
    notices = []
    for trainer in (axolotl, llama_factory):
        if trainer.MODEL_KEY in from_file:
            translation = Translation(from_file, given, count_processes())
            trainer.translate(translation, str(path))
            from_file = _as_if_written(translation.options)
            notices = list(dict.fromkeys(translation.notices))
    for pair in _RIVALS:
        if any(given.get(name, False) is not False for name in pair):
            from_file = {name: value for name, value in from_file.items() if name not in pair}
    return from_file | given, notices


def _as_if_written(options: Mapping[str, object]) -> dict[str, object]:
    """So that the run's stored command reads as one that a person typed."""
    written: dict[str, object] = {}
    for name, value in options.items():
        if name == "data" and isinstance(value, list) and len(value) == 1:
            written[name] = value[0]
        elif isinstance(value, float) and value.is_integer():
            written[name] = int(value)
        elif value is not None and value is not False and not (name == "epochs" and "max_steps" in options):
            written[name] = value
    return written


def _expanded_size(node: Any, sizes: dict[int, int]) -> int:
    """Characters in a YAML node, where an alias counts as all that it stands for."""
    if node is None or isinstance(node.value, str):
        return 1 + len(node.value if node else "")
    if id(node) not in sizes:
        children = [child for item in node.value for child in (item if isinstance(item, tuple) else [item])]
        sizes[id(node)] = 1 + sum(_expanded_size(child, sizes) for child in children)
    return sizes[id(node)]


def _read(path: Path) -> dict[str, object]:
    try:
        with path.open("rb") as file:
            text = file.read(_LARGEST_CONFIG + 1)
        if len(text) > _LARGEST_CONFIG or _expanded_size(yaml.compose(text, yaml.SafeLoader), {}) > _LARGEST_CONFIG:
            cause = f"{path} is too large for a config, by itself or with its aliases written out."
            raise BatchwrightError(cause, "Write one `name: value` a line, and keep rows in a file of their own.")
        content = yaml.safe_load(text)
    except OSError as error:
        raise BatchwrightError(f"Cannot read {path}: {error.strerror}.", "Give --config a YAML file.") from error
    except RecursionError as error:
        raise BatchwrightError(f"{path} is nested too deeply.", "Write one `name: value` a line.") from error
    except (yaml.YAMLError, ValueError) as error:  # the second for what looks like a date and is none
        raise BatchwrightError(
            f"{path} is not valid YAML: {error}",
            "Write one `name: value` a line, and put templates and dates in quotes.",
        ) from error
    if not isinstance(content, dict | None):
        raise BatchwrightError(f"{path} does not map options to values.", "Write one `name: value` a line.")
    values = {str(name).replace("-", "_"): value for name, value in (content or {}).items() if value is not None}
    if "config" in values:
        raise BatchwrightError(f"{path} names another config file.", "Put all the options in one file.")
    return values
