"""Load a model with the head that its task needs."""

from __future__ import annotations

import copy
import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
import transformers
from torch import nn

from batchwright.errors import BatchwrightError, first_line
from batchwright.family import Family
from batchwright.heads import Head
from batchwright.model import upstream
from batchwright.model.anatomy import embeddings, text_blocks, without_adapter
from batchwright.model.device.device_memory import is_out_of_memory
from batchwright.model.files.adapter import adapter_shapes, merge_command
from batchwright.model.files.lineage import refuse_another_base
from batchwright.model.files.new_tokens import add_rows
from batchwright.model.files.quantization import (
    USE_THE_ORIGINAL,
    Quantization,
    four_bit_config,
    gguf_refusal,
    keep_four_bit_layout,
)
from batchwright.model.files.source import ModelSource
from batchwright.model.multimodal import is_multimodal, media_family
from batchwright.model.weights.new_head import (
    draw_on_the_host,
    head_fits,
    head_modules,
    known_labels,
    resize_output_layer,
)
from batchwright.versions import refuse_old

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

    from batchwright.model_types import Model


@dataclass(frozen=True)
class Loaded:
    model: Any
    new_parameters: list[nn.Parameter]
    """Those that start from random values."""
    notices: tuple[str, ...]


def load_model(
    source: ModelSource,
    head: Head,
    labels: Sequence[str] = (),
    *,
    dtype: torch.dtype = torch.float32,
    four_bit: bool = False,
    device: torch.device | None = None,
) -> Loaded:
    """Load the model with this head, sized for these labels."""
    if source.adapter:
        refuse_old("peft", "An adapter")
    if source.loaded is None:
        refuse_another_base(source)
        loaded = read_weights(source, head, labels, dtype, four_bit, device)
    elif four_bit and Quantization.of(source.config) is None:
        raise BatchwrightError("4-bit loading needs a name or a folder.", "Pass the model's name instead.")
    else:
        loaded = adopt(source, head, labels, dtype, device)
    add_rows(loaded.model, source.added_tokens)
    keep_four_bit_layout(loaded.model)
    return loaded


def auto_class(head: Head, config: PreTrainedConfig | None = None) -> Any:
    """AutoModelForCausalLM would refuse some multimodal checkpoints, and drop the towers of others."""
    if head.predicts_next and is_multimodal(config):
        return transformers.AutoModelForImageTextToText
    if config is not None and media_family(config) is Family.IMAGE:
        return transformers.AutoModelForImageClassification
    return getattr(transformers, head.auto_class)


def peft_task(head: Head, config: PreTrainedConfig) -> str | None:
    """PEFT's wrappers for tasks pass `input_ids`, which a model of images or sound does not take."""
    return None if media_family(config) else head.peft_task


def has_head(model: Any, head: Head) -> bool:
    expected = upstream.model_class(auto_class(head, model.config), model.config)
    if expected is not None and isinstance(model, expected):
        return True
    # Remote code and text-only variants are in no mapping.
    return type(model).__name__.endswith(head.auto_class.removeprefix("AutoModel") or "Model")


def config_for(source: ModelSource, head: Head, labels: Sequence[str]) -> PreTrainedConfig:
    config = copy.deepcopy(source.config)
    _name_labels(config, source, head, labels)
    return config


def read_weights(
    source: ModelSource,
    head: Head,
    labels: Sequence[str],
    dtype: torch.dtype,
    four_bit: bool,
    device: torch.device | None,
) -> Loaded:
    """Each weight goes to the device as it is read, so the host never holds the model."""
    options = {"dtype": dtype, "device_map": {"": device or "cpu"}, "trust_remote_code": source.trust_remote_code}
    options["use_kernels"] = False  # on a GPU, transformers would fetch kernels from the hub and swap layers for them
    if four_bit and Quantization.of(source.config) is None:
        options["quantization_config"] = four_bit_config(dtype, _head_layers(source, head, labels))
    if source.adapter:
        options["revision"] = source.adapter.base_revision
        base, fresh = _from_pretrained(source.adapter.base, config_for(source, head, labels), head, options)
        if any(source.last_token_of_adapter >= len(table.weight) for table in embeddings(base)):
            add_rows(base, {source.last_token_of_adapter: ()})
        random = {name: parameter for name, parameter in base.named_parameters() if name in fresh}
        model = with_adapter(base, source.name, source.revision, head)
        _refuse_random_layers(model, random, source.name)
        return Loaded(model, [], ())
    options["revision"] = source.revision
    if known_labels(source, head, labels):
        return _with_known_rows(source, head, labels, options)
    before = torch.get_rng_state()
    model, fresh = _from_pretrained(source.name, config_for(source, head, labels), head, options)
    if fresh and model.device.type != "cpu":
        draw_on_the_host(model, fresh, before)
    if not head_fits(source, head, labels):
        fresh |= resize_output_layer(model, len(head.output_names(labels) or source.head_labels), kept={})
    return _with_new_parameters(model, fresh)


