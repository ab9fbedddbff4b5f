"""Load a model with the head that its objective needs."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from batchwright.errors import BatchwrightError, require
from batchwright.example import Objective
from batchwright.model_info import ModelInfo, adapter_base
from batchwright.modeling.anatomy import without_adapter

_AUTO_CLASSES = {
    "causal": "AutoModelForCausalLM",
    "seq2seq": "AutoModelForSeq2SeqLM",
    "masked": "AutoModelForMaskedLM",
    "tag": "AutoModelForTokenClassification",
    "classify": "AutoModelForSequenceClassification",
    "multilabel": "AutoModelForSequenceClassification",
    "regress": "AutoModelForSequenceClassification",
}
_PROBLEM_TYPES = {
    "classify": "single_label_classification",
    "multilabel": "multi_label_classification",
    "regress": "regression",
}
LABELLED = ("tag", *_PROBLEM_TYPES)


@dataclass(frozen=True)
class Loaded:
    model: Any
    new_parameters: list[nn.Parameter]
    """Those that start from random values."""
    notices: tuple[str, ...]


def auto_class(objective: Objective) -> Any:
    return getattr(transformers, _AUTO_CLASSES[objective])


def adapter_task(objective: Objective) -> str | None:
    """PEFT's name for it."""
    return {"causal": "CAUSAL_LM", "seq2seq": "SEQ_2_SEQ_LM", "masked": None, "tag": "TOKEN_CLS"}.get(
        objective, "SEQ_CLS"
    )


def has_head(model: Any, objective: Objective) -> bool:
    expected = auto_class(objective)._model_mapping.get(type(model.config), None)
    if expected is not None and isinstance(model, expected):
        return True
    # Remote code and text-only variants are in no mapping.
    return type(model).__name__.endswith(_AUTO_CLASSES[objective].removeprefix("AutoModel"))


def config_for(info: ModelInfo, objective: Objective, labels: Sequence[str]) -> Any:
    config = copy.deepcopy(info.config)
    _name_labels(config, info, objective, labels)
    return config


def load_model(
    model: Any,
    info: ModelInfo,
    objective: Objective,
    *,
    labels: Sequence[str] = (),
    dtype: torch.dtype = torch.float32,
    four_bit: bool = False,
    device: torch.device | None = None,
    trust_remote_code: bool = False,
) -> Loaded:
    """`model` is a name, a folder, an adapter's folder, or a loaded model, which is used in place."""
    if not isinstance(model, str | Path):
        if four_bit:
            raise BatchwrightError("4-bit loading needs a name or a folder.", "Pass the model's name instead.")
        return _adopt(model, info, objective, labels, dtype, device)

    base = adapter_base(str(model)) if not (Path(model) / "config.json").exists() or _is_adapter(model) else None
    options: dict[str, Any] = {"dtype": dtype, "trust_remote_code": trust_remote_code}
    if four_bit:
        options |= _four_bit_options(dtype, device)
    loaded, fresh = _from_pretrained(base or str(model), config_for(info, objective, labels), objective, options)
    if base is not None:
        random = {name: parameter for name, parameter in loaded.named_parameters() if name in fresh}
        loaded, fresh = _with_adapter(loaded, str(model), objective), set()
        _refuse_random_layers(loaded, random, str(model))
    elif objective in LABELLED and info.head_labels and not _head_fits(info, objective, labels):
        fresh |= _reset_output_layer(loaded)
    if device is not None and not four_bit:
        loaded.to(device)
    return _with_new_parameters(loaded, fresh)


def enable_gradient_checkpointing(model: Any) -> None:
    inner = without_adapter(model)
    if not inner.supports_gradient_checkpointing:
        raise BatchwrightError(
            f"{type(inner).__name__} does not support gradient checkpointing.",
            "Leave --gradient-checkpointing out, and lower --micro-batch-tokens to save memory.",
        )
    enable = getattr(inner, "activation_checkpointing_enable", None) or inner.gradient_checkpointing_enable
    enable({"use_reentrant": False})


def _with_adapter(base: Any, adapter: str, objective: Objective) -> Any:
    peft = require("peft", package="peft", purpose="Opening an adapter")
    cure = f"Merge it first, and use the result: batchwright export {adapter} --output-dir merged"
    config = peft.PeftConfig.from_pretrained(adapter)
    brings_its_head = objective not in LABELLED or getattr(config, "modules_to_save", None)
    if config.task_type != adapter_task(objective) and not (config.task_type is None and brings_its_head):
        raise BatchwrightError(f"The adapter {adapter} was made for another task.", cure)
    try:
        return peft.PeftModel.from_pretrained(base, adapter, is_trainable=True)
    except RuntimeError as error:
        if "size mismatch" not in str(error):
            raise
        raise BatchwrightError(
            f"The adapter {adapter} does not fit this base model or these labels.",
            f"Check base_model_name_or_path in its adapter_config.json. If that is right: {cure}",
        ) from error


