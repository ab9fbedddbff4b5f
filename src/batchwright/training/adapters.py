"""What must hold before a run trains a LoRA adapter, a new one or one that exists."""

import json
from pathlib import Path
from typing import Any

from batchwright.errors import BatchwrightError
from batchwright.modeling.anatomy import without_adapter
from batchwright.preparation.recipe import Recipe
from batchwright.run_folder import read_record
from batchwright.training.settings import Settings


def adapter_rank(model: Any) -> int | None:
    """A model that already has a LoRA adapter goes on training it."""
    if not isinstance(model, str | Path):
        return getattr(getattr(model, "active_peft_config", None), "r", None)
    from transformers.utils import find_adapter_config_file

    found = find_adapter_config_file(str(model))
    return json.loads(Path(found).read_bytes()).get("r") if found else None


def judge_adapter(model: Any, recipe: Recipe, settings: Settings, folder: Path) -> list[str]:
    """Refuse a run whose folder would not hold what was trained. Gives notices."""
    by_name = isinstance(model, str | Path)
    if not by_name and without_adapter(model) is model and any("lora_" in name for name, _ in model.named_parameters()):
        raise BatchwrightError(
            "The loaded model has LoRA layers inside it, but is no PeftModel.",
            "Pass the PeftModel that wraps it, or the adapter's folder.",
        )
    if not settings.lora:
        return []
    base = model if by_name else model.config.name_or_path
    if base and Path(base).resolve() == folder.resolve() and (folder / "config.json").exists():
        raise BatchwrightError(
            f"The adapter would replace its own base model in {folder}.", "Choose another --output-dir."
        )
    if (rank := adapter_rank(model)) not in (None, settings.lora):
        raise BatchwrightError(f"The model already has an adapter, of rank {rank}.", f"Pass --lora {rank}.")
    if not by_name:
        return [_needs_its_base(base)]
    earlier = read_record(model) if rank and Path(model).is_dir() else None
    if earlier and _job(Recipe.from_json(earlier.recipe)) != _job(recipe):
        raise BatchwrightError(
            f"The adapter in {model} was trained for another task or other labels, and cannot take a new head.",
            f"Merge it first, and train the result: batchwright export {model} --output-dir merged",
        )
    return []


def _job(recipe: Recipe) -> tuple[str, tuple[str, ...]]:
    return recipe.objective, recipe.labels


def _needs_its_base(base: str) -> str:
    if not base:
        return (
            "The adapter will not hold the frozen weights, and they have no folder: save them with save_pretrained()."
        )
    return (
        f"The adapter will be opened on top of {base}. If you changed the model after loading it, "
        "save it with save_pretrained() and train from that folder."
    )
