"""The result of a check, as plain data."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

Severity = Literal["error", "warning"]


@dataclass(frozen=True)
class Finding:
    rule: str
    severity: Severity
    message: str
    evidence: str
    location: str
    """`file:line`; empty where the source is unknown."""
    fix: str


@dataclass(frozen=True, repr=False)
class Report:
    findings: tuple[Finding, ...]
    """Errors before warnings, and a cause before its consequences."""
    covered: tuple[str, ...] = ()
    not_covered: tuple[str, ...] = ()
    substituted: tuple[str, ...] = ()
    held_back: tuple[str, ...] = ()
    failure: str | None = None
    """Why the check could not finish: usually the traceback of a crash whose cause is unknown."""
    changed: tuple[str, ...] = ()
    """Files that were there before the check, and differ after it."""
    patched: tuple[str, ...] = ()
    """What came of running the script with the mechanical fixes."""
    command: str | None = None
    """The `batchwright train` command that does the script's job, where that could be traced."""

    @property
    def errors(self) -> tuple[Finding, ...]:
        return tuple(finding for finding in self.findings if finding.severity == "error")

    @property
    def exit_code(self) -> int:
        """0: no error found; 1: errors found; 2: could not check."""
        return 1 if self.errors else 2 if self.failure else 0

    def to_json(self) -> dict[str, Any]:
        fields = {name: list(value) if isinstance(value, tuple) else value for name, value in asdict(self).items()}
        return {"format": 1, **fields}


def error_if(sure: object) -> Severity:
    return "error" if sure else "warning"


def percent(share: float) -> str:
    """Some is never shown as none, nor most as all."""
    return "under 1%" if 0 < share < 0.01 else "over 99%" if 0.99 < share < 1 else f"{share:.0%}"
