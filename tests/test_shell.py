import os
import subprocess
from types import SimpleNamespace

import pytest

from batchwright import shell


@pytest.mark.skipif(os.name == "nt", reason="needs a POSIX shell")
@pytest.mark.parametrize("value", ["a $(date)", "it's `x`", 'a "b"\\n{c}', "a;b|c>d", "", "-x y"])
def test_a_suggested_value_reaches_the_program_as_it_is(value):
    typed = f"printf '%s\\0' {shell.option('--input', value)}"
    words = subprocess.run(typed, shell=True, capture_output=True, text=True, check=True).stdout.split("\0")[:-1]
    assert words == ([f"--input={value}"] if value.startswith("-") else ["--input", value])


@pytest.mark.parametrize(
    ("parent", "word", "typed"),
    [
        ("cmd.exe", r"runs\a.jsonl", r"runs\a.jsonl"),
        ("cmd.exe", "{question}", '"{question}"'),
        ("pwsh.exe", "<tool>", '"<tool>"'),
        ("pwsh.exe", "it's $5", "'it''s $5'"),
        ("pwsh.exe", 'say "a"', "'say \"a\"'"),
        ("powershell.exe", 'say "a"', "'say \\\"a\\\"'"),
        ("cmd.exe", 'say "<a>" $5', '"say ""<a>"" $5"'),
        ("cmd.exe", "%PATH%", '""^%"PATH"^%""'),
        ("cmd.exe", "my runs\\", '"my runs\\\\"'),
    ],
)
def test_on_windows_a_word_is_closed_to_the_shell_that_started_us(monkeypatch, parent, word, typed):
    monkeypatch.setattr(shell, "os", SimpleNamespace(name="nt"))
    monkeypatch.setattr("psutil.Process.parents", lambda _: [SimpleNamespace(name=lambda: parent)])
    assert shell.command([word]) == typed
