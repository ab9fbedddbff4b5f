"""All that `verify` tries, in order: gradients, then memory, then speed."""

import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product
from typing import get_args

import torch

from batchwright.errors import BatchwrightError
from batchwright.model.device import hardware
from batchwright.model.fast.acceleration import Ways
from batchwright.model.fast.backend import default_backend
from batchwright.model.weights.loading import quietly
from batchwright.options import Precision
from batchwright.reports.progress import ProgressDisplay
from batchwright.verification.gradients import check_gradients
from batchwright.verification.peak import check_memory
from batchwright.verification.results import GradientCheck, MemoryCheck, SpeedCheck, Verification
from batchwright.verification.rows import awkward_step
from batchwright.verification.shrinking import Ladder
from batchwright.verification.sizing import ELSEWHERE, ON_A_CARD, Sizing
from batchwright.verification.specimens import Specimen, built_in_specimens, named_specimen, timed_specimen
from batchwright.verification.speed import check_speed
from batchwright.versions import library_versions


def verify(model: str | None, display: ProgressDisplay, *, trust_remote_code: bool = False) -> Verification:
    began = time.monotonic()
    machine = hardware.detect(distributed=False)
    sizing = Sizing(machine, ON_A_CARD if machine.device == "cuda" else ELSEWHERE)
    specimen = timed_specimen(machine.device)
    notes = list[str]()
    if model is not None:
        specimen, notes = named_specimen(model, trust_remote_code=trust_remote_code)
    ladder = Ladder(specimen)
    usual = hardware.choose_precision("auto", machine, specimen.config)
    precisions = precisions_of(machine, specimen)

    with quietly():  # transformers would warn of each model that is built
        if model is None:
            cases = list(product(built_in_specimens(), precisions))
            gradients = _gradients(cases, sizing, display, known=True)
        else:
            gradients = _gradients_of_a_named_model(ladder, precisions, sizing, display, notes)

        timed = ladder.largest(partial(sizing.steps_fit, precision=usual))
        notes += ladder.note(timed, "memory and speed")
        effort = sizing.effort
        memory = list[MemoryCheck]()
        speed = list[SpeedCheck]()
        for lora in (False, True):
            display.update("memory", len(memory), 2, due=not memory)
            memory.append(check_memory(timed, effort.memory_length, machine, usual, lora=lora, known=model is None))
        steps = max(1, sizing.timed_steps(timed, usual))
        for shape in effort.shapes:
            display.update("speed", len(speed), len(effort.shapes), due=not speed)
            speed.append(check_speed(timed, shape, machine, usual, warm_up=effort.warm_up, timed=steps))

    return Verification(
        device=machine.name,
        versions=library_versions(),
        model=timed.name,
        parameters=timed.parameters,
        precision=usual,
        gradients=gradients,
        memory=memory,
        speed=speed,
        notes=notes,
        seconds=round(time.monotonic() - began, 1),
    )


def precisions_of(machine: hardware.Hardware, specimen: Specimen) -> list[Precision]:
    """Those that `train` accepts on this device."""
    accepted = []
    for precision in get_args(Precision):
        with suppress(BatchwrightError):
            accepted.append(hardware.choose_precision(precision, machine, specimen.config))
    return accepted


def _gradients(
    cases: list[tuple[Specimen, Precision]], sizing: Sizing, display: ProgressDisplay, *, known: bool
) -> list[GradientCheck]:
    """The first model gets every mix of LoRA and checkpointing; the others get neither, and both."""
    checks: list[GradientCheck] = []
    for done, (specimen, precision) in enumerate(cases):
        display.update("gradients", done, len(cases), f"{specimen.name} in {precision}", due=not done)
        examples = awkward_step(specimen, sizing.effort.longest)
        device = sizing.hardware.device
        is_usual = precision == hardware.choose_precision("auto", sizing.hardware, specimen.config)
        faster = Ways.of(default_backend(torch.device(device))) if is_usual else None
        check = partial(check_gradients, specimen, examples, device, precision, known=known, faster=faster)
        both_ways = specimen.name == cases[0][0].name
        checks += [*check(lora=False, both_ways=both_ways), *check(lora=True, both_ways=both_ways)]
    return checks


def _gradients_of_a_named_model(
    ladder: Ladder, precisions: list[Precision], sizing: Sizing, display: ProgressDisplay, notes: list[str]
) -> list[GradientCheck]:
    """The probe may be right to refuse it a layout. Then it does so every time, and grants it to a built-in model."""
    cases = [(ladder.largest(partial(sizing.gradients_fit, precision=each)), each) for each in precisions]
    for specimen in {id(specimen): specimen for specimen, _ in cases}.values():
        notes += ladder.note(specimen, f"gradients in {', '.join(p for s, p in cases if s is specimen)}")
    checks = _gradients(cases, sizing, display, known=False)
    notes += dict.fromkeys(notice for check in checks for notice in check.notices)
    granted = {check.layout_used for check in checks}
    refused = [check for check in checks if check.layout_used not in (None, check.layout)]
    if not refused:
        return checks
    by_chance = "The probe refused a layout that it grants this model in other settings."
    checks = [
        replace(check, failure=check.failure or by_chance) if check in refused and check.layout in granted else check
        for check in checks
    ]
    control = next(each for each in built_in_specimens() if each.family is ladder.top.family)
    notes.append(f"The built-in {control.name} is checked too, to show whether the refusal is this model's own.")
    return checks + _gradients([(control, each) for each in precisions], sizing, display, known=True)
