"""Merge an adapter, save a plain model, and prove that what was saved computes what the run's model did."""

import re
from collections.abc import Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from batchwright.errors import BatchwrightError
from batchwright.example import Objective
from batchwright.inference.batches import Ids, distance
from batchwright.inference.predictor import PROBE_TEXT
from batchwright.model_info import ModelInfo
from batchwright.modeling.anatomy import without_adapter
from batchwright.modeling.loading import auto_class
from batchwright.modeling.patching import evaluating
from batchwright.tasks.codec import Codec
from batchwright.tasks.frame import Frame

_LENGTHS = (48, 20, 7)
_HEAD_WEIGHT = re.compile(r"\.(classifier|classification_head|score)(\.(?!lora_)\w+)?\.weight$")
_OBJECTIVES: dict[str, Objective] = {"SEQ_CLS": "classify", "TOKEN_CLS": "tag"}


def adapter_objective(folder: str, info: ModelInfo) -> Objective:
    """For an adapter that another tool trained."""
    import peft

    kind = peft.PeftConfig.from_pretrained(folder).task_type
    return _OBJECTIVES.get(getattr(kind, "value", kind) or "", language_objective(info))


def head_outputs(adapter: str) -> int | None:
    """The rows of the smallest whole layer in the adapter, which is its head's last. None if it holds no head."""
    import peft

    weights = peft.load_peft_weights(adapter, device="cpu")
    layers = [weight for name, weight in weights.items() if weight.ndim == 2 and _HEAD_WEIGHT.search(name)]
    return min(map(len, layers), default=None)


def language_objective(info: ModelInfo) -> Objective:
    return "masked" if info.family == "encoder" else info.family


def trial_inputs(info: ModelInfo, special_ids: Sequence[int]) -> list[Ids]:
    """Ordinary text, with the tokens whose embeddings an adapter may have trained."""
    frame = Frame.around_text(Codec(info.tokenizer))
    special = [token for token in special_ids if token not in frame.tail]
    tokens = [*special, *frame.codec.ids([PROBE_TEXT])[0]]
    bodies = [list(islice(cycle(tokens), start, start + length)) for start, length in enumerate(_LENGTHS)]
    room = info.hard_limit and info.hard_limit - len(frame.head) - len(frame.tail)
    return [frame.head + body[:room] + frame.tail for body in bodies]


def outputs(model: Any, objective: Objective, inputs: Sequence[Ids]) -> Tensor:
    """[N, V] Logits, at every position that has any."""
    rows = []
    with evaluating(model):
        for ids in inputs:
            batch = {"input_ids": torch.tensor([ids], device=model.device)}
            if objective == "seq2seq":
                batch["decoder_input_ids"] = batch["input_ids"]
            rows.append(model(**batch).logits.flatten(0, -2).float().cpu())
    return torch.cat(rows)


def merged(model: Any) -> Any:
    if without_adapter(model) is model:
        return model
    try:
        plain = model.merge_and_unload(safe_merge=True)
    except (AttributeError, ValueError, NotImplementedError) as error:
        raise BatchwrightError(f"The adapter cannot be merged: {error}", "Use it as it is, through PEFT.") from error
    _untie_output_bias(plain)
    return plain


def _untie_output_bias(model: Any) -> None:
    """PEFT unties a head that it held whole. BERT's still shares its bias: saved once, it would be lost on loading."""
    head = model.get_output_embeddings()
    if getattr(head, "bias", None) is not None and not getattr(model.config, "tie_word_embeddings", True):
        head.bias = torch.nn.Parameter(head.bias.detach().clone())


def set_generation(model: Any, source: Path, stops: Sequence[int]) -> None:
    """An adapter's folder brings the settings that training chose; its base model has others."""
    if (source / "generation_config.json").is_file():
        model.generation_config = GenerationConfig.from_pretrained(source)
    if stops:
        model.generation_config.eos_token_id = list(stops) if len(stops) > 1 else stops[0]
        # Left unset, a pipeline would sample.
        model.generation_config.do_sample = bool(model.generation_config.do_sample)
        model.config.task_specific_params = None


def verify(
    folder: Path,
    objective: Objective,
    inputs: Sequence[Ids],
    expected: Tensor,
    allowed: float,
    computed_in: torch.dtype,
    **loading: Any,
) -> float:
    """Load the folder as anyone would. Gives the relative difference of its logits.

    They are computed in the precision of `expected`: bf16 arithmetic alone can move a sound model's logits by a tenth.
    """
    device = loading.pop("device")
    model = auto_class(objective).from_pretrained(folder, **loading).to(device)
    found = outputs(model, objective, inputs)
    if not found.isfinite().all():
        raise BatchwrightError(
            f"In {loading['dtype']} the model's logits are not finite, so nothing was written.", "Try --precision fp32."
        )
    if loading["dtype"] != computed_in:
        found = outputs(model.to(computed_in), objective, inputs)
    difference = distance(found, expected)
    if not difference <= allowed:
        raise BatchwrightError(
            f"The exported model's logits differ from the run's by {difference:.1e} (allowed: {allowed:.0e}), "
            "so nothing was written.",
            "Try --precision fp32, or use the run's folder as it is.",
        )
    return difference
