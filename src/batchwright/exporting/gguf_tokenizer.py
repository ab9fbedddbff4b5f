"""Say in the terms of llama.cpp's converter how the run tokenizes, prompts and stops.

Left as transformers saves it, a SentencePiece tokenizer converts without an error and then splits every text otherwise.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from batchwright.errors import require
from batchwright.exporting.prompting import ChatSample, Prompting

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

EXTRA = "batchwright[gguf]"
_SPACE = "\u2581"


@dataclass(frozen=True)
class PromptStart:
    """What llama.cpp and Ollama add to a template's text."""

    token: str
    """Goes before every prompt; empty for none."""
    adds_space: bool
    """A space goes before the first word, and also after every added token. They cannot add one of the two alone."""
    template_adds_space: bool

    @classmethod
    def of(cls, prompting: Prompting, samples: Sequence[ChatSample]) -> PromptStart:
        tokenizer = prompting.tokenizer
        first = samples[0]
        start = prompting.start if first.ids[0] == tokenizer.bos_token_id else ""
        added = set(tokenizer.get_added_vocab().values())
        at_start, after_added = (
            any(token.startswith(_SPACE) for token in tokenizer.tokenize(f"{mark}a"))
            for mark in ("", tokenizer.eos_token)
        )
        at_start = at_start and (not prompting.is_chat or first.ids[0] not in added)
        adds_space = after_added or (at_start and not any(added.intersection(sample.ids[1:]) for sample in samples))
        return cls(start, adds_space, at_start and not adds_space)


def prepare_for_converter(folder: Path, prompting: Prompting, start: PromptStart, stop: int) -> None:
    """Changes the files of the plain model in `folder`."""
    settings = {
        "add_bos_token": bool(start.token),
        "add_eos_token": False,
        "eos_token": prompting.tokenizer.convert_ids_to_tokens(stop),
    }
    if _write_sentencepiece(folder, prompting.tokenizer):
        settings["add_prefix_space"] = start.adds_space
    _update(folder / "tokenizer_config.json", settings)
    if not prompting.is_chat:  # such a task has a right answer, as in `chat`
        _update(folder / "generation_config.json", {"temperature": 0.0})
        for other in folder.glob("additional_chat_templates/*"):
            other.unlink()
    jinja = prompting.jinja(space_first=start.template_adds_space)
    (folder / "chat_template.jinja").write_text(jinja, encoding="utf-8", newline="\n")


def print_tokens(file: Path, ids: Collection[int]) -> None:
    """llama.cpp leaves control tokens out of an answer, and its converter takes any <|name|> for one."""
    gguf = require("gguf", package=EXTRA, purpose="GGUF")
    types = gguf.GGUFReader(file, "r+").fields[gguf.Keys.Tokenizer.TOKEN_TYPE]
    for token in ids:
        types.parts[types.data[token]][0] = gguf.TokenType.USER_DEFINED


def _update(file: Path, settings: dict[str, object]) -> None:
    file.write_text(json.dumps(json.loads(file.read_bytes()) | settings), encoding="utf-8")


def _write_sentencepiece(folder: Path, tokenizer: PreTrainedTokenizerBase) -> bool:
    """The converter reads the order of merges only from tokenizer.model, which transformers no longer saves.

    It is built from the run's own tokenizer, so it has the added tokens and needs no file of the base model.
    """
    described = json.loads(tokenizer.backend_tokenizer.to_str())["model"] if tokenizer.is_fast else {}
    if described.get("type") != "BPE" or not described["byte_fallback"] or tokenizer.unk_token_id is None:
        return False
    messages = require("sentencepiece.sentencepiece_model_pb2", package=EXTRA, purpose="GGUF")
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(described["merges"])))}
    added = tokenizer.added_tokens_decoder
    model = messages.ModelProto()
    model.trainer_spec.model_type = model.trainer_spec.BPE
    model.trainer_spec.byte_fallback = True
    as_bytes = {f"<0x{byte:02X}>" for byte in range(256)}
    for number, text in enumerate(tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))):
        piece = model.pieces.add(piece=text, score=-ranks.get(text, len(described["merges"])))
        if number == tokenizer.unk_token_id:
            piece.type = piece.UNKNOWN
        elif text in as_bytes:
            piece.type = piece.BYTE
        elif number in added and added[number].special:
            piece.type = piece.CONTROL
    (folder / "tokenizer.model").write_bytes(model.SerializeToString())
    # Only from this file does the converter learn that a token is kept whole. Runs of spaces come about by merges.
    whole = {token.content: n for n, token in added.items() if not token.special and _SPACE not in token.content}
    (folder / "added_tokens.json").write_text(json.dumps(whole), encoding="utf-8")
    return True
