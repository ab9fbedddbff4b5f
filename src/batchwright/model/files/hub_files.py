"""Ask the hub, or its cache, which version of a model a name stands for and which files that has."""

from __future__ import annotations

from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING

from batchwright.errors import BatchwrightError
from batchwright.model.multimodal import file_of

if TYPE_CHECKING:
    from batchwright.model_types import ModelOrName


class NotCachedError(BatchwrightError):
    """The hub cannot be asked whether a model has a file, and the cache does not know."""


def pinned_commit(model: ModelOrName, revision: str) -> str:
    """A branch may move, between two files of a model or before a run is resumed."""
    if not isinstance(model, str | Path) or Path(model).is_dir():
        raise BatchwrightError("--revision chooses among the versions of a hub model, and this is none.", "Drop it.")
    if commit := commit_of(str(model), revision):
        return commit
    raise BatchwrightError(
        f"The hub did not supply the revision {revision!r} of {model}.",
        "Give a branch, a tag or a commit from the model's page. A gated model needs `hf auth login`.",
    )


def commit_of(model: str | None, revision: str | None) -> str | None:
    if not model or Path(model).is_dir():
        return None
    for name in ("config.json", "adapter_config.json"):
        if found := file_of(model, name, revision):
            return Path(found).parent.name  # the hub's cache names a snapshot by its commit
    return None


def unless_absent(home: str, path: str, revision: str | None) -> str | None:
    """For a file that transformers did not find. It says the same of a missing file and of a hub that is down."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

    if not (commit := commit_of(home, revision)) or try_to_load_from_cache(home, path, revision=commit):
        return None
    try:
        return hf_hub_download(home, path, revision=revision)
    except Exception as error:  # the hub's client raises its own kinds and those of its HTTP library
        # A mirror may answer 404 without the hub's own error code, and the client then reports an outage.
        answer = error.__cause__ if isinstance(error, LocalEntryNotFoundError) else error
        if isinstance(answer, HfHubHTTPError) and answer.response.status_code == HTTPStatus.NOT_FOUND:
            return None
        raise NotCachedError(
            f"{home} is only partly cached, and the hub cannot be asked for its {path}, which says how it is used.",
            "Run this once where the hub can be reached, without HF_HUB_OFFLINE. Or give a folder with all its files.",
        ) from error


def damaged_file(file: Path, error: Exception) -> BatchwrightError:
    reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
    return BatchwrightError(f"{file} is damaged: {reason}.", "Copy or download it again.")
