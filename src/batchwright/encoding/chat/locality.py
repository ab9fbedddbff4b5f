"""Prove from its source that a template writes each message from that message's neighbours and the first few alone.

Such a template writes the middle of a conversation the same way however the conversation goes on, and what it writes
at the end does not depend on that middle. So the middle can be left out when only the end is wanted.

It must have one loop over the messages, which prints directly and hands nothing from one message to the next. Beside
that loop it may only take messages at fixed places and compare their number with a constant. What changes as the
conversation grows (its last messages, the generation prompt) may be read only after the loop, or in its last round.
"""

from collections.abc import Iterator
from itertools import pairwise

from jinja2 import nodes

from batchwright.encoding.chat.template import ChatTemplate

Path = tuple[nodes.Node, ...]
"""A node, then its parent, and so on up to the template."""

_NEIGHBOURLY = ("first", "last", "previtem", "nextitem")
_KEEP_COUNT = ("cycler", "joiner")


class _NotLocal(Exception):
    pass


def reach_of(template: ChatTemplate) -> int | None:
    """How many messages it may look at from the start, from the end, or to either side. None if that is unproven."""
    try:
        return _Proof(template.compiled.environment.parse(template.source)).reach()
    except _NotLocal:
        return None


class _Proof:
    def __init__(self, tree: nodes.Template) -> None:
        self._paths = list(_walk((tree,)))
        self._lists, self._dropped = _names_for_the_messages(tree)
        loops = [path for path in self._paths if isinstance(path[0], nodes.For) and self._is_list(path[0].iter)]
        _require(len(loops) == 1)
        loop, *around = loops[0]
        assert isinstance(loop, nodes.For)
        _require(not (loop.test or loop.recursive) and all(isinstance(n, nodes.If | nodes.Template) for n in around))
        self._loop, self._farthest = loop, 0

    def reach(self) -> int:
        after_the_loop = False
        for path in self._paths:
            node, inside = path[0], any(each is self._loop for each in path)
            after_the_loop |= node is self._loop
            in_a_macro = any(isinstance(each, nodes.Macro) for each in path)
            sees_the_end = not in_a_macro and (self._in_the_last_round(path) if inside else after_the_loop)
            match node:
                case nodes.Name(ctx="load", name="add_generation_prompt"):
                    _require(sees_the_end or _asks_if_defined(path[1]))
                case nodes.Name(ctx="load", name="loop") if self._owner(path) is self._loop:
                    self._check_counter(path)
                case nodes.Name(ctx="load", name=name) if name in self._lists:
                    self._check_list(path, sees_the_end)
                case nodes.Name(name=name):
                    _require(name not in _KEEP_COUNT)
                case nodes.Break():
                    _require(self._owner(path) is not self._loop)
                case nodes.NSRef(name=name) if inside or in_a_macro:
                    _require(self._is_scratch(name))
        return self._farthest + self._dropped + 2

    def _is_list(self, node: nodes.Node) -> bool:
        return _source_of(node)[0] in self._lists

    def _owner(self, path: Path) -> nodes.For | None:
        """The loop whose `loop` this is."""
        pairs = pairwise(path)
        return next((up for node, up in pairs if isinstance(up, nodes.For) and any(node is n for n in up.body)), None)

    def _in_the_last_round(self, path: Path) -> bool:
        """Whether the node counts only where `loop.last` holds."""
        for depth, (node, up) in enumerate(pairwise(path)):
            guard: nodes.Node | None = None
            if isinstance(up, nodes.And) and _is_a_condition(path[depth + 1 :]):
                guard = up
            elif isinstance(up, nodes.If) and any(node is each for each in up.body):
                guard = up.test
            if guard and _needs_the_last_round(guard) and self._owner(path[depth + 1 :]) is self._loop:
                return True
        return False

    def _check_list(self, path: Path, sees_the_end: bool) -> None:
        node, up = path[:2]
        if isinstance(up, nodes.Getitem) and up.node is node and self._is_list(up):  # a slice is a list again
            return self._check_list(path[1:], sees_the_end)
        if isinstance(up, nodes.Getitem) and up.node is node:
            place = _whole_number(up.arg)
            _require(place is None or place >= 0 or sees_the_end)
            _require(place is not None or self._owner(path) is self._loop)
            self._note(_offset(up.arg) if place is None else place)
        elif isinstance(up, nodes.Filter) and up.name in ("length", "count"):
            self._note(_compared_with(path[1:]))
        elif isinstance(up, nodes.Assign):
            _require(
                isinstance(up.target, nodes.Name) and all(isinstance(n, nodes.If | nodes.Template) for n in path[2:])
            )
        else:
            _require(up is self._loop or _asks_if_defined(up) or _is_a_condition(path))
        return None

    def _check_counter(self, path: Path) -> None:
        counter, up = path[1:3]
        _require(isinstance(counter, nodes.Getattr))
        if isinstance(counter, nodes.Getattr) and counter.attr in _NEIGHBOURLY:
            return
        _require(_offset(counter) is not None)
        if isinstance(up, nodes.Mod) and _whole_number(up.right) == 2:  # an even number of messages is left out
            return
        index, holder = path[2:4] if _offset(up) is not None else (counter, up)
        if not (isinstance(holder, nodes.Getitem) and holder.arg is index and self._is_list(holder.node)):
            self._note(_compared_with(path[1:]))

    def _is_scratch(self, name: str) -> bool:
        """Whether every namespace of that name is made anew within the loop or within a macro."""
        stores = [p for p in self._paths if isinstance(p[0], nodes.Name) and p[0].name == name and p[0].ctx != "load"]
        return bool(stores) and all(
            _makes_a_namespace(path[1]) and any(n is self._loop or isinstance(n, nodes.Macro) for n in path)
            for path in stores
        )

    def _note(self, distance: int | None) -> None:
        _require(distance is not None)
        self._farthest = max(self._farthest, abs(distance or 0))


