"""The models behind a model: the one that its run began with, and an adapter's base. Each must still be the same."""

import hashlib
from dataclasses import replace
from pathlib import Path

from batchwright.errors import BatchwrightError
from batchwright.model.files.fingerprint import folder_fingerprint, is_fingerprint_of
from batchwright.model.files.hub_files import commit_of
from batchwright.model.files.modality import parsed_settings
from batchwright.model.files.source import ModelSource
from batchwright.options import DataOptions
from batchwright.run_files import RECORD


def model_fingerprint(source: ModelSource, earlier: str | None = None) -> str:
    """A folder is known by its config and its weights, so it may move; any other model by its name.

    Gives `earlier` if that is a fingerprint of this folder, though an earlier release took it in another way.
    """
    if source.loaded is None and Path(source.name).is_dir():
        folder = Path(source.name)
        return earlier if earlier and is_fingerprint_of(folder, earlier) else folder_fingerprint(folder)
    return hashlib.sha256("@".join(filter(None, [source.name, source.revision])).encode()).hexdigest()


def began_with(source: ModelSource) -> ModelSource | None:
    """The model that its run began with, or that an adapter with no run lies on. None where that is not known."""
    record = source.record
    trust = source.trust_remote_code
    if record and record.began_changed:
        raise BatchwrightError(
            f"The run began with a loaded model whose weights are not those of {record.model}.",
            "Save that model with save_pretrained(), and use its folder.",
        )
    if record is None or not record.command:  # an uploaded record keeps only the end of a path
        name, revision = (source.adapter.base, source.adapter.base_revision) if source.adapter else (None, None)
    else:
        name = record.model
        revision = record.model_revision or record.model_commit
        is_folder = Path(name).is_dir()
        if is_folder and not record.began_loaded and not is_fingerprint_of(Path(name), record.model_fingerprint):
            raise BatchwrightError(f"{name} no longer holds the model that the run began with.", "Put it back.")
    if name is None:
        return None
    tokens = tuple(record.data_options.get("add_tokens", ())) if record else ()
    scaling = record.rope_scaling if record else None
    start = ModelSource.as_asked(
        name,
        None if tokens else source.tokenizer,
        DataOptions(revision=revision, trust_remote_code=trust, add_tokens=tokens, rope_scaling=scaling),
    )
    settings = parsed_settings(record.data_options.get("image_setting", ())) if record else {}
    return replace(start, tokenizer=source.tokenizer, image_settings=settings)


def base_commit(source: ModelSource) -> str | None:
    """Of the hub model that an adapter trained from this one will be opened on."""
    return commit_of(source.adapter.base, source.adapter.base_revision) if source.adapter else source.commit()


def base_fingerprint(source: ModelSource) -> str:
    """Of the folder that an adapter trained from this one will be opened on; empty for a model on the hub."""
    base = source.adapter.base if source.adapter else source.name
    return folder_fingerprint(Path(base)) if base and Path(base).is_dir() else ""


def refuse_another_base(source: ModelSource) -> None:
    adapter = source.adapter
    if not (adapter and (record := source.record) and Path(adapter.base).is_dir()):
        return
    expected = record.base_fingerprint
    # The first release kept only the fingerprint of the model that it began with, and none for a loaded one.
    if expected is None and record.model == adapter.base and not record.began_loaded:
        expected = record.model_fingerprint
    if expected and not is_fingerprint_of(Path(adapter.base), expected):
        raise BatchwrightError(
            f"The adapter {source.name} was trained on other weights, or another config, than {adapter.base} "
            "holds now.",
            "Put that model back, or name its new place as base_model_name_or_path in adapter_config.json. To use "
            f'the adapter on this one anyway, set "base_fingerprint" to "" in its {RECORD}.',
        )
