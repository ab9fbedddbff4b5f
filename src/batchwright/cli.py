"""The `batchwright` command: registers the subcommands and turns a user's mistake into exit code 2."""

import os
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from batchwright import __version__
from batchwright.commands import check, demo, evaluate, explain, export, predict, preview, train
from batchwright.errors import BatchwrightError
from batchwright.reports.terminal import print_error


def _print_version(wanted: bool) -> None:
    if wanted:
        print(__version__)
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
    debug: Annotated[bool, typer.Option("--debug", help="Show the traceback of a user's mistake.")] = False,
) -> None:
    """Fine-tune Hugging Face models exactly and fast, or check your own training script."""


def build_app() -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback()(_root)
    # Whatever follows the script's name belongs to the script.
    app.command("check", context_settings={"allow_interspersed_args": False})(check.command)
    for module in (demo, evaluate, explain, export, predict, preview, train):
        app.command(module.__name__.rpartition(".")[2])(module.command)
    return app


def _take_debug(arguments: list[str]) -> tuple[bool, list[str]]:
    """`--debug` may stand anywhere, except that whatever follows `check`'s script belongs to that script."""
    end = len(arguments)
    if "check" in arguments[:2]:
        end = next((i for i, word in enumerate(arguments) if word.endswith((".py", ".ipynb"))), end)
    ours = [word for word in arguments[:end] if word != "--debug"]
    return len(ours) < end, ours + arguments[end:]


def main(argv: Sequence[str] | None = None) -> None:
    debug, arguments = _take_debug(list(sys.argv[1:] if argv is None else argv))
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    try:
        build_app()(arguments, prog_name="batchwright")
    except BatchwrightError as error:
        if debug:
            raise
        print_error(error.cause, error.cure)
        sys.exit(2)
