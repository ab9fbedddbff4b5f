"""Run a script as `python script.py` would, under guards, and check it where its training begins."""

import io
import linecache
import os
import sys
import types
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr, redirect_stdout, suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any, NoReturn

import torch
import transformers
from accelerate import Accelerator

from batchwright.checks.findings import Report
from batchwright.checks.patching import Patches, changed
from batchwright.checks.places import here, is_users
from batchwright.checks.script.arguments import watch_arguments
from batchwright.checks.script.devices import substitute_devices
from batchwright.checks.script.files import FileGuard
from batchwright.checks.script.services import Inert, hold_back_services
from batchwright.checks.script.source import Piece, read_pieces
from batchwright.checks.script.weights import substitute_loading
from batchwright.checks.subject import Options, Subject
from batchwright.checks.subjects.loop import LoopWatch
from batchwright.checks.subjects.trainer import examine_trainer, note_places
from batchwright.checks.tokenization import watch_maps, watch_tokenizers
from batchwright.checks.verdict import report_of

Original = Callable[..., Any]
_NO_TRAINING = "The script {} before any training began: no Trainer was made, and no loop called backward()."


class _Checked(BaseException):
    """Ends the script. It is no Exception, so that the script's own handlers let it pass."""


def check_script(path: Path, arguments: Sequence[str], options: Options) -> Report:
    path = path.absolute()
    pieces = read_pieces(path)
    subject = Subject(options, files=[piece.name for piece in pieces], source="\n".join(piece.text for piece in pieces))
    with Patches() as patches:
        _become_main(patches, path, arguments)
        failure = None
        try:
            failure = _Run(subject, patches).through(pieces)
        except Exception as error:
            error.add_note("(in the checker itself; please report this)")
            subject.other_crashes.append(error)
    return report_of(subject, failure)


def _become_main(patches: Patches, path: Path, arguments: Sequence[str]) -> None:
    main = types.ModuleType("__main__")
    vars(main).update(__file__=str(path))
    if path.suffix.lower() == ".ipynb":
        vars(main).update(display=print, get_ipython=Inert)
    patches.callback(sys.modules.__setitem__, "__main__", sys.modules["__main__"])
    sys.modules["__main__"] = main
    patches.callback(os.chdir, Path.cwd())
    patches.set(sys, "argv", [str(path), *arguments])
    patches.set(sys, "path", [str(path.parent), *sys.path])
    patches.wrap(SourceFileLoader, "set_data", _cache_libraries_only)
    patches.set(sys, "stdin", io.StringIO())
    patches.enter_context(redirect_stdout(sys.stderr))
    # Programs that the script starts inherit the descriptors, not the objects.
    with suppress(OSError), open(os.devnull, "rb") as nothing:  # noqa: PTH123
        for descriptor, stand_in in ((0, nothing.fileno()), (1, 2)):
            saved = os.dup(descriptor)
            patches.callback(os.close, saved)
            patches.callback(os.dup2, saved, descriptor)
            os.dup2(stand_in, descriptor)


def _cache_libraries_only(original: Original, loader: SourceFileLoader, *args: Any, **kwargs: Any) -> None:
    """No __pycache__ appears beside the user's modules."""
    if not is_users(loader.path):
        original(loader, *args, **kwargs)


