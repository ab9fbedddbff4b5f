"""Read options from a YAML file, and lay the command line's over them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from batchwright.errors import BatchwrightError

# Giving one of a pair sets aside the file's value for the other, which would override or contradict it.
_RIVALS = [("epochs", "max_steps"), ("resume", "overwrite"), ("eval_data", "eval_fraction")]


def with_config_file(given: Mapping[str, Any]) -> dict[str, Any]:
    """The options that were given (not None), over those of the file that `config` names."""
    given = {name: value for name, value in given.items() if value is not None}
    if "config" not in given:
        return given
    from_file = _read(Path(str(given.pop("config"))))
    for pair in _RIVALS:
        if any(given.get(name, False) is not False for name in pair):
            from_file = {name: value for name, value in from_file.items() if name not in pair}
    return from_file | given


def _read(path: Path) -> dict[str, Any]:
    import yaml

    try:
        content = yaml.safe_load(path.read_bytes())
    except OSError as error:
        raise BatchwrightError(f"Cannot read {path}: {error.strerror}.", "Give --config a YAML file.") from error
    except yaml.YAMLError as error:
        raise BatchwrightError(
            f"{path} is not valid YAML: {error}", "Write one `name: value` a line, and put templates in quotes."
        ) from error
    if not isinstance(content, dict | None):
        raise BatchwrightError(f"{path} does not map options to values.", "Write one `name: value` a line.")
    values = {str(name).replace("-", "_"): value for name, value in (content or {}).items() if value is not None}
    if "config" in values:
        raise BatchwrightError(f"{path} names another config file.", "Put all the options in one file.")
    return values
