"""Which rows make up each step. The seed alone decides; devices and layouts have no say."""

import math
from typing import Protocol

import numpy as np

from batchwright.example import Example


class StepSource(Protocol):
    """Gives the loop its steps, which count from 1. Every rank must get the same ones."""

    def examples(self, step: int) -> list[Example]: ...

    def places(self, step: int) -> list[str]:
        """Where the step's rows came from, for an error message."""


class Steps:
    """Every epoch is a fresh shuffle cut into steps of `batch_size` rows; its last step may be short."""

    def __init__(self, rows: int, batch_size: int, seed: int) -> None:
        assert rows > 0 and batch_size > 0
        self._rows, self._batch_size, self._seed = rows, batch_size, seed
        self.per_epoch = math.ceil(rows / batch_size)
        self._epoch = -1
        self._order = np.empty(0, dtype=np.int64)

    def rows_of(self, step: int) -> list[int]:
        """Steps count from 1 and run on across epochs."""
        epoch, index = divmod(step - 1, self.per_epoch)
        if epoch != self._epoch:
            # RandomState's stream is frozen for good, so a checkpoint resumes alike under any NumPy.
            self._order = np.random.RandomState([self._seed, epoch]).permutation(self._rows)
            self._epoch = epoch
        return [int(row) for row in self._order[index * self._batch_size : (index + 1) * self._batch_size]]
