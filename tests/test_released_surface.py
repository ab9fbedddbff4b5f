"""What a release accepted, every later one accepts. The files under stored/ are never made again."""

import hashlib
import inspect
import json
from pathlib import Path

import pytest
import typer.main

import batchwright
from batchwright.cli import build_app

STORED = Path(__file__).parent / "stored"
SURFACES = {name: json.loads((STORED / f"{name}.json").read_bytes()) for name in ("surface", "surface-2")}


def released(part):
    """A case for each command or function of each release."""
    return [
        pytest.param(name, accepted, id=f"{release}-{name}")
        for release, surface in SURFACES.items()
        for name, accepted in surface[part].items()
    ]


@pytest.mark.parametrize(("command", "flags"), released("flags"))
def test_every_released_flag_is_still_there(command, flags):
    parameters = typer.main.get_command(build_app()).commands[command].params
    assert set(flags) <= {flag for one in parameters for flag in (*one.opts, *one.secondary_opts)}


@pytest.mark.parametrize(("name", "parameters"), released("parameters"))
def test_every_released_parameter_keeps_its_name_and_place(name, parameters):
    now = [f"{p.name}:{p.kind.name.lower()}" for p in inspect.signature(getattr(batchwright, name)).parameters.values()]
    positional = [parameter for parameter in parameters if parameter.endswith("positional_or_keyword")]
    assert set(parameters) <= set(now) and now[: len(positional)] == positional


@pytest.mark.parametrize("case", json.loads((STORED / "examples.json").read_bytes()), ids=lambda case: case["data"])
def test_real_rows_give_the_released_examples(case, shared, run_cli, tiny_folder):
    """A changed token would change a row's key, and a stored run could not be resumed."""
    code, lines, _ = run_cli(
        "preview", tiny_folder(case["model"]), shared / "data" / case["data"], "--json", "--max-rows", 60
    )
    assert (code, hashlib.sha256(lines.encode()).hexdigest()[:16]) == (0, case["sha256"])
