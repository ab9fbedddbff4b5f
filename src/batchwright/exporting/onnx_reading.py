"""Write the files by which an ONNX export reads raw text as its run did, with neither torch nor Batchwright."""

import json
import re
from pathlib import Path
from typing import Any

from batchwright.data.records import Piece
from batchwright.encoding.codec import Codec, Frame
from batchwright.model.source import ModelSource
from batchwright.objectives.base import TargetKind
from batchwright.objectives.embed import POSITIVE, QUERY
from batchwright.recipe import Recipe

_PACKAGE = Path(__file__).parents[1]
_SOURCES = {
    "predict.py": "exporting/onnx_reader.py",
    "word_rule.py": "data/word_rule.py",
    "word_windows.py": "encoding/word_windows.py",
}
_SETTINGS = "reading.json"
READER_FILES = (*_SOURCES, _SETTINGS)
_OWN_IMPORT = re.compile(r"^from batchwright\.\w+\.", re.MULTILINE)


def write_reader(source: ModelSource, recipe: Recipe, folder: Path) -> None:
    """`folder` holds tokenizer.json already."""
    for name, path in _SOURCES.items():
        code = _OWN_IMPORT.sub("from ", (_PACKAGE / path).read_text(encoding="utf-8"))
        (folder / name).write_text(code, encoding="utf-8")
    (folder / _SETTINGS).write_text(json.dumps(_settings(source, recipe), indent=2), encoding="utf-8")
    _limit_tokenizer(source, recipe, folder)


def fields_of(recipe: Recipe) -> list[str]:
    return list(dict.fromkeys(path for template in recipe.columns.inputs for path in template.fields))


def _settings(source: ModelSource, recipe: Recipe) -> dict[str, Any]:
    columns = recipe.columns
    codec = Codec(source.tokenizer)
    frame = Frame.around(codec, [columns.inputs])
    settings = {
        "kind": columns.target_kind.name.lower(),
        "fields": fields_of(recipe),
        "templates": [
            [{"text": part.text} if isinstance(part, Piece) else {"field": part} for part in template.parts]
            for template in columns.inputs
        ],
        "labels": recipe.labels,
        "max_length": recipe.max_length,
        "head": frame.head,
        "middle": frame.middle,
        "tail": frame.tail,
        "types": frame.types,
    }
    objective: Any = recipe.objective
    match columns.target_kind:
        case TargetKind.TAGS:
            adds_its_own_space = codec.ids([" a"]) != codec.continuation_ids([" a"])
            rule = columns.word_rule and columns.word_rule.to_json()
            return settings | {"word_rule": rule, "before_a_word": "" if adds_its_own_space else " "}
        case TargetKind.MATCH:
            prompts = {"query": objective.prompt(QUERY), "document": objective.prompt(POSITIVE)}
            return settings | {
                "prompts": prompts,
                "prompts_once": objective.prompts_once,
                "lowers_case": objective.lowers_case,
            }
        case TargetKind.SPAN:
            return settings | {"longest_answer": objective.longest_answer, "may_abstain": objective.may_abstain}
        case TargetKind.WHOLE_TEXT:
            return settings | {"mask_id": source.tokenizer.mask_token_id}
    return settings


def _limit_tokenizer(source: ModelSource, recipe: Recipe, folder: Path) -> None:
    """So that tokenizer.json alone pads a batch, and cuts a text where the run did."""
    from tokenizers import Tokenizer

    file = str(folder / "tokenizer.json")
    tokenizer = Tokenizer.from_file(file)
    filler = source.tokenizer.pad_token_id
    if filler is None:
        filler = getattr(source.config, "pad_token_id", None) or 0
    tokenizer.enable_padding(pad_id=filler, pad_token=tokenizer.id_to_token(filler))
    tokenizer.no_truncation()
    if recipe.max_length:
        tokenizer.enable_truncation(recipe.max_length)
    tokenizer.save(file)
