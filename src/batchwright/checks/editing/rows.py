"""Edits to the code that makes a Trainer's data sets: columns become rows, labels join their texts, eval follows train.

Each is read off the script's own expressions. Whether it cures is for the patched run to show.
"""

from __future__ import annotations

import ast
import copy
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING, Any

from batchwright.checks.code_lines import CodeLine, syntax
from batchwright.checks.editing import edits
from batchwright.checks.editing.edits import Edit
from batchwright.checks.editing.names import given_rows, tokenizer_call
from batchwright.checks.events import NotExamples, RawText
from batchwright.checks.raw_rows import columns_of

if TYPE_CHECKING:
    from batchwright.checks.observations import Observations

_MODEL_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
Written = tuple[str, ast.expr]
"""An expression, after the file that holds it."""


def as_examples(seen: Observations) -> list[Edit]:
    """For every split that is a set of columns or of splits."""
    made = []
    for facts in seen.row_facts:
        affected = facts.affected(NotExamples)
        given = given_rows(seen, facts.split.name)
        if not (affected and given and facts.split.for_trainer):
            continue
        fault = affected.fault
        source = edits.source_of(*given)
        if fault.splits:
            if facts.split.name == "train" in fault.splits:
                made.append(edits.replace(*given, f'{source}["train"]'))
        elif fault.type_name == "DataFrame":
            made += _as_dataset(seen, given, f"from_pandas({source})")
        elif isinstance(facts.split.dataset, Mapping):
            made += _as_dataset(seen, given, f"from_dict(dict({source}))")
        else:
            origin = _returned(seen, _assigned(seen, given))
            if columns := _named_columns(*origin):
                made += _as_dataset(seen, origin, f"from_dict({columns})")
    return list(dict.fromkeys(made))


def _as_dataset(seen: Observations, old: Written, call: str) -> list[Edit]:
    imports = (node for node in seen.nodes if isinstance(node, ast.ImportFrom) and node.module == "datasets")
    if names := [alias.asname or alias.name for node in imports for alias in node.names if alias.name == "Dataset"]:
        return [edits.replace(*old, f"{names[0]}.{call}")]
    file, node = old
    statement = edits.statement_at(CodeLine(file, node.lineno))
    assert statement is not None
    imported = edits.insert(file, statement, "from datasets import Dataset as HFDataset")  # torch has a Dataset too
    return [imported, edits.replace(*old, f"HFDataset.{call}")]


def _named_columns(file: str, node: ast.expr) -> str | None:
    """A tuple or a TensorDataset of columns, as a dict. One column may have a name that the model does not know."""
    match node:
        case ast.Tuple(elts=columns) | ast.List(elts=columns):
            pass
        case ast.Call(func=function, args=columns) if ast.unparse(function).endswith("TensorDataset"):
            pass
        case _:
            return None
    entries = dict[str, None]()
    names = []
    for column in columns:
        names.append(next((name for name in _MODEL_INPUTS if name in ast.unparse(column)), "labels"))
        if isinstance(column, ast.Subscript | ast.Attribute) and names[-1] != "labels":
            entries[f"**{edits.source_of(file, column.value)}"] = None  # all that the tokenizer gave
        else:
            entries[f'"{names[-1]}": {edits.source_of(file, column)}'] = None
    return f"{{{', '.join(entries)}}}" if "input_ids" in names and len(set(names)) == len(names) else None


def prepared_like_train(seen: Observations) -> list[Edit]:
    """Send raw eval rows through the function, or the `map`, that made the training rows."""
    raw = [facts.split.name for facts in seen.row_facts if facts.affected(RawText)]
    train = given_rows(seen, "train")
    held_out = given_rows(seen, "eval")
    if raw != ["eval"] or not (train and held_out):
        return []
    made = copy.deepcopy(_assigned(seen, train)[1])
    maps = [node for node in ast.walk(made) if isinstance(node, ast.Attribute) and node.attr == "map"]
    if maps:
        maps[-1].value = held_out[1]
    elif isinstance(made, ast.Call) and isinstance(made.func, ast.Name) and len(made.args) == 1:
        made.args = [held_out[1]]
    else:
        return []
    return [edits.replace(*held_out, ast.unparse(made))]


