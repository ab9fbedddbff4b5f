"""Ends a chat template that would run for hours. It comes with the model, and Jinja's sandbox limits only one range."""

from collections.abc import Iterable, Sized

import jinja2
from jinja2 import nodes

STEPS_LEFT = "batchwright steps left"
"""The template's variable that holds its `StepBudget`."""
_FILTER = "batchwright_counted"
_STEPS_FOR_ANY = 1_000_000
# Some templates go through all the messages for each of them, several times.
_STEPS_FOR_A_PAIR_OF_MESSAGES = 10


class StepBudget:
    """The turns of loops and the calls of macros that one rendering may still take."""

    def __init__(self, messages: int) -> None:
        self._most = _STEPS_FOR_ANY + _STEPS_FOR_A_PAIR_OF_MESSAGES * messages**2
        self._taken = 0

    def take(self, count: int) -> None:
        self._taken += count
        if self._taken > self._most:
            raise jinja2.TemplateRuntimeError(f"its loops take more than {self._most:,} steps")


def compiled_with_limit(environment: jinja2.Environment, tree: nodes.Template) -> jinja2.Template:
    """The template must be rendered with `STEPS_LEFT`."""
    environment = environment.overlay()
    environment.filters = {**environment.filters, _FILTER: _counted}
    for loop in list(tree.find_all(nodes.For)):
        loop.iter = _through_filter(loop.iter)
    for macro in list(tree.find_all(nodes.Macro)):
        macro.body.insert(0, nodes.ExprStmt(_through_filter(nodes.Const(()))))
    tree.set_lineno(1).set_environment(environment)
    return environment.from_string(tree)


def _through_filter(items: nodes.Node) -> nodes.Filter:
    return nodes.Filter(items, _FILTER, [], [], None, None)


@jinja2.pass_context
def _counted(context: jinja2.runtime.Context, items: Iterable[object]) -> Iterable[object]:
    sized = items if isinstance(items, Sized) else list(items)
    context[STEPS_LEFT].take(1 + len(sized))
    return sized
