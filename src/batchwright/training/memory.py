"""Estimate a run's memory from the model's config, choose a micro-batch that fits, or say what would.

Bytes per trained parameter, with AdamW: 4 for its weight, 4 for its gradient and 8 for its moments. An engine divides
some of those among its processes. Activations grow with the tokens in one micro-batch.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from batchwright.errors import BatchwrightError
from batchwright.model.hardware import Hardware
from batchwright.model.size import ModelSize
from batchwright.training.run import Settings

MOST_MICRO_BATCH_TOKENS = {"cpu": 2048, "mps": 4096, "cuda": 16384}
"""More than these gain no speed."""

_MOMENT_BYTES = {"adamw": 8, "adafactor": 0.1, "sgd": 0}
_FOUR_BIT_BYTES = 0.6  # scales and unquantized embeddings included
_WORKSPACE = {"cpu": 0.25 * 2**30, "mps": 0.5 * 2**30, "cuda": 1.5 * 2**30}  # a chunk of logits; a GPU's context
_SHORTEST_USEFUL = 64


@dataclass(frozen=True)
class Footprint:
    """Bytes that one process holds, whatever its micro-batch."""

    device: float
    host: float = 0


def footprint(size: ModelSize, settings: Settings) -> Footprint:
    working = 4 if settings.precision == "fp32" else 2
    trained = size.lora_parameters_per_rank * settings.lora if settings.lora else size.parameters
    frozen = size.parameters * (_FOUR_BIT_BYTES if settings.four_bit else working) if settings.lora else 0
    moments, ranks = _MOMENT_BYTES[settings.optimizer], settings.processes
    gathered = 3 * working * size.parameters / size.layers if settings.shards_weights else 0
    if settings.engine == "fsdp":
        return Footprint((frozen + trained * (8 + moments)) / ranks + gathered)
    if settings.engine != "deepspeed":
        autocast_copy = 2 if working == 2 else 0
        return Footprint(frozen + trained * (8 + moments + autocast_copy))
    weights = (frozen + trained * working) / (ranks if settings.zero_stage == 3 else 1)
    gradients = trained * working / (1 if settings.zero_stage == 1 else ranks)
    optimizer = trained * (4 + 4 + moments) / ranks  # fp32 weights, and fp32 gradients at the update
    if not settings.offload:
        return Footprint(weights + gradients + optimizer + gathered)
    if settings.zero_stage == 3:
        return Footprint(gathered, weights + gradients + optimizer)
    return Footprint(weights + gradients, optimizer)


@dataclass(frozen=True, kw_only=True)
class MemoryBudget:
    size: ModelSize
    hardware: Hardware
    local_processes: int
    longest: int
    """Tokens in the longest example, which no micro-batch can divide."""
    loaded_bytes: int = 0
    """Weights that are in memory already."""

    def needed(self, settings: Settings, tokens: int) -> float:
        """Bytes on one device, with `tokens` in a micro-batch. Processes on a CPU share one memory."""
        held = footprint(self.size, settings)
        each = held.device + _WORKSPACE[self.hardware.device] + tokens * self._per_token(settings)
        return each if self.hardware.device == "cuda" else (each + held.host) * self.local_processes

    def micro_batch_tokens(self, settings: Settings) -> int:
        """The largest power of two that leaves a margin, so that small changes in free memory change nothing."""
        tokens = MOST_MICRO_BATCH_TOKENS[self.hardware.device]
        while tokens > _SHORTEST_USEFUL and not self._fits(settings, 2 * tokens):
            tokens //= 2
        return tokens

    def estimate(self, settings: Settings) -> float:
        return self.needed(settings, self.largest_pass(settings))

    def largest_pass(self, settings: Settings) -> int:
        return max(self.longest, min(settings.micro_batch_tokens, settings.batch_size * self.longest))

    def refuse_unless_it_fits(self, settings: Settings) -> None:
        tokens = self.largest_pass(settings)
        if self._fits(settings, tokens):
            return
        needed, available, where = self.needed(settings, tokens), self._available, f"on the {self.hardware.name}"
        if needed <= available:
            needed, available, where = self._on_host(settings), self.hardware.host_memory, "in host memory"
        cures = "".join(f"\n  {cure}" for cure in self._cures(settings))
        raise BatchwrightError(
            f"This run needs about {gibibytes(needed)} {where}, where {gibibytes(available)} are free "
            f"({self.size.parameters:,} parameters, {tokens:,} tokens at a time).",
            (f"It would fit with:{cures}\n" if cures else "Choose a smaller model, or a machine with more memory. ")
            + "--no-memory-check tries it anyway.",
        )

    @property
    def _available(self) -> float:
        return self.hardware.device_memory + self.loaded_bytes

    def _per_token(self, settings: Settings) -> int:
        value_bytes = 4 if settings.precision == "fp32" else 2
        return self.size.activation_bytes_per_token(value_bytes, settings.gradient_checkpointing)

    def _on_host(self, settings: Settings) -> float:
        return footprint(self.size, settings).host * self.local_processes

    def _fits(self, settings: Settings, tokens: int) -> bool:
        return self.needed(settings, tokens) <= self._available and self._on_host(settings) <= self.hardware.host_memory

    def _cures(self, settings: Settings) -> Iterator[str]:
        if self._fits(settings, self.longest):
            yield f"--micro-batch-tokens {self.micro_batch_tokens(settings)}"
            return
        for flags, changed in self._alternatives(settings):
            if self._fits(changed, self.longest):
                yield flags
            elif flags and self._fits(replace(changed, gradient_checkpointing=True), self.longest):
                yield f"{flags} --gradient-checkpointing"
        lengths = (2**power for power in range(self.longest.bit_length() - 1, _SHORTEST_USEFUL.bit_length() - 2, -1))
        if length := next((length for length in lengths if self._fits(settings, length)), None):
            yield f"--max-length {length}"

    def _alternatives(self, settings: Settings) -> Iterator[tuple[str, Settings]]:
        yield "--gradient-checkpointing", replace(settings, gradient_checkpointing=True)
        sharding = settings.engine in ("fsdp", "deepspeed")
        if settings.processes > 1 and not settings.four_bit:
            yield "--engine fsdp", replace(settings, engine="fsdp", zero_stage=None, offload=False)
        if self.hardware.device == "cuda" and not settings.four_bit:
            offloaded = replace(settings, engine="deepspeed", zero_stage=3, offload=True)
            yield "--engine deepspeed --zero-stage 3 --offload", offloaded
        if not sharding and not settings.lora:
            yield "--optimizer adafactor", replace(settings, optimizer="adafactor")
        adapted = replace(settings, lora=settings.lora or 16)
        yield f"--lora {adapted.lora}", adapted
        if not sharding:
            yield f"--lora {adapted.lora} --four-bit", replace(adapted, four_bit=True)


def gibibytes(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB"
