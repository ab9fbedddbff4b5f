"""Whether a run's adapter, once saved, will stand for what was trained."""

from pathlib import Path

from batchwright.errors import BatchwrightError
from batchwright.model.loading import merge_command
from batchwright.model.source import ModelSource
from batchwright.recipe import Recipe
from batchwright.run.folder import RunFolder
from batchwright.training.run import Settings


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
    holds_base = source.adapter and Path(source.adapter.base).resolve() == folder.path.resolve()
    if holds_base or (source.lies_in(folder.path) and (folder.path / "config.json").exists()):
        raise BatchwrightError(
            f"The adapter would replace its own base model in {folder}.", "Choose another --output-dir."
        )
    if (rank := source.adapter and source.adapter.rank) not in (None, settings.lora):
        raise BatchwrightError(f"The model already has an adapter, of rank {rank}.", f"Pass --lora {rank}.")
    if model is not None:
        return [_needs_its_base(model.config.name_or_path)]
    earlier = source.record.recipe if rank and source.record else recipe
    if not earlier.objective.has_the_head_of(recipe.objective) or earlier.labels != recipe.labels:
        raise BatchwrightError(
            f"The adapter in {source.name} was trained for another task or other labels, and cannot take a new head.",
            f"Merge it first, and train the result: {merge_command(source.name)}",
        )
    return []


def _needs_its_base(base: str) -> str:
    if not base:
        return (
            "The adapter will not hold the frozen weights, and they have no folder: save them with save_pretrained()."
        )
    return (
        f"The adapter will be opened on top of {base}. If you changed the model after loading it, "
        "save it with save_pretrained() and train from that folder."
    )
