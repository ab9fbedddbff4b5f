import os
import subprocess

import pytest

from batchwright import shell


@pytest.mark.skipif(os.name == "nt", reason="needs a POSIX shell")
@pytest.mark.parametrize("value", ["a $(date)", "it's `x`", 'a "b"\\n{c}', "a;b|c>d", "", "-x y"])
def test_a_suggested_value_reaches_the_program_as_it_is(value):
    typed = f"printf '%s\\0' {shell.option('--input', value)}"
    words = subprocess.run(typed, shell=True, capture_output=True, text=True, check=True).stdout.split("\0")[:-1]
    assert words == ([f"--input={value}"] if value.startswith("-") else ["--input", value])
