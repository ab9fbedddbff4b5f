"""Write an ordinary Hugging Face folder: weights (or a PEFT adapter), tokenizer and generation settings."""

import copy
from pathlib import Path
from typing import Any

import torch
import transformers

from batchwright.model import upstream
from batchwright.model.anatomy import without_adapter
from batchwright.model.loading import quietly
from batchwright.recipe import LEAST_ANSWER_TOKENS
from batchwright.run.folder import CARD
from batchwright.training.engines.base import Engine
from batchwright.training.run import Run


def gather_weights(engine: Engine) -> dict[str, torch.Tensor]:
    """On the main rank, the state to save, in host memory. All ranks must call it together."""
    model = engine.module.model
    whole = {}
    for name in engine.trained if _has_adapter(model) else engine.parameters:
        tensor = engine.gather(name)
        assert tensor is not None
        if engine.ranks.is_main:
            whole[id(engine.parameters[name])] = tensor.cpu()
    # Tied weights go under each of their names; transformers sees that they are one tensor.
    names = model.named_parameters(remove_duplicate=False)
    return {name: whole[id(parameter)] for name, parameter in names if id(parameter) in whole} | stored_buffers(model)


def write_model(engine: Engine, weights: dict[str, torch.Tensor], folder: Path) -> None:
    run, model = engine.run, engine.module.model
    plain = without_adapter(model)
    generates = run.recipe.objective.generates
    if generates:
        plain.generation_config = _generation_config(plain, run)
        plain.config.task_specific_params = None  # T5's would put its own prefix before every prompt
    if _has_adapter(model):
        _write_adapter(model, weights, folder)
        if generates:
            plain.generation_config.save_pretrained(folder)
    else:
        _write_whole(model, weights, folder)
    _tokenizer(run, plain.config).save_pretrained(folder)


def _has_adapter(model: Any) -> bool:
    return without_adapter(model) is not model


def _write_whole(model: Any, weights: dict[str, torch.Tensor], folder: Path) -> None:
    with quietly():
        model.save_pretrained(folder, state_dict=dict(weights))
    # transformers has noted the type of the engine's working copy, which may be narrower than what was saved.
    model.config.dtype = torch.float32
    model.config.save_pretrained(folder)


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
    longest_answer = max(LEAST_ANSWER_TOKENS, 2 * recipe.longest_answer)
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
