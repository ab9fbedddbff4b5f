"""Everything that is known about the set-up under check. Hooks fill it in; rules read it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from batchwright.checks.findings import Finding, Severity
from batchwright.checks.places import Place, here
from batchwright.checks.profile import Profile
from batchwright.checks.scanning.ledger import Ledger
from batchwright.deepspeed_config import RunSettings

STREAM_ROWS = 10_000

Progress = Callable[[str, int, int | None], None]
"""Called with a split's name, the rows read so far, and their total where it is known."""


@dataclass(frozen=True, kw_only=True)
class Options:
    processes: int | None = None
    no_weights: bool = False
    stream_rows: int = STREAM_ROWS
    on_progress: Progress | None = None


@dataclass
class TokenizerCalls:
    """A sample of the texts that one line of the script tokenized."""

    tokenizer: Any
    limit: int | None
    special_tokens: bool
    count: int = 0
    texts: list[str] = field(default_factory=list)
    at_limit: list[str] = field(default_factory=list)


@dataclass
class Subject:
    options: Options
    files: list[str] = field(default_factory=list)
    source: str = ""
    places: dict[str, Place | None] = field(default_factory=dict)
    """Where the "model", the "arguments" and the "training" call are."""

    profile: Profile | None = None
    tokenizer: Any = None
    """The one that was given to the Trainer or the collator."""
    tokenizers: list[Any] = field(default_factory=list)
    tokenizer_calls: dict[Place | None, TokenizerCalls] = field(default_factory=dict)
    remakers: list[Callable[[], list[Any]]] = field(default_factory=list)
    """Each runs a `map` that made labels again, on a few rows."""
    rows_were_merged: bool = False
    ledgers: list[Ledger] = field(default_factory=list)

    asked: dict[str, Any] = field(default_factory=dict)
    """Settings as the script gave them, before anything was substituted."""
    deepspeed: tuple[dict[str, Any], RunSettings] | None = None

    step_crashes: list[Exception] = field(default_factory=list)
    """From forward and backward passes; the findings may explain them."""
    other_crashes: list[BaseException] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    notes: dict[str, list[str]] = field(default_factory=dict)

    @property
    def encoding_tokenizer(self) -> Any:
        """The Trainer's, if it encoded any text; else the one that encoded most."""
        busiest = max(self.tokenizer_calls.values(), key=lambda calls: calls.count, default=None)
        used = [calls.tokenizer for calls in self.tokenizer_calls.values() if calls.tokenizer is self.tokenizer]
        candidates = [*used, busiest and busiest.tokenizer, self.tokenizer, *reversed(self.tokenizers)]
        return next((candidate for candidate in candidates if candidate is not None), None)

    def place(self, role: str) -> str:
        return str(self.places.get(role) or self.places.get("training") or "")

    def use_model(self, model: Any) -> Profile:
        if self.profile is None or self.profile.model is not model:
            self.profile = Profile(model, self.encoding_tokenizer)
        return self.profile

    def found(self, rule: str, message: str, evidence: str, fix: str, severity: Severity = "error") -> None:
        """Record a fault at the line that is running."""
        finding = Finding(rule, severity, message, evidence, str(here() or self.place("training")), fix)
        if finding not in self.findings:
            self.findings.append(finding)

    def covered(self, text: str) -> None:
        self._note("covered", text)

    def not_covered(self, text: str) -> None:
        self._note("not_covered", text)

    def substituted(self, text: str) -> None:
        self._note("substituted", text)

    def held_back(self, text: str) -> None:
        self._note("held_back", text)

    def _note(self, kind: str, text: str) -> None:
        if text not in self.notes.setdefault(kind, []):
            self.notes[kind].append(text)
