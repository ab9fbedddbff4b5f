"""The shared scripts, each through the real command: every fault is named, and every twin passes."""

import json

import pytest

from support.checking import check_all

pytestmark = [pytest.mark.slow, pytest.mark.hub]


@pytest.fixture(scope="module")
def results(shared, tmp_path_factory):
    cases = {path.parent: json.loads(path.read_text(encoding="utf-8")) for path in shared.glob("cases/*/case.json")}
    assert cases
    scripts = [(folder / name).resolve() for folder in cases for name in ("train.py", "fixed.py")]
    reports = check_all(scripts, tmp_path_factory.mktemp("cases"))
    return lambda name: {folder.name: (case, *reports[(folder / name).resolve()]) for folder, case in cases.items()}


def test_every_faulty_script_exits_1_with_all_its_faults_named(results):
    for name, (case, code, report) in results("train.py").items():
        severities = {finding["rule"]: finding["severity"] for finding in report["findings"]}
        assert (code, severities.get(case["fault"])) == (1, "error"), name
        assert set(case["also"]) <= set(severities), name


def test_every_twin_exits_0_with_no_warning_of_its_siblings_faults(results):
    for name, (case, code, report) in results("fixed.py").items():
        assert code == 0, name
        assert not {finding["rule"] for finding in report["findings"]} & {case["fault"], *case["also"]}, name
