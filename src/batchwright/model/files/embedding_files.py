"""Read and write the files by which sentence-transformers knows how a model makes its vectors."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from batchwright.errors import BatchwrightError
from batchwright.model.files.source import ModelSource
from batchwright.model.multimodal import file_of
from batchwright.run_files import CARD

MODULES = "modules.json"
LENGTH = "sentence_bert_config.json"
_SETTINGS = "config_sentence_transformers.json"
_POOLING_FLAGS = {"cls": "cls_token", "mean": "mean_tokens", "max": "max_tokens", "lasttoken": "lasttoken"}
_QUERY_IN_A_CARD = re.compile(r"""["'`]([a-z_]*query: )""")
_DOCUMENT_IN_A_CARD = re.compile(r"""["'`]([a-z_]*(?:passage|document): )""")


@dataclass(frozen=True)
class EmbeddingSettings:
    pooling: str = "mean"
    normalizes: bool = True
    lowers_case: bool = False
    prompts: tuple[tuple[str, str], ...] = ()
    """The words before a text, by the name of its use."""
    default_prompt: str | None = None
    own_length: int | None = None


def read_settings(source: ModelSource) -> EmbeddingSettings | None:
    """Give None for a model that sentence-transformers did not save, and refuse one that cannot be trained here."""
    modules = source.json_file(MODULES)
    if modules is None:
        return None
    if not (isinstance(modules, list) and modules and all(map(_is_a_module, modules))):
        raise _damaged(source, MODULES, "it is no list of modules, each with a type and a path")
    paths = {module["type"].rpartition(".")[2]: module["path"] for module in modules}
    pooling = _object(source, f"{paths['Pooling']}/config.json") if "Pooling" in paths else {}
    modes = _pooling_modes(pooling)
    obstacles = [f"a {kind} layer" for kind in paths if kind not in ("Transformer", "Pooling", "Normalize")]
    if len(modes) != 1 or modes[0] not in _POOLING_FLAGS:
        obstacles.append(f"the pooling {' and '.join(modes) or 'none'}")
    if not pooling.get("include_prompt", True):
        obstacles.append("a pooling that leaves out the prompt")
    if obstacles:
        raise BatchwrightError(
            f"{source.name} makes its vectors with {obstacles[0]}, which cannot be trained here.",
            "Choose a model that takes the mean, the maximum, the first or the last of its token vectors.",
        )
    settings = _object(source, _SETTINGS)
    length = _object(source, LENGTH)
    prompts = settings.get("prompts") or {}
    if not (isinstance(prompts, dict) and all(isinstance(words, str | None) for words in prompts.values())):
        raise _damaged(source, _SETTINGS, "its prompts are not texts by name")
    return EmbeddingSettings(
        pooling=modes[0],
        normalizes="Normalize" in paths,
        lowers_case=bool(length.get("do_lower_case")),
        prompts=tuple(prompts.items()),
        default_prompt=settings.get("default_prompt_name"),
        own_length=length.get("max_seq_length") or _object(source, "tokenizer_config.json").get("model_max_length"),
    )


def write_settings(settings: EmbeddingSettings, width: int, folder: Path) -> None:
    kinds = ["Transformer", "Pooling", "Normalize"] if settings.normalizes else ["Transformer", "Pooling"]
    modules = [
        {"idx": n, "name": str(n), "path": f"{n}_{kind}" if n else "", "type": f"sentence_transformers.models.{kind}"}
        for n, kind in enumerate(kinds)
    ]
    flags = {f"pooling_mode_{flag}": mode == settings.pooling for mode, flag in _POOLING_FLAGS.items()}
    files = {
        MODULES: modules,
        "1_Pooling/config.json": {"word_embedding_dimension": width, **flags},
        LENGTH: {"max_seq_length": settings.own_length, "do_lower_case": settings.lowers_case},
        _SETTINGS: {
            "prompts": dict(settings.prompts),
            "default_prompt_name": settings.default_prompt,
            "similarity_fn_name": "cosine",
        },
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content, indent=2), encoding="utf-8")


def prompts_in_card(source: ModelSource) -> tuple[str, str] | None:
    """Find the words before a query and before a document. Older models name theirs only in their card."""
    files = (file_of(home, CARD, revision) for home, revision in source.homes.items())
    file = next(filter(None, files), None)
    card = Path(file).read_text(encoding="utf-8", errors="replace") if file else ""
    query = _QUERY_IN_A_CARD.search(card)
    document = _DOCUMENT_IN_A_CARD.search(card)
    return (query[1], document[1]) if query and document else None


def _is_a_module(entry: object) -> bool:
    return isinstance(entry, dict) and all(isinstance(entry.get(key), str) for key in ("type", "path"))


def _object(source: ModelSource, path: str) -> dict[str, Any]:
    """Read a file of settings. One that the model lacks has none."""
    content = source.json_file(path)
    if not isinstance(content, dict | None):
        raise _damaged(source, path, "it is no JSON object")
    return content or {}


def _damaged(source: ModelSource, path: str, reason: str) -> BatchwrightError:
    return BatchwrightError(f"{path} of {source.name} is damaged: {reason}.", "Copy or download it again.")


def _pooling_modes(config: dict[str, Any]) -> list[str]:
    """List the ways of pooling that are on. Older files have a flag for each."""
    if mode := config.get("pooling_mode"):
        return [mode] if isinstance(mode, str) else list(mode)
    by_flag = {flag: mode for mode, flag in _POOLING_FLAGS.items()}
    flags = [
        name.removeprefix("pooling_mode_") for name, on in config.items() if name.startswith("pooling_mode_") and on
    ]
    return [by_flag.get(flag, flag) for flag in flags]
