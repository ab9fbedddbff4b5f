"""What `verify` found. Each check that failed says why in `failure`."""

from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class GradientCheck:
    model: str
    precision: str
    lora: bool
    checkpointing: bool
    layout: str
    """The one that was asked for."""
    layout_used: str | None = None
    ways: tuple[str, ...] = ()
    """The faster ones that were asked for: compiled blocks, and replayed graphs."""
    kernels: tuple[str, ...] = ()
    error: float | None = None
    """Of the worst weight's gradient, against the plain model's in fp32 and as a share of it."""
    noise: float | None = None
    """The same figure for the plain model in this precision; in fp32, after a change to its weights' last bit."""
    allowed: float | None = None
    notices: tuple[str, ...] = ()
    failure: str | None = None


@dataclass(frozen=True, kw_only=True)
class MemoryCheck:
    lora: bool
    checkpointing: bool
    micro_batch_tokens: int
    estimated_bytes: int
    measured_bytes: int | None = None
    failure: str | None = None


@dataclass(frozen=True, kw_only=True)
class SpeedCheck:
    """A slow result is no failure, since other programs can cause one. A step that cannot run is."""

    common_prefix: int
    rows: int
    mean_tokens: int
    layout: str | None = None
    ways: tuple[str, ...] = ()
    tokens_per_second: dict[str, float] = field(default_factory=dict)
    """Under "batchwright", and under the name of each stock step that could run."""
    speed_up: float | None = None
    """Against the faster stock step."""
    failure: str | None = None


@dataclass(kw_only=True)
class Verification:
    device: str
    versions: dict[str, str]
    model: str
    """The one whose memory and speed were measured, with its `parameters` and `precision`."""
    parameters: int
    precision: str
    gradients: list[GradientCheck]
    memory: list[MemoryCheck]
    speed: list[SpeedCheck]
    notes: list[str]
    seconds: float

    @property
    def passed(self) -> bool:
        groups: list[list[Any]] = [self.gradients, self.memory, self.speed]
        return all(checks and not any(check.failure for check in checks) for checks in groups)

    @property
    def kernels(self) -> dict[str, list[str]]:
        """By precision."""
        found: dict[str, dict[str, None]] = {}
        for check in self.gradients:
            found.setdefault(check.precision, {}).update(dict.fromkeys(check.kernels))
        return {precision: list(names) for precision, names in found.items()}

    def to_json(self) -> dict[str, Any]:
        return {"passed": self.passed, "kernels": self.kernels, **asdict(self)}
