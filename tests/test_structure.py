"""Rules of the source tree that no linter knows."""

import ast
from pathlib import Path

import batchwright

PACKAGE = Path(batchwright.__file__).parent
TREES = {path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_bytes()) for path in PACKAGE.rglob("*.py")}


def test_only_a_rule_makes_a_finding():
    calls = ((file, node) for file, tree in TREES.items() for node in ast.walk(tree) if isinstance(node, ast.Call))
    assert {file for file, call in calls if ast.unparse(call.func) == "Finding"} == {"checks/rules/base.py"}
