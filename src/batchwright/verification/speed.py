"""Tokens a second in whole training steps: ours, and a stock loop's on the same rows, padded and padding-free.

The first steps are not timed. The clock starts and stops with the device idle, and runs over all the other steps at
once, so that work which the host has queued is counted and no step is made to wait.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from time import perf_counter
from typing import Any

import torch
from transformers.utils import is_flash_attn_2_available

from batchwright.errors import brief
from batchwright.model.device.device_memory import is_out_of_memory, release_memory
from batchwright.model.device.hardware import Hardware
from batchwright.model.fast.acceleration import Ways
from batchwright.options import Precision
from batchwright.training.run import Settings
from batchwright.training.savings import SAVINGS
from batchwright.verification import stock
from batchwright.verification.rehearsal import Steps, memory_budget, rehearsal, usual_settings
from batchwright.verification.results import SpeedCheck
from batchwright.verification.rows import RowShape, random_steps
from batchwright.verification.specimens import Specimen

OURS = "batchwright"
RUNS = 5
"""Over the same steps: ours, and each stock step at two sizes of a pass."""


def check_speed(
    specimen: Specimen, shape: RowShape, hardware: Hardware, precision: Precision, *, warm_up: int, timed: int
) -> SpeedCheck:
    shape = shape.within(specimen)
    check = SpeedCheck(common_prefix=shape.prefix, rows=shape.rows, mean_tokens=shape.mean)
    steps = random_steps(specimen, shape, warm_up + timed)
    settings = usual_settings(precision, rows=shape.rows, steps=len(steps))
    budget = memory_budget(specimen, hardware, shape)
    settings = replace(
        settings,
        micro_batch_tokens=budget.micro_batch_tokens(settings),
        memory_for_passes=math.inf if budget.is_measured else None,
        open_savings=frozenset(SAVINGS),
    )
    race = _Race(specimen, steps, settings, hardware.device, warm_up)
    try:
        layout, ways, ours = race.ours()
        others = {"stock padded": race.theirs(stock.padded)}
        # Where the probe finds that packing changes the result, a padding-free step is no rival.
        if specimen.head.predicts_next and layout in ("shared", "packed"):
            others["stock padding-free"] = race.theirs(stock.padding_free)
    except Exception as error:  # a kernel or a driver can fail in any way, and that is a result
        return replace(check, failure=f"A step failed ({brief(error)}).")
    rates = {name: rate for name, rate in others.items() if rate}
    speed_up = ours / max(rates.values()) if rates else None
    return replace(check, layout=layout, ways=ways, tokens_per_second={OURS: ours, **rates}, speed_up=speed_up)


def synchronize(device: str) -> None:
    getattr(torch, device).synchronize()


class _Race:
    def __init__(self, specimen: Specimen, steps: Steps, settings: Settings, device: str, warm_up: int) -> None:
        self._specimen = specimen
        self._steps = steps
        self._settings = settings
        self._device = device
        self._warm_up = warm_up

    def ours(self) -> tuple[str, tuple[str, ...], float]:
        """The layout, the faster ways and the rate, as in a long run."""
        ways = Ways(compiled=True, replayed=True)
        # The first timed step's passes may be queued before the clock starts. Then the last step queues their like.
        steps = [*self._steps, self._steps[self._warm_up]]
        settings = replace(self._settings, max_steps=len(steps))
        with rehearsal(self._specimen, self._new_model(), settings, steps, ways) as run:
            rate = self._rate(lambda index: run.step(index + 1))
            return run.layout, run.ways, rate

    def theirs(self, collate: stock.Collate) -> float | None:
        """The faster of the most rows at a time that fit and a quarter of that. None where not even one row fits."""
        rates: list[float] = []
        rows = self._settings.batch_size
        while rows and len(rates) < 2:
            try:
                rates.append(self._stock_rate(collate, rows))
                rows //= 4
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                rows //= 2
        return max(rates, default=None)

    def _stock_rate(self, collate: stock.Collate, rows: int) -> float:
        model = self._new_model()
        if collate is stock.padding_free and self._has_flash_attention():
            model.set_attn_implementation("flash_attention_2")
        loop = stock.StockLoop(model, self._specimen.head, self._settings, collate, rows)
        return self._rate(lambda index: loop.step(self._steps[index]))

    def _has_flash_attention(self) -> bool:
        """The package that a padding-free step is meant for. It needs the cards that have bf16."""
        return self._device == "cuda" and self._settings.precision == "bf16" and bool(is_flash_attn_2_available())

    def _new_model(self) -> Any:
        release_memory(self._device)
        return self._specimen.build(self._device)

    def _rate(self, step: Callable[[int], object]) -> float:
        for index in range(self._warm_up):
            step(index)
        synchronize(self._device)
        began = perf_counter()
        for index in range(self._warm_up, len(self._steps)):
            step(index)
        synchronize(self._device)
        seconds = perf_counter() - began
        return sum(self._specimen.head.tokens(e) for rows in self._steps[self._warm_up :] for e in rows) / seconds