def _refuse_random_layers(adapted: Any, random: dict[str, nn.Parameter], adapter: str) -> None:
    """A layer that the base lacks must come whole from the adapter. PEFT then keeps the random one aside."""
    replaced = {id(parameter) for name, parameter in adapted.named_parameters() if ".original_module." in name}
    if lost := dict.fromkeys(name.rpartition(".")[0] for name, p in random.items() if id(p) not in replaced):
        raise BatchwrightError(
            f"Neither the adapter {adapter} nor its base model holds {', '.join(lost)}, which would be random.",
            "Train the adapter again, with those layers in its modules_to_save.",
        )


def _is_adapter(folder: str | Path) -> bool:
    return (Path(folder) / "adapter_config.json").exists()


def _name_labels(config: Any, info: ModelInfo, objective: Objective, labels: Sequence[str]) -> None:
    if objective not in LABELLED:
        return
    names = list(labels) or (["score"] if objective == "regress" else list(info.head_labels))
    config.id2label = dict(enumerate(names))
    config.label2id = {name: index for index, name in enumerate(names)}
    if objective in _PROBLEM_TYPES:
        config.problem_type = _PROBLEM_TYPES[objective]
    # A causal classifier finds each example's last token by the pad id.
    text_config, tokenizer = config.get_text_config(), info.tokenizer
    if getattr(text_config, "pad_token_id", None) is None:
        text_config.pad_token_id = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id


def _head_fits(info: ModelInfo, objective: Objective, labels: Sequence[str]) -> bool:
    per_token = any(name.endswith("TokenClassification") for name in info.config.architectures or ())
    if per_token != (objective == "tag"):
        return False
    return len(info.head_labels) == 1 if objective == "regress" else tuple(labels) in (info.head_labels, ())


def _from_pretrained(name: str, config: Any, objective: Objective, options: dict[str, Any]) -> tuple[Any, set[str]]:
    try:
        with _quietly():
            model, report = auto_class(objective).from_pretrained(
                name, config=config, output_loading_info=True, ignore_mismatched_sizes=True, **options
            )
    except Exception as error:  # safetensors, pickle and the hub each raise their own kinds
        if isinstance(error, MemoryError | torch.OutOfMemoryError):
            raise
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise BatchwrightError(
            f"Cannot load {name!r} as {_AUTO_CLASSES[objective]}: {reason}",
            "Check that its weights are whole and that this architecture has a head for the task.",
        ) from error
    fresh = set(report["missing_keys"]) | {key for key, *_ in report["mismatched_keys"]}
    # ignore_mismatched_sizes is meant for the head; a random layer in the body would be a broken checkpoint.
    body = {id(p) for name, p in model.base_model.named_parameters() if not name.startswith(("pooler", "lm_head"))}
    if lost := sorted(key for key, p in model.named_parameters() if key in fresh and id(p) in body):
        raise BatchwrightError(
            f"The weights in {name!r} do not fit its config: {len(lost)} are missing or misshapen, such as {lost[0]}.",
            "Download or save the model again.",
        )
    return model, fresh


def _reset_output_layer(model: Any) -> set[str]:
    """A head of the right size that learned other labels would start out confidently wrong."""
    name, layer = [(n, m) for n, m in model.named_modules() if isinstance(m, nn.Linear)][-1]
    nn.init.normal_(layer.weight, std=getattr(model.config, "initializer_range", 0.02))
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return {f"{name}.weight", f"{name}.bias"}


def _with_new_parameters(model: Any, names: set[str]) -> Loaded:
    new = {name: parameter for name, parameter in model.named_parameters() if name in names}
    layers = dict.fromkeys(name.rpartition(".")[0] for name in new)
    return Loaded(model, list(new.values()), (f"New, from random values: {', '.join(layers)}.",) if new else ())


def _adopt(
    model: Any, info: ModelInfo, objective: Objective, labels: Sequence[str], dtype: torch.dtype, device: Any
) -> Loaded:
    inner = without_adapter(model)
    if not has_head(inner, objective):
        raise BatchwrightError(
            f"The loaded model is a {type(inner).__name__}, which has no head for this task.",
            f"Load it with {_AUTO_CLASSES[objective]}, or pass its name instead.",
        )
    outputs = 1 if objective == "regress" else len(labels)
    if objective in LABELLED and outputs and inner.config.num_labels != outputs:
        raise BatchwrightError(
            f"The loaded model's head has {inner.config.num_labels} outputs, but the data needs {outputs}.",
            f"Load it with num_labels={outputs}, or pass its name instead.",
        )
    _name_labels(inner.config, info, objective, labels)
    if not getattr(inner, "is_quantized", False):
        # Parameters only: Module.to(dtype) would also round RoPE's frequencies.
        for parameter in model.parameters():
            if parameter.is_floating_point():
                parameter.data = parameter.data.to(dtype)
        inner.config.dtype = dtype
        model.to(device)
    return Loaded(model, [], ())


def _four_bit_options(dtype: torch.dtype, device: torch.device | None) -> dict[str, Any]:
    require("bitsandbytes", package="bitsandbytes", purpose="4-bit loading")
    quantization = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )
    return {"quantization_config": quantization, "device_map": {"": device or "cpu"}}


@contextmanager
def _quietly() -> Iterator[None]:
    """transformers reports a new head as a table of warnings; one notice says it instead."""
    logging = transformers.utils.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging._tqdm_active = False  # disable_progress_bar() would hide the hub's download bars as well
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging._tqdm_active = bars
