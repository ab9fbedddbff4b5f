"""What `predict` and `evaluate` do first: find the model's run, the rows, the recipe, and a device."""

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from batchwright.data.rows import Table
from batchwright.data.sources import open_splits
from batchwright.errors import BatchwrightError
from batchwright.example import Objective
from batchwright.inference.batches import Budget
from batchwright.inference.origin import find_record
from batchwright.inference.predictor import Predictor
from batchwright.inference.recipes import head_task, recipe_for
from batchwright.model_info import ModelInfo, adapter_base, describe_model
from batchwright.modeling.anatomy import without_adapter
from batchwright.modeling.loading import Loaded, auto_class, has_head, load_model
from batchwright.modeling.size import measure
from batchwright.options.data import DataOptions
from batchwright.options.declare import build, flag
from batchwright.options.inference import TRAINING_ONLY, InferenceOptions
from batchwright.preparation.preamble import Preamble
from batchwright.preparation.recipe import Recipe
from batchwright.reports.console import print_notice
from batchwright.run_folder import RunRecord
from batchwright.training import hardware

_WEIGHTS_SHARE = 0.6


@dataclass
class Opened:
    """A model whose weights have not been read yet."""

    model: Any
    info: ModelInfo
    record: RunRecord | None
    options: DataOptions
    speed: InferenceOptions
    _said: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, model: Any, tokenizer: Any, values: Mapping[str, Any]) -> "Opened":
        if idle := [name for name in TRAINING_ONLY if values.get(name) is not None]:
            raise BatchwrightError(f"{flag(idle[0])} is for training.", "Give the rows as DATA, or choose a --split.")
        options = build(DataOptions, values)
        info = describe_model(model, tokenizer or _base_tokenizer(model), trust_remote_code=options.trust_remote_code)
        if not isinstance(model, str | Path):
            config = copy.deepcopy(info.config)
            config.architectures = [type(without_adapter(model)).__name__]
            info = dataclasses.replace(info, config=config)
        return cls(model, info, find_record(model), options, build(InferenceOptions, values))

    @property
    def stored_recipe(self) -> Recipe | None:
        return None if self.record is None else Recipe.from_json(self.record.recipe)

    @property
    def preamble(self) -> Preamble:
        return self.record.preamble if self.record and self.options.task in (None, "generate") else {}

    def notify(self, sentence: str) -> None:
        if sentence not in self._said:
            self._said.add(sentence)
            print_notice(sentence)

    def table(self, data: Any, *, by_line: bool = False) -> Table:
        """The held-out split, where the data has one and --split names no other.

        `by_line`: a plain text file gives a row for each line, even to a model of running text.
        """
        stored, options = self.stored_recipe, self.options
        task = options.task or (stored.columns.task if stored else head_task(self.info))
        options = dataclasses.replace(options, task="generate" if by_line else task)
        if stored is not None and not options.input:
            options = dataclasses.replace(options, input=tuple(map(str, stored.columns.inputs)))
        splits = None
        with suppress(BatchwrightError):
            splits = open_splits(data, self._with_stored_reading(data, options))
        if splits is None or not splits.main.sample:  # new rows need not be nested as the training file was
            splits = open_splits(data, options)
        table = splits.main
        if splits.eval is not None and options.split is None:
            table = splits.eval
            self.notify(f"Reading the held-out split {splits.eval_name!r}: {table.name}. --split chooses another.")
            if table.name == splits.main.name:  # what was said of the one file is not repeated for its second split
                table = dataclasses.replace(table, notices=(*splits.main.notices, *table.notices))
        elif options.split is None and self.is_training_data(data):
            self.notify("The model was trained on these rows, so they say little about new ones.")
        for sentence in table.notices:
            self.notify(sentence)
        return table

    def recipe(self, table: Table, *, need_target: bool) -> Recipe:
        recipe = recipe_for(self.info, self.stored_recipe, table, self.options, need_target=need_target)
        self.notify(f"Task: {recipe.columns.task}; {recipe.columns.describe()}")
        for sentence in recipe.columns.notices:
            self.notify(sentence)
        plain = recipe.columns.task == "generate" and not recipe.columns.conversational
        if plain and self.record is None and self.info.tokenizer.chat_template:
            self.notify("The model's chat template is not used. If it was tuned for chat, pass --as-chat.")
        return recipe

    def load(self, objective: Objective, labels: Sequence[str]) -> Loaded:
        """A loaded model is used as it is, on its own device and in its own precision."""
        if not isinstance(self.model, str | Path):
            _require_head(self.model, objective)
            return Loaded(self.model, [], ())
        machine = hardware.detect(distributed=False)
        four_bit = self.speed.four_bit
        if four_bit is None:
            four_bit = bool(self.record and self.record.settings.get("four_bit"))
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(self.options.seed)  # for a new head
            return load_model(
                self.model,
                self.info,
                objective,
                labels=labels,
                dtype=hardware.DTYPES[self._precision(objective, labels, machine)],
                four_bit=four_bit,
                device=torch.device(machine.device),
                trust_remote_code=self.options.trust_remote_code,
            )

    def load_trained(self, objective: Objective, labels: Sequence[str]) -> Any:
        loaded = self.load(objective, labels)
        if loaded.new_parameters:
            raise self.no_head()
        return loaded.model

    def no_head(self) -> BatchwrightError:
        return BatchwrightError(
            f"{self.info.name} has no trained head for this task.", "Train it first, or choose another --task."
        )

    def predictor(self, model: Any, recipe: Recipe, most_tokens: int | None = None) -> Predictor:
        machine = hardware.detect(distributed=False)
        if model.device.type == "cuda":
            budget = Budget(self.speed.batch_size, pass_tokens=8192, cache_bytes=machine.device_memory // 4)
        else:
            budget = Budget(self.speed.batch_size, cache_bytes=min(Budget.cache_bytes, machine.host_memory // 4))
        most_tokens = most_tokens or self.options.max_target_length
        return Predictor(model, self.info, recipe, budget, self.notify, most_tokens, expects=tuple(self.preamble))

    def is_training_data(self, data: Any) -> bool:
        trained_on = self.record and self.record.data
        return (
            bool(trained_on) and isinstance(data, str | Path) and trained_on in (str(data), str(Path(data).resolve()))
        )

    def _with_stored_reading(self, data: Any, options: DataOptions) -> DataOptions:
        stored = self.record.data_options if self.record else {}
        names = ("records", "subset", "encoding", "first_row") if self.is_training_data(data) else ("records",)
        inherited: dict[str, Any] = {name: stored.get(name) for name in names if not getattr(options, name)}
        return dataclasses.replace(options, **inherited)

    def _precision(self, objective: Objective, labels: Sequence[str], machine: hardware.Hardware) -> str:
        if self.speed.precision != "auto":
            return hardware.choose_precision(self.speed.precision, machine, self.info.config)
        size = measure(self.info, objective, labels, trust_remote_code=self.options.trust_remote_code)
        if 4 * size.parameters <= _WEIGHTS_SHARE * machine.device_memory:
            return "fp32"
        half = "fp16" if hardware.choose_precision("auto", machine, self.info.config) == "fp16" else "bf16"
        self.notify(f"The model runs in {half}, since fp32 would not fit. Close calls may differ from fp32's.")
        return half


def _base_tokenizer(model: Any) -> str | None:
    """Other tools save an adapter without its tokenizer."""
    is_folder = isinstance(model, str | Path) and Path(model).is_dir()
    return adapter_base(str(model)) if is_folder and not any(Path(model).glob("tokenizer*")) else None


def _require_head(model: Any, objective: Objective) -> None:
    inner, wanted = without_adapter(model), auto_class(objective)
    if not has_head(inner, objective):
        raise BatchwrightError(
            f"The loaded model is a {type(inner).__name__}, which has no head for this task.",
            f"Load it with {wanted.__name__}, or set task=.",
        )
