"""Upload a model folder to the Hugging Face hub, without the user's rows or paths."""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import HfHubHTTPError

from batchwright import shell
from batchwright.errors import BatchwrightError
from batchwright.options import HubOptions
from batchwright.run.folder import RunFolder, is_model_file
from batchwright.run_files import CARD, RECORD

_ADAPTER_CONFIG = "adapter_config.json"
_SECONDS_BEFORE_RETRIES = (1, 5, 25)


def open_repository(options: HubOptions, notify: Callable[[str], None]) -> str | None:
    """Create it if need be, so that a missing login or right shows before the work."""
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
    if is_public and not options.public:
        raise BatchwrightError(
            f"{name} is a public repository, so everyone could download the model.",
            "Add --public if you mean that. Or make it private in its settings, or name another.",
        )
    if options.public and not is_public:
        notify(f"{name} exists and is private, and the upload leaves it so.")
    return name


def push(folder: RunFolder, files: Sequence[str], repository: str) -> str:
    """One commit, of `files`, the model card and the recipe. Gives the repository's address."""
    contents = _contents(folder, files)
    again = ["batchwright", "export", shell.path_word(folder), "--output-dir", "OUT", "--push-to-hub", repository]
    api = HfApi()
    with _explained(repository, f"The model is safe in {folder}. To try again: {shell.command(again)}"):
        for seconds in _SECONDS_BEFORE_RETRIES:
            try:
                _commit(api, repository, contents)
                break
            except Exception as error:
                if not _may_pass(error):
                    raise
            time.sleep(seconds)
        else:
            _commit(api, repository, contents)
    return f"{api.endpoint}/{repository}"


def _contents(folder: RunFolder, files: Sequence[str]) -> dict[str, Path | bytes]:
    contents: dict[str, Path | bytes] = {}
    for name in (*files, CARD):
        path = folder.path / name
        if not path.resolve().is_relative_to(folder.path.resolve()):
            raise BatchwrightError(
                f"{path} leads out of the model's folder, so nothing was uploaded.", "Put a copy of the file there."
            )
        if path.exists():
            contents[name] = _without_its_base_path(path) if name == _ADAPTER_CONFIG else path
    if record := folder.record():
        contents[RECORD] = json.dumps(record.shareable().to_json(), indent=2).encode()
    return contents


def _without_its_base_path(config_file: Path) -> bytes:
    """A local base becomes `./NAME`, which cannot be taken for another model of that name on the hub."""
    config = json.loads(config_file.read_bytes())
    base = PureWindowsPath(config.get("base_model_name_or_path") or "")  # which reads both kinds of separator
    if base.root:
        config["base_model_name_or_path"] = f"./{base.name}"
    return json.dumps(config, indent=2).encode()


def _commit(api: HfApi, repository: str, contents: dict[str, Path | bytes]) -> None:
    """It may be repeated: the hub's client leaves out the files that are there already."""
    stale = [name for name in api.list_repo_files(repository) if is_model_file(name) or name == RECORD]
    operations: list[CommitOperationAdd | CommitOperationDelete] = [
        *(CommitOperationDelete(name) for name in stale if name not in contents),
        *(CommitOperationAdd(name, content) for name, content in contents.items()),
    ]
    api.create_commit(repository, operations, commit_message="Upload a model trained with Batchwright")


def _may_pass(error: Exception) -> bool:
    """`create_commit` never repeats its last request, which a busy hub may refuse after all the files have gone up."""
    if isinstance(error, HfHubHTTPError):
        return error.response.status_code in (429, 500, 502, 503, 504)
    return any(kind.__name__ == "TransportError" for kind in type(error).__mro__)


@contextmanager
def _explained(repository: str, cure: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub's client raises its own kinds and those of whichever HTTP library it uses
        reason = " ".join(str(error).split())[:300] or type(error).__name__
        raise BatchwrightError(f"Cannot upload to {repository}: {reason}", cure) from error
