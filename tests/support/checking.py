"""Check many scripts for the price of one start: each command is forked from a process that has the libraries."""

import gc
import json
import multiprocessing
import os
import tempfile
from pathlib import Path
from unittest import mock

_FAMILIES = ("auto", "bert", "distilbert", "gpt2", "llama", "qwen2", "roberta", "t5")
_LIBRARIES = [
    *("batchwright.cli", "batchwright.checks.script.run", "batchwright.dataset.dataset"),
    *("datasets", "deepspeed", "peft", "transformers.trainer_seq2seq"),
    *(f"transformers.models.{family}.modeling_{family}" for family in _FAMILIES),
]


def check(script, folder, *options):
    """The exit code and the report of the real command, run in `folder`."""
    forks = "forkserver" in multiprocessing.get_all_start_methods()
    context = multiprocessing.get_context("forkserver" if forks else "spawn")
    context.set_forkserver_preload(_LIBRARIES)
    with tempfile.TemporaryDirectory() as scratch:
        report, log = Path(scratch, "report.json"), Path(scratch, "log")
        arguments = ["check", "--json", str(report), *options, str(script)]
        process = context.Process(target=_command, args=(arguments, folder, log))
        with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""):  # the command hides them before torch is imported
            process.start()
        process.join()
        assert report.exists(), log.read_text(encoding="utf-8")
        return process.exitcode, json.loads(report.read_text(encoding="utf-8"))


def _command(arguments, folder, log):
    from batchwright.cli import main

    gc.freeze()  # a collection would copy every page of the libraries
    os.chdir(folder)
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    main(arguments)
