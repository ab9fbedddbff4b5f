"""Say a fix in the script's own names, with the imports that it needs."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from batchwright.checks.code_lines import CodeLine, syntax
from batchwright.checks.editing import edits

if TYPE_CHECKING:
    from batchwright.checks.observations import Observations

_IMPORTS = {
    "torch": "import torch",
    "np": "import numpy as np",
    "datasets": "import datasets",
    "cross_entropy": "from torch.nn.functional import cross_entropy",
    **{name: f"from peft import {name}" for name in ("LoraConfig", "PeftModel", "get_peft_model")},
}
_USED = r"(?<![\w.\"'])({})(?![\w\"']|=(?!=))"


def note_names(seen: Observations, scopes: Iterable[Mapping[str, object]], optimizers: Iterable[object] = ()) -> None:
    """`scopes` are the script's variables, innermost first."""
    variables = [pair for scope in scopes for pair in list(scope.items()) if not pair[0].startswith("_")]
    model = seen.profile.model if seen.profile else None
    things = {"tokenizer": seen.encoding_tokenizer, "model": model, "optimizer": next(iter(optimizers), None)}
    for role, thing in things.items():
        names = [name for name, value in variables if value is thing and thing is not None]
        seen.names |= {role: role if role in names else names[0]} if names else {}


def feeding_call(seen: Observations, split: str = "train") -> tuple[CodeLine, ast.Call, bool] | None:
    """The call that was given the split's rows, and whether it made a Trainer and not a DataLoader."""
    found = next((facts.split for facts in seen.row_facts if facts.split.name == split), None)
    place = None if found is None else seen.lines.trainer if found.for_trainer else found.loader_place
    ending = "Trainer" if found and found.for_trainer else "DataLoader"
    calls = [call for call in edits.around(place, ast.Call) if place and call.lineno == place.line]
    calls = [call for call in calls if isinstance(call.func, ast.Name) or ast.unparse(call.func).endswith(ending)]
    call = max(calls, key=lambda call: (ast.unparse(call.func).endswith(ending), len(call.keywords)), default=None)
    return (place, call, ending == "Trainer") if place and call else None


def given_rows(seen: Observations, split: str) -> tuple[str, ast.expr] | None:
    """The argument that hands the split's rows to the Trainer or the DataLoader, after its file."""
    if (fed := feeding_call(seen, split)) is None:
        return None
    place, call, for_trainer = fed
    keyword, position = ("train_dataset", 3) if split == "train" else ("eval_dataset", 4)
    given = edits.argument(call, keyword, position) if for_trainer else edits.argument(call, "dataset", 0)
    return (place.file, given) if given else None


def after_making(role: str, seen: Observations, code: str) -> list[edits.Edit]:
    """Put code after the last statement that loads the tokenizer or the model."""
    name = seen.names.get(role)
    assigned = [(file, node) for file in seen.files for node in syntax(file) if isinstance(node, ast.Assign)]
    made = [(file, node) for file, node in assigned if ast.unparse(node.targets[0]) == name]
    return [edits.insert(file, node, in_own_names(code, seen), after=True) for file, node in made[-1:]]


def tokenizer_call(seen: Observations, place: CodeLine | None) -> ast.Call | None:
    name = seen.names.get("tokenizer", "tokenizer")
    calls = edits.around(place, ast.Call)
    return next((call for call in calls if ast.unparse(call.func).removesuffix(".encode").endswith(name)), None)


def in_own_names(code: str, seen: Observations, split: str | None = None) -> str:
    names = dict(seen.names)
    if split and (given := given_rows(seen, split)) and isinstance(given[1], ast.Name | ast.Subscript | ast.Attribute):
        names["dataset"] = ast.unparse(given[1])
    lines = []
    used = set[str]()
    for line in code.split("\n"):
        statement, mark, remark = line.partition("#")
        if not statement.lstrip().startswith(("from ", "import ")):
            used |= set(re.findall(_USED.format(r"[A-Za-z_]\w*"), statement))
            statement = re.sub(_USED.format(r"[a-z]+"), lambda found: names.get(found[0], found[0]), statement)
        lines.append(statement + mark + remark)
    known = {(node.asname or node.name) for node in seen.nodes if isinstance(node, ast.alias)}
    imports = [needed for name in sorted(used - known) if (needed := _import_of(name)) and needed not in lines]
    return "\n".join([*imports, *lines])


def _import_of(name: str) -> str | None:
    if name.startswith(("DataCollator", "AutoTokenizer")):
        return f"from transformers import {name}"
    return _IMPORTS.get(name)
