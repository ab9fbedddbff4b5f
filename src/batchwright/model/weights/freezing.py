"""Find the weights that `--freeze` names."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from torch import nn

from batchwright.errors import BatchwrightError


def named_weights(model: nn.Module, patterns: Sequence[str]) -> list[nn.Parameter]:
    """A pattern matches whole parts of a weight's dotted name. A tied weight answers to each of its names."""
    weights = dict(model.named_parameters(remove_duplicate=False))
    found: dict[nn.Parameter, None] = {}
    for pattern in patterns:
        own = [weight for name, weight in weights.items() if fnmatchcase(f".{name}.", f"*.{pattern}.*")]
        if not own:
            names = list(weights)
            raise BatchwrightError(
                f"--freeze names {pattern!r}, and the model has no such weight.",
                f"Give parts of names such as {names[0]} and {names[len(names) // 2]}. Wildcards work: * and [0-5].",
            )
        found |= dict.fromkeys(own)
    return list(found)
