"""Merge an adapter, save a plain model, and prove that what was saved computes what the run's model did."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, GenerationConfig

from batchwright.encoding.codec import Codec, Frame
from batchwright.errors import BatchwrightError
from batchwright.inference.batches import Ids
from batchwright.inference.predictor import PROBE_TEXT, load_for_use, no_trained_head
from batchwright.model.anatomy import without_adapter
from batchwright.model.comparison import Comparison
from batchwright.model.hardware import DTYPES
from batchwright.model.loading import Loaded, auto_class
from batchwright.model.multimodal import copy_processor_files
from batchwright.model.patching import evaluating
from batchwright.model.source import ModelSource
from batchwright.objectives import OBJECTIVES, language_objective
from batchwright.objectives.base import Objective
from batchwright.options import InferenceOptions
from batchwright.reports.terminal import Notify

_LENGTHS = (48, 20, 7)
_HEAD_WEIGHT = re.compile(r"\.(classifier|classification_head|score)(\.(?!lora_)\w+)?\.weight$")


class PlainModel:
    """The run's model as transformers alone can load it. Every other format is made from this one."""

    def __init__(self, source: ModelSource, precision: str, notify: Notify) -> None:
        self._source, self._precision, self._notify = source, precision, notify
        self._recipe = source.record.recipe if source.record else None
        self.objective, self.labels = self._head()

    def write(self, folder: Path) -> float:
        """Gives how far the saved model's logits are from the run's."""
        return self._save(folder)()

    def unmerged(self) -> Any:
        """The model that the run left, which every export is compared with."""
        loaded = self._load(self._source)
        if loaded.new_parameters:
            raise no_trained_head(self._source)
        return loaded.model

    def _head(self) -> tuple[Objective, tuple[str, ...]]:
        source = self._source
        if self._recipe:
            return self._recipe.objective, self._recipe.labels
        if source.own_objective:
            return source.own_objective.as_saved(source), ()
        peft_task = source.adapter and source.adapter.peft_task
        heads = [o for o in OBJECTIVES.values() if not o.over_vocabulary and o.peft_task == peft_task]
        if heads and not heads[0].sized_head:
            return heads[0].as_saved(source), ()
        if not heads:
            return language_objective(source.family), ()
        # PEFT saves a classifier's head, but neither its size nor its labels.
        count = _head_outputs(source.name) or len(source.config_labels)
        objective = min(heads, key=lambda head: head.named_labels == (count == 1))
        if not objective.named_labels:
            return objective, ()
        numbered = tuple(f"LABEL_{index}" for index in range(count))
        labels = source.config_labels if len(source.config_labels) == count else numbered
        if labels == numbered:
            self._notify(f"The adapter does not name its {count} labels. Set id2label in the new config.json.")
        return objective, labels

    def _load(self, source: ModelSource, *, four_bit: bool | None = None) -> Loaded:
        # Weights are rounded last, so that the merge is exact and the check sees what the rounding costs.
        reading = InferenceOptions(precision="fp32" if self._precision == "fp32" else "auto", four_bit=four_bit)
        return load_for_use(source, self.objective, self.labels, reading, self._notify)

    def _save(self, staging: Path) -> Callable[[], float]:
        """Gives the check, to run once this copy of the weights is freed."""
        source, recipe, model = self._source, self._recipe, self.unmerged()
        inputs = _trial_inputs(source, recipe.template_token_ids + recipe.stop_token_ids if recipe else ())
        expected, comparison = _logits(model, self.objective, inputs), Comparison.in_use(without_adapter(model))
        if source.adapter and getattr(model, "is_quantized", False):
            del model
            model = self._over_rounded_weights(source.adapter.base)
        model = merged(model)
        computed_in = model.dtype
        if self._precision != "auto" and not getattr(model, "is_quantized", False):
            model = model.to(DTYPES[self._precision])
            comparison = max(comparison, Comparison.in_use(model), key=lambda each: each.allowed)
        if self.objective.generates:
            _set_generation(model, Path(source.name), recipe.stop_token_ids if recipe else ())
        if recipe and recipe.chat_template is not None:
            source.tokenizer.chat_template = recipe.chat_template
        model.save_pretrained(staging)
        source.tokenizer.save_pretrained(staging)
        copy_processor_files(model.config, source.homes, staging)
        self.objective.write_files(model.config, recipe.max_length if recipe else self.objective.usual_length, staging)
        loading = {"device": model.device, "dtype": model.dtype, "trust_remote_code": source.trust_remote_code}
        return partial(_verify, staging, self.objective, inputs, expected, comparison, computed_in, **loading)

    def _over_rounded_weights(self, base: str) -> Any:
        """The adapter learned beside the 4-bit weights, so it is merged into those, written out in full."""
        import peft

        model = self._load(replace(self._source, name=base), four_bit=True).model
        return peft.PeftModel.from_pretrained(model.dequantize(), self._source.name)


