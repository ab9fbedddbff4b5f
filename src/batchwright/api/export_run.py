"""The stages of `export`. The model is written aside, and moved into place only once it is verified."""

import dataclasses
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from batchwright.api.opening import Opened
from batchwright.errors import BatchwrightError
from batchwright.example import Objective
from batchwright.inference import exporting
from batchwright.inference.batches import tolerance
from batchwright.inference.recipes import head_task
from batchwright.model_info import adapter_base
from batchwright.modeling.anatomy import without_adapter
from batchwright.modeling.loading import LABELLED
from batchwright.options.inference import ExportOptions
from batchwright.reports.model_card import model_card
from batchwright.run_folder import write_atomically, write_record
from batchwright.tasks.registry import objective_of
from batchwright.training import folder as folders
from batchwright.training.hardware import DTYPES
from batchwright.training.quiet import quietly


class Export:
    def __init__(self, run: str, folder: Path, options: ExportOptions) -> None:
        self.folder, self._run, self._options = folder, run, options
        # Weights are rounded last, so that the merge is exact and the check sees what the rounding costs.
        reading = "fp32" if options.precision == "fp32" else "auto"
        values = {"precision": reading, "trust_remote_code": options.trust_remote_code}
        self._opened = opened = Opened.of(run, None, values)
        self._recipe, self._base = opened.stored_recipe, adapter_base(run)
        self._labels = self._recipe.labels if self._recipe else ()
        self._objective = self._recipe.objective if self._recipe else self._guess_objective()
        self._refuse_to_replace()
        if self._base and not self._recipe and self._objective in LABELLED and not opened.info.head_labels:
            self._size_the_head()

    def carry_out(self) -> tuple[list[str], float]:
        """Gives the model's files, and how far its logits are from the run's."""
        with (
            folders.locked(self.folder),
            folders.writing_to(self.folder),
            tempfile.TemporaryDirectory(dir=self.folder, prefix=".export", ignore_cleanup_errors=True) as scratch,
            quietly(),
        ):
            staging = Path(scratch)
            verify = self._save(staging)
            difference = verify()
            files = sorted(path.relative_to(staging).as_posix() for path in staging.rglob("*") if path.is_file())
            self._move_in(staging, files)
        return files, difference

    def _guess_objective(self) -> Objective:
        info = self._opened.info
        if task := head_task(info):
            return objective_of(task, info)
        return exporting.adapter_objective(self._run, info) if self._base else exporting.language_objective(info)

    def _size_the_head(self) -> None:
        """PEFT saves a classifier's head, but neither its size nor its labels."""
        named = self._opened.info.config_labels
        outputs = exporting.head_outputs(self._run) or len(named)
        if outputs == 1 and self._objective == "classify":
            self._objective = "regress"
            return
        numbered = tuple(f"LABEL_{index}" for index in range(outputs))
        self._labels = named if len(named) == outputs else numbered
        if self._labels == numbered:
            self._opened.notify(f"The adapter does not name its {outputs} labels. Set id2label in the new config.json.")

    def _refuse_to_replace(self) -> None:
        for source, what in ((self._run, "the model to export"), (self._base, "the adapter's base model")):
            if source and self.folder.is_dir() and Path(source).is_dir() and self.folder.samefile(source):
                raise BatchwrightError(f"{self.folder} holds {what}.", "Choose another --output-dir.")
        if not self._options.overwrite and (found := folders.occupants(self.folder)):
            raise BatchwrightError(
                f"{self.folder} already holds {', '.join(found[:4])}.", "Pass --overwrite, or choose another folder."
            )

    def _save(self, staging: Path) -> Callable[[], float]:
        """Gives the check, to run once this copy of the weights is freed."""
        info, recipe = self._opened.info, self._recipe
        model = self._opened.load_trained(self._objective, self._labels)
        inputs = exporting.trial_inputs(info, recipe.template_token_ids + recipe.stop_token_ids if recipe else ())
        expected, allowed = exporting.outputs(model, self._objective, inputs), tolerance(without_adapter(model))
        if self._base and getattr(model, "is_quantized", False):
            del model
            model = self._over_rounded_weights(self._base)
        model = exporting.merged(model)
        computed_in = model.dtype
        if self._options.precision != "auto" and not getattr(model, "is_quantized", False):
            model = model.to(DTYPES[self._options.precision])
            allowed = max(allowed, tolerance(model))
        if self._objective in ("causal", "seq2seq"):
            exporting.set_generation(model, Path(self._run), recipe.stop_token_ids if recipe else ())
        if recipe and recipe.chat_template is not None:
            info.tokenizer.chat_template = recipe.chat_template
        model.save_pretrained(staging)
        info.tokenizer.save_pretrained(staging)
        loading = {"device": model.device, "dtype": model.dtype, "trust_remote_code": self._options.trust_remote_code}
        return partial(exporting.verify, staging, self._objective, inputs, expected, allowed, computed_in, **loading)

    def _over_rounded_weights(self, base: str) -> Any:
        """The adapter learned beside the 4-bit weights, so it is merged into those, written out in full."""
        import peft

        model = dataclasses.replace(self._opened, model=base).load(self._objective, self._labels).model
        return peft.PeftModel.from_pretrained(model.dequantize(), self._run)

    def _move_in(self, staging: Path, files: list[str]) -> None:
        stale = [name for name in folders.occupants(self.folder) if name not in files and not name.endswith("/")]
        for name in files:
            (self.folder / name).parent.mkdir(exist_ok=True)
            (staging / name).replace(self.folder / name)
        for name in stale:
            (self.folder / name).unlink(missing_ok=True)
        if record := self._opened.record:
            record = dataclasses.replace(record, files=files, settings=record.settings | {"four_bit": False})
            write_record(self.folder, record)
            write_atomically(self.folder / "README.md", model_card(record, self.folder.resolve().name))
