"""Rules of the source tree that no linter knows."""

import ast
from collections import Counter
from pathlib import Path

import batchwright
from batchwright.objectives import OBJECTIVES

PACKAGE = Path(batchwright.__file__).parent
TREES = {path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_bytes()) for path in PACKAGE.rglob("*.py")}


def test_no_two_classes_share_a_name():
    names = Counter(node.name for tree in TREES.values() for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_only_its_own_package_names_an_objective_or_its_class():
    classes = {type(objective).__name__ for objective in OBJECTIVES.values()}
    names = {*OBJECTIVES, "generate"}
    found = [
        f"{file}:{node.lineno}"
        for file, tree in TREES.items()
        if not file.startswith("objectives/")
        for parent in ast.walk(tree)
        if isinstance(parent, ast.Compare | ast.Dict | ast.MatchValue | ast.Subscript | ast.ImportFrom)
        for node in ast.walk(parent)
        if (isinstance(node, ast.Constant) and node.value in names)
        or (isinstance(node, ast.alias) and node.name in classes)
    ]
    assert found == []


def test_only_a_rule_makes_a_finding():
    calls = ((file, node) for file, tree in TREES.items() for node in ast.walk(tree) if isinstance(node, ast.Call))
    assert {file for file, call in calls if ast.unparse(call.func) == "Finding"} == {"checks/rules/base.py"}
