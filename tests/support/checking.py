"""Check many scripts for the price of one start: import the libraries once, then fork for each script.

python tests/support/checking.py OUT.json SCRIPT...     (where there is no fork, each script gets a process)
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path


def check_all(scripts, folder):
    """{script: (exit code, report)}, each from the real command, run in `folder`."""
    out = Path(folder) / "reports.json"
    subprocess.run([sys.executable, __file__, out, *scripts], cwd=folder, check=True)
    return {Path(script): tuple(result) for script, result in json.loads(out.read_text(encoding="utf-8")).items()}


def _check(script, report):
    arguments = ["check", "--json", str(report), script]
    with report.with_suffix(".log").open("w") as log:
        if not hasattr(os, "fork"):
            return subprocess.run([sys.executable, "-m", "batchwright", *arguments], stdout=log, stderr=log).returncode
        if child := os.fork():
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    from batchwright.cli import main

    try:
        main(arguments)
    except SystemExit as stop:
        os._exit(stop.code or 0)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    os._exit(99)


def _main(out, *scripts):
    import gc

    import datasets  # noqa: F401
    import peft  # noqa: F401
    from transformers import AutoModel, AutoTokenizer  # noqa: F401

    import batchwright.checks.script.run  # noqa: F401

    gc.freeze()
    results = {}
    for script in scripts:
        with tempfile.TemporaryDirectory() as folder:
            report = Path(folder) / "report.json"
            code = _check(script, report)
            log = report.with_suffix(".log").read_text(encoding="utf-8")
            results[script] = (code, json.loads(report.read_text()) if report.exists() else {"failure": log})
    Path(out).write_text(json.dumps(results), encoding="utf-8")


if __name__ == "__main__":
    _main(*sys.argv[1:])
