"""The rules' names, explanations and examples, read from catalogue.toml. Its order is the order of a report."""

import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib import resources


@dataclass(frozen=True, kw_only=True)
class Rule:
    name: str
    summary: str
    explanation: str
    setting: str
    """The kind of model and data that the example assumes."""
    example: str
    """Lines that start with "- " belong to the bad example only, those with "+ " to the good one."""
    processes: int = 1
    stops_a_batch: bool = False
    """The fault can be the cause of a crash in the forward or backward pass."""
    errors: Sequence[str] = ()
    """Patterns of error texts that have this cause."""
    hints: Sequence[str] = ()
    """Patterns of error texts that have this cause among others."""

    @property
    def bad(self) -> str:
        return self._version(keep="- ", drop="+ ")

    @property
    def good(self) -> str:
        return self._version(keep="+ ", drop="- ")

    def _version(self, keep: str, drop: str) -> str:
        lines = self.example.strip().splitlines()
        return "\n".join(line.removeprefix(keep) for line in lines if not line.startswith(drop))


@cache
def rules() -> dict[str, Rule]:
    text = resources.files(__package__).joinpath("catalogue.toml").read_text(encoding="utf-8")
    return {name: Rule(name=name, **entry) for name, entry in tomllib.loads(text).items()}


def rules_for_error(text: str, *, certain: bool = False) -> list[Rule]:
    """The rules that can cause an error with this text, the likeliest first."""
    text = " ".join(text.split())

    def matches(patterns: Sequence[str]) -> bool:
        return any(re.search(pattern, text, re.IGNORECASE) for pattern in patterns)

    sure = [rule for rule in rules().values() if matches(rule.errors)]
    return sure if certain else sure + [rule for rule in rules().values() if rule not in sure and matches(rule.hints)]