def _require(holds: bool) -> None:
    if not holds:
        raise _NotLocal


def _walk(path: Path) -> Iterator[Path]:
    """In the order of the source."""
    yield path
    for child in path[0].iter_child_nodes():
        yield from _walk((child, *path))


def _names_for_the_messages(tree: nodes.Template) -> tuple[set[str | None], int]:
    """Also the most messages that slices take off their start."""
    names: set[str | None] = {"messages"}
    assignments = [(a.target.name, a.node) for a in tree.find_all(nodes.Assign) if isinstance(a.target, nodes.Name)]
    while added := {name for name, value in assignments if _source_of(value)[0] in names} - names:
        names |= added
    slices = map(_source_of, tree.find_all(nodes.Getitem))
    return names, sum(dropped for name, dropped in slices if name in names)


def _source_of(node: nodes.Node) -> tuple[str | None, int]:
    """For `name` and `name[3:]`, the name and how many items are dropped."""
    match node:
        case nodes.Name(name=name):
            return name, 0
        case nodes.Getitem(node=whole, arg=nodes.Slice(start=nodes.Const(value=int(start)), stop=None, step=None)):
            source, dropped = _source_of(whole)
            return source, dropped + start
    return None, 0


def _whole_number(node: nodes.Node) -> int | None:
    match node:
        case nodes.Const(value=int(number)):
            return number
        case nodes.Neg(node=nodes.Const(value=int(number))):
            return -number
    return None


def _offset(node: nodes.Node) -> int | None:
    """For `loop.index0` or `loop.index`, plus or minus a constant: at most how far that is from the message."""
    match node:
        case nodes.Getattr(node=nodes.Name(name="loop"), attr="index0" | "index" as attribute):
            return int(attribute == "index")
        case nodes.Add() | nodes.Sub() if isinstance(node.left, nodes.Getattr):
            start, step = _offset(node.left), _whole_number(node.right)
            return None if start is None or step is None else start + abs(step)
    return None


def _compared_with(path: Path) -> int | None:
    node, up = path[:2]
    if isinstance(up, nodes.Compare) and up.expr is node and len(up.ops) == 1:
        return _whole_number(up.ops[0].expr)
    return None


def _is_a_condition(path: Path) -> bool:
    node, up = path[:2]
    if isinstance(up, nodes.And | nodes.Or):
        return _is_a_condition(path[1:])
    return isinstance(up, nodes.Not) or (isinstance(up, nodes.If | nodes.CondExpr) and up.test is node)


def _needs_the_last_round(test: nodes.Node) -> bool:
    match test:
        case nodes.And(left=left, right=right):
            return _needs_the_last_round(left) or _needs_the_last_round(right)
        case nodes.Getattr(node=nodes.Name(name="loop"), attr="last"):
            return True
    return False


def _asks_if_defined(node: nodes.Node) -> bool:
    return isinstance(node, nodes.Test) and node.name in ("defined", "undefined")


def _makes_a_namespace(node: nodes.Node) -> bool:
    match node:
        case nodes.Assign(node=nodes.Call(node=nodes.Name(name="namespace"))):
            return True
    return False
