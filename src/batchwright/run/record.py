"""`batchwright.json`: what a run was and what it came to.

Every stored key is spelt out in a `to_json`, so that a name in the code can change while the format does not.
"""

from dataclasses import dataclass, field
from pathlib import PureWindowsPath
from typing import Any

from batchwright.data.records import SharedContext
from batchwright.errors import BatchwrightError
from batchwright.recipe import Recipe

FORMAT = 1
RECORD = "batchwright.json"
BEFORE = "_before"
"""Ends the name of a metric of the model that the run began with."""
RUN_FIGURES = ("steps", "best_step", "train_loss", "tokens", "computed_tokens", "seconds", "scored_rows")
"""Those of a run's metrics that say what it cost, not how good its model is."""


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    model: str
    """The model that the run began with: a hub name or an absolute path."""
    data: str | None
    """None where the rows were an object in memory."""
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

    @property
    def shared_context(self) -> SharedContext:
        """The "system" prompt and the "tools", if every training row had them. None: it varied, or is private."""
        return dict(self.summary.get("preamble", {}))

    def to_json(self) -> dict[str, Any]:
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
        }

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "RunRecord":
        if content["format"] != FORMAT:
            raise BatchwrightError(
                f"The run is stored in format {content['format']!r}, and this version reads format {FORMAT}.",
                "Run: pip install --upgrade batchwright",
            )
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
        )


def short_name(name: str) -> str:
    """A hub name, or the end of an absolute path."""
    path = PureWindowsPath(name)  # which reads both kinds of separator
    return path.name if path.root else name