def skeleton(source: ModelSource, head: Head, labels: Sequence[str], dtype: torch.dtype) -> Any:
    """The model on the meta device, where it takes no memory."""
    config = config_for(source, head, labels)
    try:
        with torch.device("meta"):
            kind = auto_class(head, config)
            return kind.from_config(config, dtype=dtype, trust_remote_code=source.trust_remote_code)
    except ValueError as error:
        raise BatchwrightError(
            f"Cannot build {source.name} for this task: {first_line(error)}", "Choose another model or --task."
        ) from error


def _head_layers(source: ModelSource, head: Head, labels: Sequence[str]) -> list[str] | None:
    """Those that cannot be packed: they train in full, or the checkpoint may lack them.

    None leaves it to transformers, which spares only the output layer.
    """
    model = skeleton(source, head, labels, torch.float32)
    if not head.has_layers:
        return ["pooler"] if getattr(model, "pooler", None) else None
    has_its_head = source.family != Family.ENCODER or type(model).__name__ in (source.config.architectures or ())
    return None if head.over_vocabulary and has_its_head else head_modules(model)


def _with_known_rows(source: ModelSource, head: Head, labels: Sequence[str], options: dict[str, Any]) -> Loaded:
    """For other labels than the head's, of which it knows some."""
    old = source.head_labels
    known = known_labels(source, head, labels)
    model, fresh = _from_pretrained(source.name, config_for(source, head, old), head, options)
    fresh |= resize_output_layer(model, len(labels), kept={labels.index(name): old.index(name) for name in known})
    _name_labels(model.config, source, head, labels)
    changes = {"New, from random values": labels, "Dropped": old}
    notice = f"The head keeps what it learned of {len(known):,} of its {len(old):,} labels."
    for change, names in changes.items():
        if changed := [repr(name) for name in names if name not in known]:
            notice += f" {change}: {', '.join(changed)}."
    return replace(_with_new_parameters(model, fresh), notices=(notice,))


def require_head(model: Any, head: Head, other_cure: str) -> None:
    inner = without_adapter(model)
    if not has_head(inner, head):
        raise BatchwrightError(
            f"The loaded model is a {type(inner).__name__}, which has no head for this task.",
            f"Load it with {auto_class(head, inner.config).__name__}, or {other_cure}.",
        )


def enable_gradient_checkpointing(model: Any, count: int | None = None) -> None:
    """With `count`, of the first blocks only: backward has freed what the others kept before it repeats those."""
    inner = without_adapter(model)
    if not inner.supports_gradient_checkpointing:
        raise BatchwrightError(
            f"{type(inner).__name__} does not support gradient checkpointing.",
            "Leave --gradient-checkpointing out, and lower --micro-batch-tokens to save memory.",
        )
    enable = getattr(inner, "activation_checkpointing_enable", None) or inner.gradient_checkpointing_enable
    enable({"use_reentrant": False})
    every_block = [block for stack in text_blocks(inner) for block in stack]
    for block in every_block[count:] if count else ():
        vars(block)["gradient_checkpointing"] = False


def with_adapter(base: Model, adapter: str, revision: str | None, head: Head) -> Any:
    import peft

    cure = f"Merge it first, and use the result: {merge_command(adapter)}"
    config = peft.PeftConfig.from_pretrained(adapter, revision=revision)
    brings_its_head = head.over_vocabulary or not head.has_layers or getattr(config, "modules_to_save", None)
    if config.task_type != peft_task(head, base.config) and not (config.task_type is None and brings_its_head):
        raise BatchwrightError(f"The adapter {adapter} was made for another task.", cure)
    adapter_shapes(adapter, revision)  # refuses a damaged file
    try:
        with quietly():  # PEFT imports bitsandbytes, which warns of kernels that this model may not need
            return peft.PeftModel.from_pretrained(base, adapter, is_trainable=True, revision=revision)
    except RuntimeError as error:
        if "size mismatch" not in str(error):
            raise
        raise BatchwrightError(
            f"The adapter {adapter} does not fit this base model or these labels.",
            f"Check base_model_name_or_path in its adapter_config.json. If that is right: {cure}",
        ) from error


def _refuse_random_layers(adapted: Model, random: dict[str, nn.Parameter], adapter: str) -> None:
    """A layer that the base lacks must come whole from the adapter. PEFT then keeps the random one aside."""
    replaced = {id(parameter) for name, parameter in adapted.named_parameters() if ".original_module." in name}
    if lost := dict.fromkeys(name.rpartition(".")[0] for name, p in random.items() if id(p) not in replaced):
        raise BatchwrightError(
            f"Neither the adapter {adapter} nor its base model holds {', '.join(lost)}, which would be random.",
            "Train the adapter again, with those layers in its modules_to_save.",
        )


