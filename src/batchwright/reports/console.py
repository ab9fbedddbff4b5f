"""Write to the terminal without letting a user's text act as markup or escape codes."""

import re
import sys

from rich.console import Console
from rich.text import Text

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Control characters other than newline and tab, written as escapes."""
    return _CONTROL.sub(lambda match: match.group().encode("unicode_escape").decode("ascii"), text)


def console(*, stderr: bool = False) -> Console:
    """Results go to standard output; progress and notices to standard error."""
    stream = sys.stderr if stderr else sys.stdout
    # A redirected stream on Windows is often Windows-1252, which cannot hold every user's text.
    if hasattr(stream, "reconfigure") and getattr(stream, "errors", None) == "strict":
        stream.reconfigure(errors="backslashreplace")
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def print_notice(text: str) -> None:
    console(stderr=True).print(printable(text))


def print_error(cause: str, cure: str) -> None:
    console(stderr=True).print(Text.assemble(("Error: ", "bold red"), printable(f"{cause}\n{cure}".rstrip())))
