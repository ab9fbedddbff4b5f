"""Rules of the source tree that no linter knows."""

import ast
import graphlib
from pathlib import Path

import grimp

import batchwright

PACKAGE = Path(batchwright.__file__).parent
TREES = {path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_bytes()) for path in PACKAGE.rglob("*.py")}


def test_only_a_rule_makes_a_finding():
    calls = ((file, node) for file, tree in TREES.items() for node in ast.walk(tree) if isinstance(node, ast.Call))
    assert {file for file, call in calls if ast.unparse(call.func) == "Finding"} == {"checks/rules/base.py"}


def test_no_import_runs_in_a_circle_not_even_one_for_types():
    graph = grimp.build_graph("batchwright", cache_dir=None)
    graphlib.TopologicalSorter(
        {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    ).prepare()
    assert len(graph.modules) == len(TREES)