def _name_labels(config: PreTrainedConfig, source: ModelSource, head: Head, labels: Sequence[str]) -> None:
    if not head.is_sized:
        if head.has_layers and not head.over_vocabulary and source.head_labels:
            config.num_labels = 2  # a classifier's count would size this head too
        return
    names = head.output_names(labels) or source.head_labels
    config.id2label = dict(enumerate(names))
    config.label2id = {name: index for index, name in enumerate(names)}
    config.problem_type = head.problem_type
    if source.family is not Family.IMAGE:
        # A causal classifier finds each example's last token by the pad id.
        config.get_text_config().pad_token_id = classifier_pad_id(source, head)


def classifier_pad_id(source: ModelSource, head: Head) -> int | None:
    """Choose the token that a classifier skips at an example's end: the config's own, if it names one.

    An adapter keeps no config. So another library skips no token, and would score an end token that served here.
    """
    tokenizer = source.tokenizer
    end: int | None = tokenizer.eos_token_id
    own: int | None = getattr(source.config.get_text_config(), "pad_token_id", None)
    if own is not None:
        return own
    if head.reads_the_end_token and tokenizer.pad_token_id in (None, end):
        used = f"{tokenizer.chat_template}{tokenizer.bos_token}{tokenizer.eos_token}"
        added = tokenizer.added_tokens_decoder.items()
        spare = [number for number, token in added if token.special and token.content not in used]
        return max((number for number in spare if number < (source.stored_vocabulary_size or 0)), default=end)
    return end if tokenizer.pad_token_id is None else int(tokenizer.pad_token_id)


def _from_pretrained(name: str, config: PreTrainedConfig, head: Head, options: dict[str, Any]) -> tuple[Any, set[str]]:
    try:
        with upstream.without_transformers_warnings():  # it would report a new head as a table of them
            model, report = auto_class(head, config).from_pretrained(
                name, config=config, output_loading_info=True, ignore_mismatched_sizes=True, **options
            )
    except Exception as error:  # safetensors, pickle and the hub each raise their own kinds
        if is_out_of_memory(error):
            raise
        raise gguf_refusal(name) or _unreadable(name, config, head, error) from error
    fresh = set(report["missing_keys"]) | {key for key, *_ in report["mismatched_keys"]}
    # ignore_mismatched_sizes is meant for the head; a random layer in the body would be a broken checkpoint.
    body = {id(p) for name, p in model.base_model.named_parameters() if not name.startswith(("pooler", "lm_head"))}
    if lost := sorted(key for key, p in model.named_parameters() if key in fresh and id(p) in body):
        raise BatchwrightError(
            f"The weights in {name!r} do not fit its config: {len(lost)} are missing or misshapen, such as {lost[0]}.",
            "Download or save the model again.",
        )
    return model, fresh if head.has_layers else set()  # with no head, nothing reads a pooler


def _unreadable(name: str, config: PreTrainedConfig, head: Head, error: Exception) -> BatchwrightError:
    if isinstance(error, ImportError) and (quantization := Quantization.of(config)):
        return BatchwrightError(
            f"{name} is quantized with {quantization.method}, which needs another package: {first_line(error)}",
            f"Install that package, or do without it. {USE_THE_ORIGINAL}",
        )
    return BatchwrightError(
        f"Cannot load {name!r} as {auto_class(head, config).__name__}: {first_line(error)}",
        "Check that its weights are whole and that this architecture has a head for the task.",
    )


def _with_new_parameters(model: Any, names: set[str]) -> Loaded:
    new = {name: parameter for name, parameter in model.named_parameters() if name in names}
    layers = dict.fromkeys(name.rpartition(".")[0] for name in new)
    return Loaded(model, list(new.values()), (f"New, from random values: {', '.join(layers)}.",) if new else ())


def adopt(source: ModelSource, head: Head, labels: Sequence[str], dtype: torch.dtype, device: object) -> Loaded:
    model = source.loaded
    inner = without_adapter(source.loaded)
    require_head(model, head, "pass its name instead")
    outputs = len(head.output_names(labels))
    if outputs and inner.config.num_labels != outputs:
        raise BatchwrightError(
            f"The loaded model's head has {inner.config.num_labels} outputs, but the data needs {outputs}.",
            f"Load it with num_labels={outputs}, or pass its name instead.",
        )
    _name_labels(inner.config, source, head, labels)
    if not getattr(inner, "is_quantized", False):
        # Parameters only: Module.to(dtype) would also round RoPE's frequencies.
        for parameter in model.parameters():
            if parameter.is_floating_point():
                is_adapter = inner is not model and parameter.requires_grad  # which trains in fp32
                parameter.data = parameter.data.to(device, torch.float32 if is_adapter else dtype)
        inner.config.dtype = dtype
        model.to(device)
    return Loaded(model, [], ())


@contextmanager
def quietly(up_to: int = logging.WARNING) -> Iterator[None]:
    """For libraries that warn as they are imported. Saving a model imports DeepSpeed, which uses standard output."""
    level = logging.root.manager.disable
    logging.disable(up_to)
    try:
        with upstream.without_transformers_bars(), redirect_stdout(sys.stderr):
            yield
    finally:
        logging.disable(level)
