"""The shared scripts, each through the real command: every fault is named, and every twin passes."""

import json
import shutil
import subprocess

import pytest

from support.checking import check

pytestmark = [pytest.mark.slow, pytest.mark.hub]


@pytest.fixture(scope="module")
def results(shared, tmp_path_factory):
    cases = {path.parent: json.loads(path.read_text(encoding="utf-8")) for path in shared.glob("*cases/*/case.json")}
    assert cases
    work = tmp_path_factory.mktemp("cases")
    return lambda name: {folder.name: (case, *check((folder / name).resolve(), work)) for folder, case in cases.items()}


def test_every_faulty_script_has_all_its_faults_named(results):
    for name, (case, code, report) in results("train.py").items():
        severities = {finding["rule"]: finding["severity"] for finding in report["findings"]}
        assert severities.get(case["fault"]) in ("error", case.get("severity", "error")), name
        assert code == ("error" in severities.values()), name
        assert set(case["also"]) <= set(severities), name


def test_every_twin_exits_0_with_no_warning_of_its_siblings_faults(results):
    for name, (case, code, report) in results("fixed.py").items():
        assert code == 0, name
        assert not {finding["rule"] for finding in report["findings"]} & {case["fault"], *case["also"]}, name


def test_the_sound_scripts_are_followed_to_the_end(shared, tmp_path):
    for script in sorted(shared.resolve().glob("training-cases/sound/*.py")):
        code, report = check(script, tmp_path)
        assert (code, report["findings"]) == (0, []), script
        assert not any("rest of the loop" in note for note in report["not_covered"]), script


@pytest.mark.parametrize("case", ["qwen-sql", "t5-loop", "bert-deepspeed", "llama-collator"])
def test_the_patch_makes_a_founding_script_sound(case, shared, tmp_path):
    shutil.copy(shared / "cases" / case / "train.py", tmp_path)
    assert check("train.py", tmp_path, "--patch", "fix.diff")[0] == 1
    subprocess.run(["git", "apply", "fix.diff"], cwd=tmp_path, check=True)
    code, report = check("train.py", tmp_path)
    named = json.loads((shared / "cases" / case / "case.json").read_text(encoding="utf-8"))
    assert code == 0
    assert not {finding["rule"] for finding in report["findings"]} & {named["fault"], *named["also"]}
