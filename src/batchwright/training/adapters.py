"""Whether a run's adapter, once saved, will stand for what was trained."""

from pathlib import Path

from safetensors import SafetensorError

from batchwright.errors import BatchwrightError
from batchwright.model.anatomy import without_adapter
from batchwright.model.files.adapter import merge_command
from batchwright.model.files.lineage import base_commit
from batchwright.model.files.source import ModelSource
from batchwright.model.weights.changed_weights import changed_weights
from batchwright.model.weights.lora import saved_in_full
from batchwright.recipe import Recipe
from batchwright.reports.terminal import counted
from batchwright.run.folder import RunFolder
from batchwright.run_files import CHECKPOINTS
from batchwright.tasks import task_of
from batchwright.training.run import Settings
from batchwright.versions import refuse_old

_PLAIN_STARTS = (True, False, "gaussian", "orthogonal")
_LONGER_CONTEXT = "PEFT opens an adapter without its longer context. For other libraries, `export` the adapter first."
_NO_BASE = "The adapter will not hold the frozen weights, and they have no folder: save them with save_pretrained()."


def judge_adapter(source: ModelSource, recipe: Recipe, settings: Settings, folder: RunFolder) -> list[str]:
    """Refuse a run whose folder would not hold what was trained. Gives notices."""
    model = source.loaded
    if model is not None and not source.adapter and any("lora_" in name for name, _ in model.named_parameters()):
        raise BatchwrightError(
            "The loaded model has LoRA layers inside it, but is no PeftModel.",
            "Pass the PeftModel that wraps it, or the adapter's folder.",
        )
    if not settings.lora:
        return []
    refuse_old("peft", "--lora")
    holds_base = source.adapter and source.adapter.base and Path(source.adapter.base).resolve() == folder.path.resolve()
    if holds_base or (source.lies_in(folder.path) and (folder.path / "config.json").exists()):
        raise BatchwrightError(
            f"The adapter would replace its own base model in {folder}.", "Choose another --output-dir."
        )
    if (rank := source.adapter and source.adapter.rank) not in (None, settings.lora):
        raise BatchwrightError(f"The model already has an adapter, of rank {rank}.", f"Pass --lora {rank}.")
    if model is not None:
        if not (base := source.adapter.base if source.adapter else model.config.name_or_path):
            return [_NO_BASE]
        _refuse_changed_base(source, base, recipe, settings)
        return []
    earlier = source.record.recipe if rank and source.record else recipe
    if not task_of(earlier).head.has_layers_of(task_of(recipe).head) or earlier.labels != recipe.labels:
        raise BatchwrightError(
            f"The adapter in {source.name} was trained for another task or other labels, and cannot take a new head.",
            f"Merge it first, and train the result: {merge_command(source.name)}",
        )
    notices = [_LONGER_CONTEXT] if source.rope_scaling else []
    if Path(source.name).resolve().parent.name == CHECKPOINTS and not source.adapter:
        notices.append(f"The adapter will need {source.name}. Copy that checkpoint first if its run may still go on.")
    return notices


def has_no_stored_twin(source: ModelSource) -> bool:
    """Whether the model is a loaded one that cannot be opened again by its name."""
    model = source.loaded
    if model is None:
        return False
    if source.adapter or not model.config.name_or_path:
        return True
    try:
        return bool(changed_weights(model, model.config.name_or_path, base_commit(source), ()))
    except (OSError, SafetensorError):
        return True


def _refuse_changed_base(source: ModelSource, base: str, recipe: Recipe, settings: Settings) -> None:
    """The adapter will be opened on the stored base, so the loaded one must be that."""
    plain = without_adapter(source.loaded)
    if source.adapter and getattr(source.loaded.active_peft_config, "init_lora_weights", True) not in _PLAIN_STARTS:
        return  # such as PiSSA, which changes the base again whenever it is opened
    whole = ["pooler", *(settings.lora_config or {}).get("modules_to_save", ())]
    whole += [] if source.adapter else saved_in_full(plain, task_of(recipe).head, set())
    cure = "Save the model and its tokenizer with save_pretrained(), and give that folder as the model."
    try:
        changed = changed_weights(plain, base, base_commit(source), whole)
    except (OSError, SafetensorError) as error:
        raise BatchwrightError(
            f"The adapter would be opened on {base}, whose weights cannot be read: {error}", cure
        ) from error
    if changed:
        raise BatchwrightError(
            f"The adapter would be opened on {base}, but the loaded model has changed since it was loaded from there: "
            f"{counted(len(changed), 'tensor')}, such as {changed[0]}.",
            cure,
        )