def _head_outputs(adapter: str) -> int | None:
    """The rows of the smallest whole layer in the adapter, which is its head's last. None if it holds no head."""
    import peft

    weights = peft.load_peft_weights(adapter, device="cpu")
    layers = [weight for name, weight in weights.items() if weight.ndim == 2 and _HEAD_WEIGHT.search(name)]
    return min(map(len, layers), default=None)


def _trial_inputs(source: ModelSource, special_ids: Sequence[int]) -> list[Ids]:
    """Ordinary text, with the tokens whose embeddings an adapter may have trained."""
    frame = Frame.around_text(Codec(source.tokenizer))
    special = [token for token in special_ids if token not in frame.tail]
    tokens = [*special, *frame.codec.ids([PROBE_TEXT])[0]]
    bodies = [list(islice(cycle(tokens), start, start + length)) for start, length in enumerate(_LENGTHS)]
    room = source.hard_limit and source.hard_limit - len(frame.head) - len(frame.tail)
    return [frame.head + body[:room] + frame.tail for body in bodies]


def _logits(model: Any, objective: Objective, inputs: Sequence[Ids]) -> Tensor:
    """[N, V] Logits, at every position that has any."""
    rows = []
    with evaluating(model):
        for ids in inputs:
            batch = {"input_ids": torch.tensor([ids], device=model.device)}
            if objective.has_decoder:
                batch["decoder_input_ids"] = batch["input_ids"]
            rows.append(
                objective.read(model(**batch), torch.ones_like(batch["input_ids"])).flatten(0, -2).float().cpu()
            )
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


def _set_generation(model: Any, source: Path, stops: Sequence[int]) -> None:
    """An adapter's folder brings the settings that training chose; its base model has others."""
    if (source / "generation_config.json").is_file():
        model.generation_config = GenerationConfig.from_pretrained(source)
    if stops:
        model.generation_config.eos_token_id = list(stops) if len(stops) > 1 else stops[0]
        # Left unset, a pipeline would sample.
        model.generation_config.do_sample = bool(model.generation_config.do_sample)
        model.config.task_specific_params = None


def _verify(
    folder: Path,
    objective: Objective,
    inputs: Sequence[Ids],
    expected: Tensor,
    comparison: Comparison,
    computed_in: torch.dtype,
    **loading: Any,
) -> float:
    """Load the folder as anyone would. Gives the relative difference of its logits.

    They are computed in the precision of `expected`: bf16 arithmetic alone can move a sound model's logits by a tenth.
    """
    device = loading.pop("device")
    config = AutoConfig.from_pretrained(folder, trust_remote_code=loading["trust_remote_code"])
    model = auto_class(objective, config).from_pretrained(folder, device_map={"": device}, **loading)
    found = _logits(model, objective, inputs)
    if not found.isfinite().all():
        raise BatchwrightError(
            f"In {loading['dtype']} the model's logits are not finite, so nothing was written.", "Try --precision fp32."
        )
    if loading["dtype"] != computed_in:
        found = _logits(model.to(computed_in), objective, inputs)
    difference, allowed = comparison.error(found, expected), comparison.allowed
    if not difference <= allowed:
        raise BatchwrightError(
            f"The exported model's logits differ from the run's by {difference:.1e} (allowed: {allowed:.0e}), "
            "so nothing was written.",
            "Try --precision fp32, or use the run's folder as it is.",
        )
    return difference
