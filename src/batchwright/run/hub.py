"""Upload a model folder to the Hugging Face hub, without the user's rows or paths."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

from batchwright import shell
from batchwright.errors import BatchwrightError
from batchwright.options import HubOptions
from batchwright.run.folder import RunFolder
from batchwright.run_files import CARD, RECORD

# Left in the repository by an earlier upload, these would be loaded in place of the new weights.
_WEIGHTS = ("adapter_config.json", "adapter_model.*", "model*.safetensors*", "pytorch_model*.bin*")


def open_repository(options: HubOptions, notify: Callable[[str], None]) -> str | None:
    """Create it if need be, so that a missing login or right shows before the work. Gives its full name."""
    if options.push_to_hub is None:
        if options.public:
            raise BatchwrightError("--public applies to an upload, and none is asked for.", "Add --push-to-hub.")
        return None
    with _explained(options.push_to_hub, "Run `hf auth login` with a token that may write, and name it USER/NAME."):
        api = HfApi()
        name = str(api.create_repo(options.push_to_hub, private=not options.public, exist_ok=True).repo_id)
        # Of a repository that exists, creating checks neither the right to write nor who can see it.
        api.auth_check(name, write=True)
        is_public = not api.model_info(name).private
    if is_public != options.public:
        notify(f"{name} exists and is {'public' if is_public else 'private'}, and the upload leaves it so.")
    return name


def push(folder: RunFolder, files: Sequence[str], repository: str) -> str:
    """One commit, of `files`, the model card and the recipe. Gives the repository's address."""
    contents: dict[str, Path | bytes] = {
        name: folder.path / name for name in (*files, CARD) if (folder.path / name).exists()
    }
    if record := folder.record():
        contents[RECORD] = json.dumps(record.shareable().to_json(), indent=2).encode()
    again = ["batchwright", "export", shell.path_word(folder), "--output-dir", "OUT", "--push-to-hub", repository]
    with _explained(repository, f"The model is safe in {folder}. To try again: {shell.command(again)}"):
        api = HfApi()
        stale = [name for name in api.list_repo_files(repository) if any(fnmatch(name, kind) for kind in _WEIGHTS)]
        operations: list[CommitOperationAdd | CommitOperationDelete] = [
            *(CommitOperationDelete(name) for name in stale if name not in contents),
            *(CommitOperationAdd(name, content) for name, content in contents.items()),
        ]
        api.create_commit(repository, operations, commit_message="Upload a model trained with Batchwright")
    return f"{api.endpoint}/{repository}"


@contextmanager
def _explained(repository: str, cure: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub's client raises its own kinds and those of whichever HTTP library it uses
        reason = " ".join(str(error).split())[:300] or type(error).__name__
        raise BatchwrightError(f"Cannot upload to {repository}: {reason}", cure) from error
