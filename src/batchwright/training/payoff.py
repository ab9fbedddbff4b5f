"""Which faster ways a run is long enough to earn back.

It is worked out from counts and never timed, so that a resumed run chooses as it did at first and keeps its last bits.
The figures are those of Qwen2.5-0.5B and BERT on an H100, scaled by the model's size and the card's rate.
"""

from dataclasses import dataclass

from batchwright.model.fast.acceleration import Ways

_HOST_SECONDS_A_LAYER = 0.005
"""To launch one block's kernels, forward and backward."""
_SECONDS_A_COMPILATION = 12.0
_SAVED_BY_COMPILING = 0.4
_PASSES_TO_GRANT_GRAPHS = 6


@dataclass(frozen=True, kw_only=True)
class RunCost:
    passes: float
    """In the whole run, on one rank."""
    tokens: float
    """In a usual pass."""
    sizes: int
    """Among the passes, once they are rounded. Recording one costs about a pass of the host's time."""
    parameters: int
    layers: int
    compilations: int
    rate: float
    """The device's operations a second."""

    def worthwhile(self, possible: Ways) -> Ways:
        host = self.layers * _HOST_SECONDS_A_LAYER
        device = 6 * self.parameters * self.tokens / self.rate
        # Compiled blocks need so much less of the device that the host may set the pace only then.
        waiting = host - (1 - _SAVED_BY_COMPILING) * device
        replayed = possible.replayed and self.passes * waiting > (self.sizes + _PASSES_TO_GRANT_GRAPHS) * host
        saved = self.passes * _SAVED_BY_COMPILING * (device if replayed else max(host, device))
        return Ways(possible.compiled and saved > self.compilations * _SECONDS_A_COMPILATION, replayed)