def with_labels(seen: Observations, classes: int) -> list[Edit]:
    """Where exactly one column beside the tokenized texts holds class numbers, it becomes their labels."""
    made = []
    for place, calls in seen.tokenizer_calls.items():
        call = tokenizer_call(seen, place)
        if not (place and call and call.args):
            continue
        beside = _columns_beside(*_assigned(seen, (place.file, call.args[0])), calls.variables)
        found = [code for code, values in beside if _are_classes(values, classes)]
        if len(found) != 1:
            continue
        match edits.statement_at(place):
            case ast.Assign(targets=[ast.Name(id=name)], value=value) as statement if value is call:
                made.append(edits.insert(place.file, statement, f'{name}["labels"] = {found[0]}', after=True))
            case _:
                joined = f'{{**{edits.source_of(place.file, call)}, "labels": {found[0]}}}'
                made.append(edits.replace(place.file, call, joined))
    return made


def _are_classes(values: list[object], classes: int) -> bool:
    numbers = all(isinstance(value, Integral) and not isinstance(value, bool) for value in values)
    return numbers and len(set(values)) > 1 and set(values) <= set(range(classes))


def _columns_beside(file: str, texts: ast.expr, variables: dict[str, Any]) -> Iterator[tuple[str, list[Any]]]:
    """Code that gives another column of the rows that gave the texts, and that column's values."""
    source = partial(edits.source_of, file)
    if isinstance(texts, ast.ListComp):
        loops = " ".join(
            " if ".join([f"for {source(loop.target)} in {source(loop.iter)}", *map(source, loop.ifs)])
            for loop in texts.generators
        )
        if any(isinstance(node, ast.Call) for loop in texts.generators for node in ast.walk(loop)):
            return  # no function of the user's is called
        for name in (loop.target.id for loop in texts.generators if isinstance(loop.target, ast.Name)):
            with suppress(Exception):
                columns = columns_of(eval(f"[{name} {loops}]", dict(variables)))
                yield from ((f"[{name}[{_key(key)}] {loops}]", values) for key, values in columns.items())
        return
    indexed = (node.value for node in ast.walk(texts) if isinstance(node, ast.Subscript) and _is_text(node.slice))
    for name in {node.id for node in indexed if isinstance(node, ast.Name)}:
        yield from ((f"list({name}[{_key(key)}])", values) for key, values in columns_of(variables.get(name)).items())


def _is_text(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and isinstance(node.value, str)


def _key(key: str | int) -> str:
    return f'"{key}"' if isinstance(key, str) and key.isidentifier() else repr(key)


def _assigned(seen: Observations, written: Written) -> Written:
    """For a variable, what it was last given."""
    file, node = written
    earlier = seen.files[: seen.files.index(file) + 1] if isinstance(node, ast.Name) and file in seen.files else []
    for one in reversed(earlier):
        statements = (other for other in syntax(one) if isinstance(other, ast.Assign))
        own = [other for other in statements if ast.unparse(other.targets[0]) == ast.unparse(node)]
        if before := [other for other in own if one != file or other.lineno < node.lineno]:
            return one, max(before, key=lambda other: other.lineno).value
    return written


def _returned(seen: Observations, written: Written) -> Written:
    """For a call of the script's own function, what that returns."""
    called = getattr(getattr(written[1], "func", None), "id", None)
    results = [
        (file, node.value)
        for file in seen.files
        for function in syntax(file)
        if isinstance(function, ast.FunctionDef) and function.name == called
        for node in ast.walk(function)
        if isinstance(node, ast.Return) and node.value
    ]
    return _assigned(seen, results[0]) if len(results) == 1 else written
