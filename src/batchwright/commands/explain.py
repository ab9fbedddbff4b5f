"""`batchwright explain`"""

import difflib
import sys
from typing import Annotated

import typer

from batchwright.checks.report import common_error_text, rule_list, rule_text
from batchwright.errors import BatchwrightError
from batchwright.reports.terminal import console


def command(
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="RULE|ERROR", help='A rule\'s name, or a pasted error; "-" reads standard input.'),
    ] = None,
) -> None:
    """Explain a rule or an error message, with a bad and a good example. With no argument, list the rules."""
    from batchwright.checks.common_errors import COMMON_ERRORS, common_errors_for
    from batchwright.checks.rules import RULES, rules_for_error

    if not words:
        console().print(rule_list(list(RULES.values())))
        return
    text = sys.stdin.read() if words == ["-"] else " ".join(words)
    name = text.strip().lower().replace("_", "-").replace(" ", "-")
    found = [RULES[name]] if name in RULES else rules_for_error(text)
    common = [] if name in RULES else [one for one in COMMON_ERRORS if one.name == name] or common_errors_for(text)
    if common:
        console().print(*map(common_error_text, common), *map(rule_text, found), sep="\n\n")
        return
    if not found:
        near = difflib.get_close_matches(name[:60], RULES, n=1)
        cure = f"Did you mean {near[0]}?" if near else "`batchwright check SCRIPT` finds causes from the script itself."
        raise BatchwrightError("That is neither a rule nor an error that is known here.", cure)
    if len(found) > 1:
        names = ", ".join(rule.name for rule in found)
        console().print(f"Possible causes, the likeliest first: {names}.\n`batchwright check SCRIPT` tells which.\n")
    console().print(*map(rule_text, found), sep="\n\n")
