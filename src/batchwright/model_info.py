"""What a model's config and tokenizer say about it. No weights are read here."""

from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any, Literal

from batchwright.errors import BatchwrightError

Family = Literal["causal", "seq2seq", "encoder"]

# Relative positions set no hard limit, but T5's quality and cost past this length are poor.
_RELATIVE_SOURCE_LIMIT = 1024
_TOKENIZER_FILES = ("*tokenizer*", "*vocab*", "*.model", "*.spm", "*.tiktoken")
_POSITION_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_sequence_length")


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    name: str
    config: Any
    tokenizer: Any
    family: Family
    hard_limit: int | None
    """The most tokens that a sequence can hold; None where positions are relative or absent."""

    @property
    def default_limit(self) -> int | None:
        """The length to cut at when the user gives none."""
        if self.hard_limit is None and self.family == "seq2seq":
            return _RELATIVE_SOURCE_LIMIT
        return self.hard_limit

    @property
    def vocabulary_size(self) -> int | None:
        return getattr(self.config.get_text_config(), "vocab_size", None)

    @property
    def head_labels(self) -> tuple[str, ...]:
        """The names of an existing classifier's labels, by id; empty where the checkpoint has no such head."""
        if not any(name.endswith("Classification") for name in self.config.architectures or ()):
            return ()
        return self.config_labels

    @property
    def config_labels(self) -> tuple[str, ...]:
        """By id. Every config has some, with or without a head."""
        return tuple(str(label) for _, label in sorted(self.config.id2label.items()))


def describe_model(model: Any, tokenizer: Any = None, *, trust_remote_code: bool = False) -> ModelInfo:
    """`model` is a hub name, a folder (a PEFT adapter's too) or a loaded model; `tokenizer` a name or a loaded one."""
    if isinstance(model, str | Path):
        name = str(model)
        config = _load_config(name, trust_remote_code)
        tokenizer = name if tokenizer is None else tokenizer
    elif not hasattr(model, "config"):
        raise BatchwrightError(
            f"The model is a {type(model).__name__}.", "Pass a hub name, a folder or a loaded model."
        )
    elif tokenizer is None:
        raise BatchwrightError("A loaded model comes without its tokenizer.", "Pass tokenizer= as well.")
    else:
        config = model.config
        name = config.name_or_path or type(model).__name__
    if isinstance(tokenizer, str | Path):
        tokenizer = _load_tokenizer(str(tokenizer), trust_remote_code)
    family = family_of(config)
    return ModelInfo(name=name, config=config, tokenizer=tokenizer, family=family, hard_limit=position_limit(config))


def family_of(config: Any) -> Family:
    from transformers.models.auto import modeling_auto

    if getattr(config, "is_encoder_decoder", False):
        return "seq2seq"
    # BERT and its kin also have a causal class, which is causal only when the config says so.
    if config.model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        return "causal" if getattr(config, "is_decoder", False) else "encoder"
    if config.model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return "causal"
    remote_classes = getattr(config, "auto_map", None) or {}
    if "AutoModelForCausalLM" in remote_classes:
        return "causal"
    if remote_classes or config.model_type in modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES:
        return "encoder"
    raise BatchwrightError(
        f"A model of type {config.model_type!r} is not a text model that can be fine-tuned here.",
        "Choose a causal, seq2seq or encoder model.",
    )


def position_limit(config: Any) -> int | None:
    config = config.get_text_config()
    if hasattr(config, "relative_attention_num_buckets") and getattr(config, "is_encoder_decoder", False):
        return None
    limit = next((value for key in _POSITION_KEYS if (value := getattr(config, key, None))), None)
    if limit is None or limit < 0:
        return None
    return int(limit) - first_position(config)


def first_position(config: Any) -> int:
    """RoBERTa and its descendants number positions from just after the pad id."""
    after_pad = {
        "camembert", "data2vec-text", "ibert", "longformer", "luke", "mpnet", "roberta", "roberta-prelayernorm",
        "xlm-roberta", "xlm-roberta-xl", "xmod",
    }  # fmt: skip
    return int(config.pad_token_id) + 1 if config.model_type in after_pad else 0


def adapter_base(name: str) -> str | None:
    """The base model's name, where `name` is a PEFT adapter."""
    import json

    from transformers.utils import find_adapter_config_file

    found = find_adapter_config_file(name)
    return json.loads(Path(found).read_text(encoding="utf-8"))["base_model_name_or_path"] if found else None


def _load_config(name: str, trust_remote_code: bool) -> Any:
    from transformers import AutoConfig

    def load(source: str) -> Any:
        return AutoConfig.from_pretrained(source, trust_remote_code=trust_remote_code)

    try:
        try:
            return load(name)
        except (OSError, ValueError):
            if not (base := adapter_base(name)):
                raise
    except (OSError, ValueError) as error:
        raise _holds_no_model_yet(Path(name)) or _unloadable("model", name, error) from error
    try:
        return load(base)
    except (OSError, ValueError) as error:
        raise _unloadable_base(name, base, error) from error


def _load_tokenizer(name: str, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer

    absent = BatchwrightError(f"{name} holds no tokenizer.", "Save one there with tokenizer.save_pretrained().")
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
    except (OSError, ValueError, ImportError, TypeError) as error:
        is_bare = Path(name).is_dir() and not any(any(Path(name).glob(kind)) for kind in _TOKENIZER_FILES)
        raise absent if is_bare else _unloadable("tokenizer of", name, error) from error
    # With no vocabulary file, transformers builds a tokenizer of special tokens alone and does not complain.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise absent
    return tokenizer


def _holds_no_model_yet(folder: Path) -> BatchwrightError | None:
    cure = "Finish the run with `batchwright train --resume`, and give the run's folder."
    if (folder / "state.json").is_file() and any(folder.glob("tensors-*.safetensors")):
        return BatchwrightError(f"{folder} is a checkpoint, which serves only to resume a run.", cure)
    if (folder / "batchwright.running.json").is_file() and not (folder / "config.json").exists():
        return BatchwrightError(f"The run in {folder} has not finished, so it holds no model yet.", cure)
    return None


def _unloadable_base(adapter: str, base: str, error: Exception) -> BatchwrightError:
    moved = "Put it back, or give its new place as base_model_name_or_path in the adapter's adapter_config.json."
    if PureWindowsPath(base).root and not Path(base).exists():  # which reads both kinds of separator
        return BatchwrightError(f"The adapter {adapter} needs its base model, and {base} does not exist.", moved)
    failure = _unloadable("adapter's base model", base, error)
    return BatchwrightError(failure.cause, f"{failure.cure} The name comes from adapter_config.json in {adapter}.")


def _unloadable(what: str, name: str, error: Exception) -> BatchwrightError:
    reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
    if "trust_remote_code" in str(error):
        cure = "It comes with Python code of its own. Read that code, then pass --trust-remote-code."
    elif "sentencepiece" in str(error).lower() or "protobuf" in str(error):
        cure = "Run: pip install sentencepiece protobuf"
    else:
        cure = "Give a hub name (org/model) or a folder that holds config.json. A gated model needs `hf auth login`."
    if isinstance(error, OSError) and not Path(name).exists():
        reason = f"there is no such folder, and the hub did not supply it. {reason}"
    return BatchwrightError(f"Cannot load the {what} {name!r}: {reason}", cure)