class _Run:
    def __init__(self, subject: Subject, patches: Patches) -> None:
        self._subject, self._patches = subject, patches
        self._trainer: Any = None
        self._evaluation_error: Exception | None = None
        self._begun = self._done = False
        self._loop = LoopWatch(subject, self._begin, self._stop)
        self._files = FileGuard(subject)
        for install in (hold_back_services, watch_arguments, substitute_loading, watch_tokenizers, watch_maps):
            install(patches, subject)
        self._files.install(patches)
        substitute_devices(patches, subject)
        self._loop.watch(patches)
        self._watch_trainers()
        self._watch_saving()

    def through(self, pieces: list[Piece]) -> str | None:
        """Gives the reason if nothing could be checked."""
        subject, ending = self._subject, "ended"
        try:
            for piece in pieces:
                self._execute(piece)
        except _Checked:
            return None
        except SystemExit as stop:
            ending = f"exited ({stop.code})" if stop.code else ending
        except Exception as error:
            if not self._done:
                self._after_crash(error)
            return None
        if self._done:
            return None
        if self._trainer is not None:
            subject.not_covered(f"The script {ending} without calling train(); its last Trainer was checked.")
            self._examine(self._trainer)
        elif self._loop.has_trained:
            self._loop.ended()
        else:
            return _NO_TRAINING.format(ending)
        return None

    def _execute(self, piece: Piece) -> None:
        for line in piece.skipped:
            self._subject.not_covered(f"Skipped in {Path(piece.name).name}: {line}")
        linecache.cache[piece.name] = (len(piece.text), None, piece.text.splitlines(keepends=True), piece.name)
        exec(compile(piece.text, piece.name, "exec", dont_inherit=True), vars(sys.modules["__main__"]))

    def _after_crash(self, error: Exception) -> None:
        subject = self._subject
        if isinstance(error, EOFError):
            error.add_note("(standard input is closed during a check)")
        if self._trainer is not None and self._trainer.train_dataset is not None:
            self._examine(self._trainer)
            if not (error is self._evaluation_error and report_of(subject).exit_code):
                subject.other_crashes.append(error)
        elif self._loop.has_material:
            self._loop.crashed(error)
        else:
            subject.other_crashes.append(error)
            subject.not_covered("The data, the model and the training step: the script crashed before them.")

    def _begin(self) -> None:
        """From here on the script only reports and saves, which a check has no use for."""
        self._begun = True
        self._patches.enter_context(redirect_stdout(io.StringIO()))
        self._patches.enter_context(redirect_stderr(sys.stdout))
        self._patches.wrap(transformers.GenerationMixin, "generate", lambda *_, **__: self._loop.finish(complete=False))

    def _stop(self) -> NoReturn:
        self._begun = self._done = True
        raise _Checked

    def _examine(self, trainer: Any) -> None:
        self._loop.spy.paused = True
        self._subject.ledgers.clear()
        self._subject.step_crashes.clear()
        examine_trainer(self._subject, trainer)

    def _watch_trainers(self) -> None:
        def made(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> None:
            original(trainer, *args, **kwargs)
            self._trainer = trainer
            note_places(self._subject, here())

        def train(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> NoReturn:
            if not self._done:
                self._subject.places["training"] = here()
                self._examine(trainer)
                self._subject.not_covered(f"Whatever follows train() at {here()}.")
            self._stop()

        def predict(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                with changed(self._loop.spy, "paused", True):
                    return original(trainer, *args, **kwargs)
            except Exception as error:
                self._evaluation_error = error
                raise

        self._patches.wrap(transformers.Trainer, "__init__", made)
        self._patches.wrap(transformers.Trainer, "train", train)
        self._patches.wrap(transformers.Trainer, "predict", predict)
        self._patches.wrap(transformers.Trainer, "evaluate", predict)

    def _watch_saving(self) -> None:
        def unless_begun(original: Original, *args: Any, **kwargs: Any) -> Any:
            return None if self._begun else original(*args, **kwargs)

        def watch(owner: Any) -> None:
            self._patches.wrap(owner, "save_pretrained", self._files.save_folder)
            self._patches.wrap(owner, "save_pretrained", unless_begun)

        watch(transformers.PreTrainedModel)
        watch(transformers.PreTrainedTokenizerBase)
        self._patches.when_imported("peft", lambda peft: watch(peft.PeftModel))
        for owner, name in ((torch, "save"), (Accelerator, "save_state"), (transformers.Trainer, "save_model")):
            self._patches.wrap(owner, name, unless_begun)
