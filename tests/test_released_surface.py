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
SURFACE = json.loads((STORED / "surface.json").read_bytes())


@pytest.mark.parametrize("command", SURFACE["flags"])
def test_every_released_flag_is_still_there(command):
    parameters = typer.main.get_command(build_app()).commands[command].params
    assert set(SURFACE["flags"][command]) <= {flag for one in parameters for flag in (*one.opts, *one.secondary_opts)}


@pytest.mark.parametrize("name", SURFACE["parameters"])
def test_every_released_parameter_keeps_its_name_and_place(name):
    released = SURFACE["parameters"][name]
    now = [f"{p.name}:{p.kind.name.lower()}" for p in inspect.signature(getattr(batchwright, name)).parameters.values()]
    positional = [parameter for parameter in released if parameter.endswith("positional_or_keyword")]
    assert set(released) <= set(now) and now[: len(positional)] == positional


@pytest.mark.parametrize("case", json.loads((STORED / "examples.json").read_bytes()), ids=lambda case: case["data"])
def test_real_rows_give_the_released_examples(case, shared, run_cli, tiny_folder):
    """A changed token would change a row's key, and a stored run could not be resumed."""
    code, lines, _ = run_cli(
        "preview", tiny_folder(case["model"]), shared / "data" / case["data"], "--json", "--max-rows", 60
    )
    assert (code, hashlib.sha256(lines.encode()).hexdigest()[:16]) == (0, case["sha256"])
