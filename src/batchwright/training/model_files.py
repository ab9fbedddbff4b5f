"""Write an ordinary Hugging Face folder: weights (or a PEFT adapter), tokenizer and generation settings."""

import copy
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open

from batchwright.model import upstream
from batchwright.model.anatomy import without_adapter
from batchwright.model.loading import quietly
from batchwright.model.multimodal import copy_processor_files
from batchwright.model.tokenizer import TRAINED_ON_CHATS
from batchwright.run_files import CARD
from batchwright.training.engines.base import Engine
from batchwright.training.run import Run

BYTES_PER_FILE = 2**31
"""A file of weights ends with the block that reaches this size."""

Weights = dict[str, torch.Tensor]


def weights_are_finite(engine: Engine) -> bool:
    """All ranks must call it together."""
    return engine.ranks.all(sum(not _gathered(engine, name).isfinite().all() for name in engine.trained) == 0)


def gather_weights(engine: Engine) -> Iterator[Weights]:
    """On the main rank, the state to save, one file's worth at a time. All ranks must go through it together."""
    model, is_adapter = engine.module.model, _has_adapter(engine.module.model)
    aliases: dict[int, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        aliases.setdefault(id(parameter), []).append(name)
    group, size, block = stored_buffers(model), 0, ""
    for name in engine.trained if is_adapter else engine.parameters:
        # transformers may save several tensors of a block as one, so a block stays in one file.
        previous, block = block, re.sub(r"(\.\d+)\..*", r"\1", name)
        if size >= BYTES_PER_FILE and block != previous and not is_adapter:
            yield group
            group.clear()
            size = 0
        tensor = _gathered(engine, name)
        size += 4 * tensor.numel()
        if engine.ranks.is_main:
            # Tied weights go under each of their names; transformers sees that they are one tensor.
            tensor = tensor.to("cpu", torch.float32 if tensor.is_floating_point() else None)
            group |= dict.fromkeys(aliases[id(engine.parameters[name])], tensor)
    yield group


def _gathered(engine: Engine, name: str) -> torch.Tensor:
    tensor = engine.gather(name)
    assert tensor is not None
    return tensor


def write_model(engine: Engine, folder: Path) -> None:
    """On the main rank, while the others go through `gather_weights`."""
    run, model = engine.run, engine.module.model
    plain = without_adapter(model)
    generates = run.recipe.objective.generates
    if generates:
        plain.generation_config = _generation_config(plain, run)
        plain.config.task_specific_params = None  # T5's would put its own prefix before every prompt
    if _has_adapter(model):
        (weights,) = gather_weights(engine)
        _write_adapter(model, weights, folder)
        if generates:
            plain.generation_config.save_pretrained(folder)
    else:
        _write_whole(model, gather_weights(engine), folder)
    _tokenizer(run, plain.config).save_pretrained(folder)
    copy_processor_files(plain.config, run.source.homes, folder)
    run.recipe.objective.write_files(plain.config, run.recipe.max_length, folder)


def _has_adapter(model: Any) -> bool:
    return without_adapter(model) is not model


def _write_whole(model: Any, groups: Iterator[Weights], folder: Path) -> None:
    single, parts = folder / "model.safetensors", list[Path]()
    for group in groups:
        with quietly():
            model.save_pretrained(folder, state_dict=dict(group), max_shard_size=2**62)
        parts.append(single.rename(folder / f"part-{len(parts)}"))
    if len(parts) == 1:
        parts[0].rename(single)
    else:
        _index(parts, folder)
    # transformers has noted the type of the engine's working copy, which may be narrower than what was saved.
    for config in filter(None, [model.config, *(getattr(model.config, name) for name in model.config.sub_configs)]):
        config.dtype = torch.float32
    model.config.save_pretrained(folder)


def _index(parts: list[Path], folder: Path) -> None:
    files = [part.rename(folder / f"model-{n:05d}-of-{len(parts):05d}.safetensors") for n, part in enumerate(parts, 1)]
    places: dict[str, str] = {}
    for file in files:
        with safe_open(file, "pt") as opened:
            places |= dict.fromkeys(opened.keys(), file.name)
    index = {"metadata": {"total_size": sum(file.stat().st_size for file in files)}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2), encoding="utf-8")


def _write_adapter(model: Any, weights: dict[str, torch.Tensor], folder: Path) -> None:
    for config in model.peft_config.values():
        if config.base_model_name_or_path and Path(config.base_model_name_or_path).is_dir():
            config.base_model_name_or_path = str(Path(config.base_model_name_or_path).resolve())
    model.save_pretrained(str(folder), state_dict=weights, save_embedding_layers=False)
    (folder / CARD).unlink(missing_ok=True)  # PEFT's empty form; the run writes a card of its own


def _generation_config(model: Any, run: Run) -> Any:
    """Greedy, and ending where training taught it to. Inherited beams, penalties and lengths suit another task."""
    inherited, tokenizer, recipe = model.generation_config, run.source.tokenizer, run.recipe
    stops = list(recipe.stop_token_ids)
    longest_answer = recipe.answer_limit()
    return transformers.GenerationConfig(
        do_sample=False,  # left unset, `pipeline` would sample
        bos_token_id=inherited.bos_token_id,
        decoder_start_token_id=inherited.decoder_start_token_id,
        eos_token_id=stops if len(stops) > 1 else stops[0],
        pad_token_id=stops[0] if tokenizer.pad_token_id is None else tokenizer.pad_token_id,
        max_new_tokens=min(longest_answer, run.source.hard_limit or longest_answer),  # the default is 20
    )


def _tokenizer(run: Run, config: Any) -> Any:
    recipe, tokenizer = run.recipe, copy.deepcopy(run.source.tokenizer)
    if recipe.chat_template is not None:
        tokenizer.chat_template = recipe.chat_template
    if recipe.columns.conversational or TRAINED_ON_CHATS in tokenizer.init_kwargs:
        tokenizer.init_kwargs[TRAINED_ON_CHATS] = recipe.columns.conversational
    if not recipe.objective.over_vocabulary and tokenizer.pad_token_id is None:  # `pipeline` batches only with one
        tokenizer.pad_token_id = config.get_text_config().pad_token_id
    return tokenizer


def stored_buffers(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Those that belong to the model's state, such as running statistics."""
    return {
        f"{path}.{name}".lstrip("."): buffer
        for path, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if upstream.is_stored_buffer(module, name)
    }
