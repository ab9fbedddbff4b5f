"""`batchwright.json`: what a run was and what it came to.

Every stored key is spelt out in a `to_json`, so that a name in the code can change while the format does not.
"""

from dataclasses import dataclass, field, replace
from pathlib import PureWindowsPath
from typing import Any

from batchwright.data.records import SharedContext
from batchwright.errors import BatchwrightError
from batchwright.recipe import Recipe

FORMAT = 1
BEFORE = "_before"
"""Ends the name of a metric of the model that the run began with."""
SOURCE_LOSS = "eval_loss/"
"""Begins the name of the eval loss of one DATA among several."""
RUN_FIGURES = ("steps", "best_step", "train_loss", "tokens", "computed_tokens", "seconds", "scored_rows")
"""Those of a run's metrics that say what it cost, not how good its model is."""
_SETTINGS = (
    "seed", "batch_size", "max_steps", "optimizer", "learning_rate", "head_learning_rate", "schedule", "warmup",
    "weight_decay", "max_grad_norm", "precision", "lora", "four_bit", "eval_every", "keep_best", "early_stopping",
    "layout", "micro_batch_tokens", "gradient_checkpointing", "processes", "engine", "zero_stage", "save_every",
)  # fmt: skip
_SUMMARY = ("task", "columns", "train", "eval", "notices")
_SPLIT = ("rows", "tokens", "longest", "cuts", "skipped")
_FIGURES = ("steps", "tokens", "computed_tokens", "seconds")


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    model: str
    """The model that the run began with: a hub name or an absolute path."""
    data: str | None
    """The first DATA; None where its rows were an object in memory. The summary lists any others."""
    command: str
    """Repeats the run."""
    settings: dict[str, Any]
    """Every training option by name, resolved."""
    data_options: dict[str, Any]
    recipe: Recipe
    summary: dict[str, Any]
    fingerprint: str
    """Of the data: its content, the tokenizer and the way rows became examples."""
    model_fingerprint: str
    versions: dict[str, str]
    metrics: dict[str, Any] = field(default_factory=dict)
    files: list[str] = field(default_factory=list)
    """The model's files, which the next run in this folder may replace."""
    base_fingerprint: str | None = None
    """Of the folder under an adapter. Empty where it is not to be compared; None in a run of the first release."""
    base_commit: str | None = None
    """Of the hub model under an adapter."""
    model_revision: str | None = None
    """The commit that --revision stood for."""
    model_commit: str | None = None
    """Of a hub model, with or without --revision. None for a folder, and in a run of an earlier release."""
    reference_fingerprint: str | None = None
    """Of the model that --reference named."""
    began_changed: bool = False
    """It is measured against the loaded model that it began with, whose weights were not those of `model`."""
    follows_tokenizer_file: bool = False
    """False in a run of the first release, which keeps the tokens that `AutoTokenizer` gave it."""
    tracker_runs: dict[str, str] = field(default_factory=dict)
    """The run's id in each tracker that can go on with one."""

    @property
    def shared_context(self) -> SharedContext:
        """The "system" prompt and the "tools", if every training row had them. None: it varied, or is private."""
        system = self.recipe.columns.system
        return dict(self.summary.get("preamble", {})) | ({"system": system} if system else {})

    @property
    def data_names(self) -> str | None:
        """Of every DATA, with no local path."""
        several = [source["name"] for source in self.summary.get("sources", ())]
        return " and ".join(several) or (self.data and short_name(self.data))

    @property
    def began_loaded(self) -> bool:
        """Then `model` is only the name that the caller's object carried, and its fingerprint is of that name."""
        return "train(model," in self.command

    def shareable(self) -> "RunRecord":
        """The record as it may leave the machine, in an export or an upload: no row, no path, no name of any data.

        A system prompt, tools or a common start that came from the rows are only said to have existed. The recipe stays
        whole, since the model needs it: its templates, its labels and the prompt that --system gave.
        """
        summary: dict[str, object] = {"preamble": dict.fromkeys(self.shared_context)}
        if "split_seed" in self.summary:  # a run from this model holds its rows out in the same order
            summary["split_seed"] = self.summary["split_seed"]
        if "prompt_frame" in self.summary:
            summary["prompt_frame"] = None
        return replace(
            self,
            model=short_name(self.model),
            data=None,
            command="",
            summary=summary,
            data_options={"records": self.data_options.get("records")},
            tracker_runs={},
            metrics=self._metrics_by_source_number(),
        )

    def _metrics_by_source_number(self) -> dict[str, object]:
        numbered = {}
        for number, source in enumerate(self.summary.get("sources", ()), 1):
            for ending in ("", BEFORE):
                numbered[f"{SOURCE_LOSS}{source['name']}{ending}"] = f"{SOURCE_LOSS}{number}{ending}"
        return {numbered.get(name, name): value for name, value in self.metrics.items()}

    def to_json(self) -> dict[str, Any]:
        later_keys = {
            "base_fingerprint": self.base_fingerprint,
            "base_commit": self.base_commit,
            "model_revision": self.model_revision,
            "model_commit": self.model_commit,
            "reference_fingerprint": self.reference_fingerprint,
            "began_changed": self.began_changed or None,
            "follows_tokenizer_file": self.follows_tokenizer_file or None,
            "tracker_runs": self.tracker_runs or None,
        }
        return {
            "format": FORMAT,
            "model": self.model,
            "data": self.data,
            "command": self.command,
            "settings": self.settings,
            "data_options": self.data_options,
            "recipe": self.recipe.to_json(),
            "summary": self.summary,
            "fingerprint": self.fingerprint,
            "model_fingerprint": self.model_fingerprint,
            "versions": self.versions,
            "metrics": self.metrics,
            "files": self.files,
            **{key: value for key, value in later_keys.items() if value is not None},
        }

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "RunRecord":
        if content["format"] != FORMAT:
            raise BatchwrightError(
                f"The run is stored in format {content['format']!r}, and this version reads format {FORMAT}.",
                "Run: pip install --upgrade batchwright",
            )
        _require_keys(content)
        return cls(
            model=content["model"],
            data=content["data"],
            command=content["command"],
            settings=content["settings"],
            data_options=content["data_options"],
            recipe=Recipe.from_json(content["recipe"]),
            summary=content["summary"],
            fingerprint=content["fingerprint"],
            model_fingerprint=content["model_fingerprint"],
            versions=content["versions"],
            metrics=content.get("metrics", {}),
            files=content.get("files", []),
            base_fingerprint=content.get("base_fingerprint"),
            base_commit=content.get("base_commit"),
            reference_fingerprint=content.get("reference_fingerprint"),
            model_revision=content.get("model_revision"),
            model_commit=content.get("model_commit"),
            began_changed=content.get("began_changed", False),
            follows_tokenizer_file=content.get("follows_tokenizer_file", False),
            tracker_runs=content.get("tracker_runs", {}),
        )


def _require_keys(content: dict[str, Any]) -> None:
    """Those that are read from the parts which stay plain dicts. An uploaded record has no summary of its rows."""
    summary = content["summary"] if content["command"] else {}
    parts = [(content["settings"], _SETTINGS), (content["data_options"], ()), (content["versions"], ())]
    parts += [(content["summary"], _SUMMARY if content["command"] else ())]
    parts += [(summary[side], _SPLIT) for side in ("train", "eval") if summary.get(side) is not None]
    parts += [(content["metrics"], _FIGURES)] if content.get("files") else []
    for part, keys in parts:
        if missing := set(keys) - part.keys():
            raise KeyError(min(missing))


def short_name(name: str) -> str:
    """A hub name, or the end of an absolute path."""
    path = PureWindowsPath(name)  # which reads both kinds of separator
    return path.name if path.root else name
