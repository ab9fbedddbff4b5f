import subprocess
import sys

import pytest

from batchwright import BatchwrightError
from batchwright.cli import _take_debug, main


def test_help_imports_no_heavy_library():
    program = "import sys\nfrom batchwright.cli import build_app\nbuild_app()\nprint(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert "batchwright.commands.train" in loaded
    assert not {"torch", "transformers", "datasets", "numpy", "pyarrow"} & set(loaded)


def test_a_mistake_exits_2_with_its_cure_and_debug_shows_the_traceback(run_cli):
    arguments = ["train", "model", "data", "--batch-size", "0"]
    code, out, error = run_cli(*arguments)
    assert (code, out) == (2, "")
    assert "--batch-size cannot be 0" in error and "at least 1" in error
    with pytest.raises(BatchwrightError):
        main([*arguments, "--debug"])


def test_debug_after_a_checked_script_belongs_to_the_script():
    assert _take_debug(["check", "train.py", "--debug"]) == (False, ["check", "train.py", "--debug"])
    assert _take_debug(["check", "--debug", "train.py"]) == (True, ["check", "train.py"])
