import json

import pytest


def test_errors_exit_1_with_the_report_on_standard_output_and_in_json(run_cli, write_script, workspace):
    script = write_script("import sys\nprint('mine', sys.argv[1:])\nrows[3]['labels'] = 7")
    code, out, err = run_cli("check", "--json", "report.json", script, "--json", "--help")
    assert code == 1
    assert out.startswith("error: label-out-of-range  train.py:")
    assert "mine ['--json', '--help']" in err
    assert "Checking train rows" in err
    (finding,) = json.loads((workspace / "report.json").read_text(encoding="utf-8"))["findings"]
    assert list(finding) == ["rule", "severity", "message", "evidence", "location", "fix"]


def test_a_sound_script_exits_0_and_says_what_was_covered(run_cli, write_script):
    code, out, _ = run_cli("check", write_script(""))
    assert code == 0
    assert "All 24 train rows, through DataCollatorWithPadding." in out


@pytest.mark.parametrize(
    ("name", "text", "told"),
    [("train.py", "def (", "SyntaxError"), ("train.ipynb", "{", "Cannot read"), ("other.py", None, "no file")],
)
def test_what_cannot_be_checked_exits_2(name, text, told, run_cli, workspace):
    if text is not None:
        (workspace / name).write_text(text, encoding="utf-8")
    code, out, err = run_cli("check", name)
    assert code == 2
    assert told in out + err


def test_the_help_says_that_the_script_is_executed(run_cli):
    text = " ".join(run_cli("check", "--help")[1].split())
    assert "executes the script" in text
    assert "no sandbox" in text


@pytest.mark.parametrize("question", ["ragged-batch", "RuntimeError: stack expects each tensor to be equal size"])
def test_explain_takes_a_rule_or_an_error(question, run_cli):
    code, out, _ = run_cli("explain", question)
    assert code == 0
    assert out.startswith("ragged-batch")
    assert "DataCollatorWithPadding(tokenizer)" in out
    assert "DataCollatorForSeq2Seq(tokenizer, model=model)" in out


def test_explain_suggests_the_nearest_rule(run_cli):
    code, _, err = run_cli("explain", "raged-batch")
    assert code == 2
    assert "Did you mean ragged-batch?" in err


@pytest.mark.parametrize("more", [(), ("--overwrite",)])
@pytest.mark.parametrize("name", ["train.py", "rows.json"])
def test_the_report_never_replaces_the_script_or_its_arguments(name, more, run_cli, workspace):
    for file in ("train.py", "rows.json"):
        (workspace / file).write_text("[1]", encoding="utf-8")
    code, _, err = run_cli("check", "--json", name, *more, "train.py", "--data=rows.json")
    assert (code, (workspace / name).read_text(encoding="utf-8")) == (2, "[1]")
    assert "also an input" in err


def test_the_report_replaces_an_earlier_one_but_another_file_only_when_asked(run_cli, workspace):
    (workspace / "train.py").write_text("", encoding="utf-8")
    (report := workspace / "notes.json").write_text('{"mine": 1}', encoding="utf-8")
    assert "--overwrite" in run_cli("check", "--json", report, "train.py")[2]
    assert report.read_text(encoding="utf-8") == '{"mine": 1}'
    for more in (["--overwrite"], []):
        assert "before any training" in run_cli("check", "--json", report, *more, "train.py")[1]
    assert json.loads(report.read_text(encoding="utf-8"))["findings"] == []


@pytest.mark.parametrize(
    ("error", "name"),
    [
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 20.00 MiB", "out-of-memory"),
        ("RuntimeError: Expected all tensors to be on the same device, but found", "two-devices"),
        ("out of memory", "out-of-memory"),
    ],
)
def test_explain_knows_errors_that_no_rule_finds(error, name, run_cli):
    code, out, _ = run_cli("explain", error)
    assert (code, out.split()[0]) == (0, name)
