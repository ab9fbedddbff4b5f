"""Prove that a template only copies the messages' text, so that its output can be filled in without rendering.

A copy of the template reports every operation other than joining and printing, and is run on a placeholder. An
operation that touches no slot would go the same way for any conversation of that shape. One that touches a slot either
has a known condition under which real text behaves as the slot did (`'</think>' in content`: the text lacks that word;
`content | trim`: no white space at its ends) or ends the proof. Text that breaks a condition is rendered for real.
"""

import copy
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from jinja2 import nodes
from jinja2.visitor import NodeTransformer

from batchwright.encoding.chat.delimiters import any_of
from batchwright.encoding.chat.loop_limit import compiled_with_limit
from batchwright.encoding.chat.omissions import SLOT
from batchwright.encoding.chat.template import ChatTemplate

_OF_ANY_VALUE = {
    *("defined", "undefined", "none", "mapping", "iterable", "sequence", "boolean", "number", "true", "false"),
    *("is string", "default", "d", "safe"),
}
_OF_A_COLLECTION = {
    *("length", "count", "[]", ".", "for", "list", "first", "last", "reverse", "join"),
    *(".get", ".items", ".keys"),
}
_SELECTING = {"selectattr", "rejectattr", "map"}
_STRIPPING = {"trim", ".strip", ".lstrip", ".rstrip"}
_SEARCHING = {".startswith", ".endswith", ".split", ".rsplit", ".replace", "replace"}


@dataclass
class Conditions:
    """What a message's text must avoid, to go through the template as a slot does."""

    words: set[str] = field(default_factory=set)
    edges: set[str] = field(default_factory=set)
    strips: bool = False
    proven: bool = True
    _word: re.Pattern[str] | None = None

    def hold_for(self, texts: Sequence[str]) -> bool:
        if not self.proven or not all(texts):
            return False
        if self._word is None:
            self._word = any_of(self.words)
        if self._word.search("\0".join(texts)):
            return False
        if self.strips and any(text[0].isspace() or text[-1].isspace() for text in texts):
            return False
        return not self.edges or not any(text[0] in self.edges or text[-1] in self.edges for text in texts)

    def note(self, subject: object, operation: str, *others: object) -> object:
        if self.proven and operation not in _OF_ANY_VALUE:
            self.proven = self._allows(subject, operation, others)
        return subject

    def _allows(self, subject: object, operation: str, others: tuple[object, ...]) -> bool:
        if operation in ("in", "notin") and not _has_slot(subject):
            among = list(others[0]) if isinstance(others[0], dict) else others[0]
            return not _has_slot(among) or (isinstance(among, str) and self._avoid(among, subject))
        if _has_slot(others[:1] if operation == ".get" else others):
            return False
        if not isinstance(subject, str):
            by_role = operation in _SELECTING and others[:1] in (("role",), ("type",))
            with_a_scalar = operation in ("eq", "ne") and not (others[0] and isinstance(others[0], list | dict))
            return by_role or with_a_scalar or operation in _OF_A_COLLECTION or not _has_slot(subject)
        return not _has_slot(subject) or self._allows_on_text(subject, operation, others)

    def _allows_on_text(self, text: str, operation: str, others: tuple[Any, ...]) -> bool:
        if operation in _STRIPPING:
            self.strips = True
            self.edges.update(*(characters for characters in others if characters))
            return True
        if operation in ("eq", "ne"):
            return not isinstance(others[0], str) or not others[0] or self._avoid(text, others[0])
        if operation in _SEARCHING:
            return bool(others) and self._avoid(text, others[0])
        if operation == ".":
            return not hasattr(text, others[0])
        return operation == "string"

    def _avoid(self, text: str, word: object) -> bool:
        if not isinstance(word, str) or not word or word in "".join(m.group() for m in SLOT.finditer(text)):
            return False
        self.words.add(word)
        # Half of the word may be the template's, next to a slot.
        for slot in SLOT.finditer(text):
            before = text[: slot.start()][-1:]
            after = text[slot.end() :][:1]
            if (before and before in word + "Z") or (after and after in word + "Z"):  # Z: another slot
                self.edges.update(word)
        return True


class Watcher:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        environment = template.compiled.environment.overlay()
        environment.filters = {**environment.filters, "watched": self._note}
        tree = environment.parse(template.source)
        _Reporting().visit(tree)
        self._reporting = compiled_with_limit(environment, tree)
        self._conditions = Conditions()

    @contextmanager
    def watching(self, words: Iterable[str]) -> Iterator[Conditions]:
        """The conditions of all that is rendered meanwhile. `words`: what the caller itself looks for in a text."""
        self._conditions = Conditions(words=set(words))
        self._template.on_render = lambda variables: self._conditions.proven and self._reporting.render(variables)
        try:
            yield self._conditions
        finally:
            self._template.on_render = None

    def _note(self, subject: object, operation: str, *others: object) -> object:
        return self._conditions.note(subject, operation, *others)


class _Reporting(NodeTransformer):
    """Pass the subject of each operation through the filter `watched`, along with the other operands."""

    def generic_visit(self, node: nodes.Node, *args: object, **kwargs: object) -> nodes.Node:
        if isinstance(node, nodes.Call) and isinstance(node.node, nodes.Getattr):
            method = node.node
            operands = _arguments(node)
            super().generic_visit(node)
            assert isinstance(method.node, nodes.Filter)
            method.node.args = [nodes.Const(f".{method.attr}"), *operands]
            return node
        watch = _operation(node)
        super().generic_visit(node)
        if watch:
            place, operation, operands = watch
            subject = getattr(node, place)
            setattr(node, place, nodes.Filter(subject, "watched", [nodes.Const(operation), *operands], [], None, None))
        return node


def _operation(node: nodes.Node) -> tuple[str, str, list[nodes.Expr]] | None:
    """The field that holds the node's subject, the operation's name, and copies of its other operands."""
    match node:
        case nodes.Compare(expr=nodes.Filter(name="length") as length, ops=[nodes.Operand(expr=nodes.Const(value=0))]):
            length.name = "length against 0"
            return None
        case nodes.Compare(ops=operands):
            name = operands[0].op if len(operands) == 1 else "chained comparison"
            return "expr", name, [copy.deepcopy(operand.expr, _shared(node)) for operand in operands]
        case nodes.Filter(name="length against 0"):
            node.name = "length"  # being empty or not is all that a comparison with 0 can tell
            return None
        case nodes.Test(name="string"):
            return "node", "is string", []
        case nodes.Filter() | nodes.Test():
            return "node", node.name, _arguments(node)
        case nodes.Getitem(arg=key):
            return "node", "[]", [] if isinstance(key, nodes.Slice) else [copy.deepcopy(key, _shared(node))]
        case nodes.Getattr(attr=name):
            return "node", ".", [nodes.Const(name)]
        case nodes.For():
            return "iter", "for", []
        case nodes.Mod(right=right):
            return "left", "%", [copy.deepcopy(right, _shared(node))]
    return None


def _arguments(node: nodes.Call | nodes.Filter | nodes.Test) -> list[nodes.Expr]:
    given = [*node.args, *(keyword.value for keyword in node.kwargs), node.dyn_args, node.dyn_kwargs]
    return [copy.deepcopy(argument, _shared(node)) for argument in given if argument is not None]


def _shared(node: nodes.Node) -> dict[int, object]:
    """Keeps `deepcopy` from copying the environment that every node points to."""
    return {id(node.environment): node.environment}


def _has_slot(value: object) -> bool:
    return SLOT.search(value if isinstance(value, str) else repr(value)) is not None
