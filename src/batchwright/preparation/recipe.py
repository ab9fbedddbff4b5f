"""Everything that decides a row's tokens. It is stored with a run, so that prediction feeds the same ones."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from batchwright.data.columns import Columns, choose_columns
from batchwright.data.rows import Table
from batchwright.errors import BatchwrightError
from batchwright.example import Objective
from batchwright.model_info import ModelInfo
from batchwright.options.data import DataOptions
from batchwright.options.declare import flag
from batchwright.tasks.base import Task, TaskSettings
from batchwright.tasks.registry import build_task, objective_of

# Running text is divided, never cut, so a longer block would add cost and save nothing.
_LONGEST_DEFAULT_BLOCK = 2048


@dataclass(frozen=True, kw_only=True)
class Recipe:
    columns: Columns
    settings: TaskSettings
    stop_token_ids: tuple[int, ...] = ()
    template_token_ids: tuple[int, ...] = ()
    """Special tokens of the chat template that a base model never learned."""

    @property
    def objective(self) -> Objective:
        return self.settings.objective

    @property
    def labels(self) -> tuple[str, ...]:
        return self.settings.labels

    @property
    def chat_template(self) -> str | None:
        return self.settings.chat_template

    def task(self, info: ModelInfo) -> Task:
        return build_task(self.columns.task, info, self.settings, conversational=self.columns.conversational)

    def with_settings(self, **changes: Any) -> "Recipe":
        return dataclasses.replace(self, settings=dataclasses.replace(self.settings, **changes))

    def to_json(self) -> dict[str, Any]:
        return {
            "format": 1,
            "columns": self.columns.to_json(),
            "settings": dataclasses.asdict(self.settings) | {"labels": list(self.labels)},
            "stop_token_ids": list(self.stop_token_ids),
            "template_token_ids": list(self.template_token_ids),
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Recipe":
        if stored.get("format") != 1:
            raise BatchwrightError(
                "The run's recipe was written by a newer Batchwright.", "Run: pip install --upgrade batchwright"
            )
        return cls(
            columns=Columns.from_json(stored["columns"]),
            settings=TaskSettings(**stored["settings"] | {"labels": tuple(stored["settings"]["labels"])}),
            stop_token_ids=tuple(stored["stop_token_ids"]),
            template_token_ids=tuple(stored["template_token_ids"]),
        )


def plan_recipe(info: ModelInfo, table: Table, options: DataOptions, *, need_target: bool = True) -> Recipe:
    """The recipe before the rows are encoded. Its labels are those of the model's own head, if it has one."""
    columns = choose_columns(table, options, info.family, need_target=need_target)
    objective = objective_of(columns.task, info)
    _refuse_idle_options(columns, options)
    max_length = _checked_length(info, "max_length", options.max_length) or info.default_limit
    if columns.task == "text" and options.max_length is None:
        max_length = min(max_length or _LONGEST_DEFAULT_BLOCK, _LONGEST_DEFAULT_BLOCK)
    max_target_length = _checked_length(info, "max_target_length", options.max_target_length)
    settings = TaskSettings(
        objective=objective,
        max_length=max_length,
        max_target_length=max_target_length or (info.default_limit if objective == "seq2seq" else None),
        labels=info.head_labels if has_labels(objective) else (),
        chat_template=_template_text(options.chat_template),
        seed=options.seed if objective == "masked" else 0,
    )
    task = Recipe(columns=columns, settings=settings).task(info)
    return Recipe(
        columns=columns,
        settings=task.settings,
        stop_token_ids=tuple(task.stop_token_ids),
        template_token_ids=tuple(task.template_token_ids),
    )


def has_labels(objective: Objective) -> bool:
    return objective in ("classify", "multilabel", "tag")


def _refuse_idle_options(columns: Columns, options: DataOptions) -> None:
    if options.max_target_length is not None and columns.task != "generate":
        raise BatchwrightError(
            f"--max-target-length limits answers, and the task {columns.task!r} has none.",
            "Drop it; --max-length limits the text.",
        )
    if options.chat_template is not None and not columns.conversational:
        raise BatchwrightError(
            "--chat-template would not be used: these rows are not conversations.",
            "Add --as-chat to wrap input and target as turns, or drop --chat-template.",
        )


def _checked_length(info: ModelInfo, option: str, length: int | None) -> int | None:
    if length is not None and info.hard_limit is not None and length > info.hard_limit:
        raise BatchwrightError(
            f"{flag(option)} is {length}, but {info.name} has positions for only {info.hard_limit} tokens.",
            f"Give at most {info.hard_limit}, or leave it out.",
        )
    return length


def _template_text(path: str | None) -> str | None:
    try:
        return None if path is None else Path(path).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or "it is not UTF-8 text"
        raise BatchwrightError(
            f"Cannot read the chat template {path[:200] if path else path!r}: {reason}.",
            "Give the path of a Jinja file.",
        ) from error
