"""How much work each device gets, and how large a model may be to finish it in time.

The time is foreseen from the device's measured rate of matrix products, at 6 operations for each weight and token, and
from what the host spends on each layer.
"""

import math
import time
from dataclasses import dataclass, replace
from functools import cache

import torch

from batchwright.model.device.hardware import DTYPES, Hardware
from batchwright.options import Precision
from batchwright.training.memory import MOST_MICRO_BATCH_TOKENS
from batchwright.verification import peak
from batchwright.verification.rehearsal import memory_budget, usual_settings
from batchwright.verification.rows import RowShape
from batchwright.verification.specimens import Specimen
from batchwright.verification.speed import RUNS, synchronize

_SHARE_OF_THE_RATE = 0.5
"""What a whole training step reaches of a large product's rate."""
_SHARE_OF_MEMORY = 0.9
_HOST_SECONDS_A_LAYER = 0.003
# In one precision's gradient checks, with the probes: the passes, and the tokens beside those of the longest row.
_GRADIENT_PASSES = 300
_GRADIENT_STEPS = 16
_OTHER_GRADIENT_TOKENS = 8000
_FEWEST_TIMED_STEPS = 2
_MOST_TIMED_STEPS = 20


@dataclass(frozen=True, kw_only=True)
class Effort:
    longest: int
    """Tokens in the longest row of a gradient check."""
    memory_length: int
    shapes: tuple[RowShape, ...]
    """Of the timed steps: without a common prefix, and with one."""
    warm_up: int
    gradient_seconds: float
    """For one precision."""
    step_seconds: float
    """For memory and speed together."""


ON_A_CARD = Effort(
    longest=1100,
    memory_length=512,
    shapes=(
        RowShape(rows=16, prompt=(32, 480), answer=(32, 256)),
        RowShape(rows=16, prefix=768, prompt=(16, 48), answer=(16, 64)),
    ),
    warm_up=2,
    gradient_seconds=30,
    step_seconds=200,
)
ELSEWHERE = Effort(
    longest=200,
    memory_length=128,
    shapes=(
        RowShape(rows=8, prompt=(8, 120), answer=(8, 64)),
        RowShape(rows=8, prefix=128, prompt=(4, 12), answer=(4, 16)),
    ),
    warm_up=1,
    gradient_seconds=14,
    step_seconds=35,
)


@dataclass(frozen=True)
class Sizing:
    hardware: Hardware
    effort: Effort

    def gradients_fit(self, specimen: Specimen, precision: Precision) -> bool:
        """The truth and a second gradient take no more room than AdamW's moments would."""
        tokens = _GRADIENT_STEPS * self.effort.longest + _OTHER_GRADIENT_TOKENS
        seconds = self._seconds(specimen, precision, tokens, _GRADIENT_PASSES)
        return seconds <= self.effort.gradient_seconds and self._has_room(specimen, "fp32", self.effort.longest, 2)

    def steps_fit(self, specimen: Specimen, precision: Precision) -> bool:
        longest = max(shape.longest for shape in self.effort.shapes)
        in_time = self.timed_steps(specimen, precision) >= _FEWEST_TIMED_STEPS
        return in_time and self._has_room(specimen, precision, longest, 1, may_checkpoint=True)

    def timed_steps(self, specimen: Specimen, precision: Precision) -> int:
        """As many as there is time for. Half of it is enough for a model that is quick."""
        passes = 2 * peak.PASSES * peak.STEPS
        for_memory = self._seconds(specimen, precision, passes * MOST_MICRO_BATCH_TOKENS[self.hardware.device], passes)
        tokens = sum(RUNS * shape.rows * (shape.mean + shape.longest) // 2 for shape in self.effort.shapes)
        each = self._seconds(specimen, precision, tokens, 3 * RUNS * len(self.effort.shapes))
        most = math.floor((self.effort.step_seconds - for_memory) / each) - self.effort.warm_up
        return min(most, max(_FEWEST_TIMED_STEPS, most // 2), _MOST_TIMED_STEPS)

    def _seconds(self, specimen: Specimen, precision: Precision, tokens: int, passes: int) -> float:
        rate = _SHARE_OF_THE_RATE * product_rate(self.hardware.device, precision)
        return 6 * specimen.parameters * tokens / rate + passes * specimen.layers * _HOST_SECONDS_A_LAYER

    def _has_room(
        self, specimen: Specimen, precision: Precision, longest: int, rows: int, *, may_checkpoint: bool = False
    ) -> bool:
        """For passes of that many rows. Where they are measured, checkpointing can be turned on as it is needed."""
        half = (longest // 2, longest // 2)
        shape = RowShape(rows=rows, prompt=half, answer=half).within(specimen)
        settings = replace(usual_settings(precision, rows=2 * rows, steps=1), micro_batch_tokens=rows * shape.longest)
        budget = memory_budget(specimen, self.hardware, shape)
        needed = budget.estimate(replace(settings, gradient_checkpointing=may_checkpoint and budget.is_measured))
        return needed <= _SHARE_OF_MEMORY * self.hardware.device_memory


@cache
def product_rate(device: str, precision: Precision) -> float:
    """Operations a second in a linear layer's forward and backward, at best of three."""
    size = 256 if device == "cpu" else 4096
    left, right = torch.randn(2, size, size, device=device, dtype=DTYPES[precision])
    seconds = []
    for _ in range(3):
        synchronize(device)
        began = time.perf_counter()
        for first, second in ((left, right.T), (left, right), (left.T, right)):
            torch.mm(first, second)
        synchronize(device)
        seconds.append(time.perf_counter() - began)
    return 3 * 2 * size**3 / min(seconds)
