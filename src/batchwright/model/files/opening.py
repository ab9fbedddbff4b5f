"""Load a model's config and tokenizer, or say why they cannot be loaded."""

from __future__ import annotations

import json
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING

from batchwright.errors import BatchwrightError, first_line
from batchwright.model.files.adapter import Adapter, adapter_shapes
from batchwright.model.files.hub_files import damaged_file
from batchwright.model.files.quantization import gguf_refusal
from batchwright.model.multimodal import config_that_names, is_multimodal
from batchwright.run.folder import RunFolder

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

_TOKENIZER_FILES = ("*tokenizer*", "*vocab*", "*.model", "*.spm", "*.tiktoken")


def tokenizer_home(name: str) -> str:
    """Other tools save an adapter without its tokenizer."""
    is_bare = Path(name).is_dir() and not any(Path(name).glob("tokenizer*"))
    adapter = Adapter.at(name) if is_bare else None
    return adapter.base if adapter else name


def load_config(name: str, revision: str | None, trust_remote_code: bool) -> PreTrainedConfig:
    from transformers import AutoConfig

    def load(source: str, revision: str | None) -> object:
        return AutoConfig.from_pretrained(source, revision=revision, trust_remote_code=trust_remote_code)

    try:
        try:
            return load(name, revision)
        except (OSError, ValueError):
            if not (adapter := Adapter.at(name, revision)):
                raise
    except (OSError, ValueError) as error:
        raise RunFolder(Path(name)).why_no_model() or gguf_refusal(name) or _unloadable("model", name, error) from error
    try:
        config = load(adapter.base, adapter.base_revision)
    except (OSError, ValueError) as error:
        raise _unloadable_base(name, adapter.base, error) from error
    return config_that_names(adapter_shapes(name, revision), config) if is_multimodal(config) else config


def load_tokenizer(name: str, revision: str | None, trust_remote_code: bool) -> PreTrainedTokenizerBase:
    from transformers import AutoTokenizer

    absent = BatchwrightError(f"{name} holds no tokenizer.", "Save one there with tokenizer.save_pretrained().")
    absent = gguf_refusal(name) or absent
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=trust_remote_code)
    except (OSError, ValueError, ImportError, TypeError) as error:
        is_bare = Path(name).is_dir() and not any(any(Path(name).glob(kind)) for kind in _TOKENIZER_FILES)
        raise absent if is_bare else _unloadable("tokenizer of", name, error) from error
    # With no vocabulary file, transformers builds a tokenizer of special tokens alone and does not complain.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise absent
    return tokenizer


def _unloadable_base(adapter: str, base: str, error: Exception) -> BatchwrightError:
    moved = "Put it back, or give its new place as base_model_name_or_path in the adapter's adapter_config.json."
    is_a_path = PureWindowsPath(base).root or base.startswith("./")  # which reads both kinds of separator
    if is_a_path and not Path(base).exists():
        return BatchwrightError(f"The adapter {adapter} needs its base model, and {base} does not exist.", moved)
    failure = _unloadable("adapter's base model", base, error)
    return BatchwrightError(failure.cause, f"{failure.cure} The name comes from adapter_config.json in {adapter}.")


def _unloadable(what: str, name: str, error: Exception) -> BatchwrightError:
    for file in sorted(
        {*Path(name).glob("*config.json"), *Path(name).glob("*token*.json"), *Path(name).glob("vocab.json")}
    ):
        try:
            json.loads(file.read_bytes())
        except ValueError as damage:
            return damaged_file(file, damage)
    reason = first_line(error)
    if "trust_remote_code" in str(error):
        cure = "It comes with Python code of its own. Read that code, then pass --trust-remote-code."
    elif "gated repo" in str(error):
        cure = f"Ask for access at https://huggingface.co/{name}, and then run `hf auth login`."
        return BatchwrightError(f"Cannot load the {what} {name!r}: it is gated, and you have no access yet.", cure)
    elif "sentencepiece" in str(error).lower() or "protobuf" in str(error):
        cure = "Run: pip install sentencepiece protobuf"
    else:
        cure = "Give a hub name (org/model) or a folder that holds config.json. A gated model needs `hf auth login`."
    if isinstance(error, OSError) and not Path(name).exists():
        reason = f"there is no such folder, and the hub did not supply it. {reason}"
    return BatchwrightError(f"Cannot load the {what} {name!r}: {reason}", cure)
