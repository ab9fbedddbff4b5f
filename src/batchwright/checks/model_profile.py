"""What the rules need to know about a model and its tokenizer."""

from __future__ import annotations

from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from transformers import PreTrainedModel

from batchwright.checks.facts import LossKind
from batchwright.errors import BatchwrightError
from batchwright.family import Family
from batchwright.model.anatomy import family_of, position_limit, without_adapter

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_HEADS: dict[str, LossKind] = {
    "ForSequenceClassification": LossKind.TEXT_CLASSES,
    "ForTokenClassification": LossKind.TOKEN_CLASSES,
    "ForMaskedLM": LossKind.MASKED,
    "ForCausalLM": LossKind.CAUSAL,
    "LMHeadModel": LossKind.CAUSAL,
    "ForConditionalGeneration": LossKind.CAUSAL,
    "EncoderDecoderModel": LossKind.CAUSAL,
}


_LANGUAGE_KINDS = {Family.CAUSAL: LossKind.CAUSAL, Family.SEQ2SEQ: LossKind.SEQ2SEQ, Family.ENCODER: LossKind.MASKED}


def is_stock(model: Any) -> bool:
    """A text model whose forward pass comes from transformers, with or without PEFT around it."""
    base = without_adapter(model)
    if not isinstance(base, PreTrainedModel) or base.main_input_name != "input_ids":
        return False
    return bool(type(base).forward.__module__.startswith("transformers"))


class ModelProfile:
    def __init__(self, model: Any, tokenizer: PreTrainedTokenizerBase) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.base = without_adapter(model)
        self.config = self.base.config
        self.text_config = self.config.get_text_config()
        self.name = type(self.base).__name__
        self.kind = self._kind()
        self.vocabulary = int(getattr(self.base.get_input_embeddings(), "num_embeddings", self.text_config.vocab_size))
        self.tokenizer_size = 0 if tokenizer is None else len(tokenizer)  # old tokenizers count anew each time
        self.limit = position_limit(self.config)
        self.pad, self.eos, self.unknown = (self._token(role) for role in ("pad", "eos", "unk"))
        self.model_pad = getattr(self.text_config, "pad_token_id", None)
        """Before Trainer aligns it with the tokenizer's."""
        self.bos = self._token("cls") if self._token("bos") is None else self._token("bos")

    def _kind(self) -> LossKind:
        names = [cls.__name__ for cls in type(self.base).__mro__]
        heads = [kind for name in names for head, kind in _HEADS.items() if name.endswith(head)]
        kind: LossKind = heads[0] if heads else LossKind.OTHER
        return (
            LossKind.SEQ2SEQ if kind is LossKind.CAUSAL and getattr(self.config, "is_encoder_decoder", False) else kind
        )

    def _token(self, role: str) -> int | None:
        value = getattr(self.text_config if self.tokenizer is None else self.tokenizer, f"{role}_token_id", None)
        return value if isinstance(value, int) else None

    @cached_property
    def language_kind(self) -> LossKind:
        """What a loss over the vocabulary means for this model."""
        with suppress(BatchwrightError):
            return _LANGUAGE_KINDS[family_of(self.config)]
        return LossKind.OTHER

    @cached_property
    def classes(self) -> int | None:
        if self.kind in (LossKind.TEXT_CLASSES, LossKind.TOKEN_CLASSES):
            return int(self.config.num_labels)
        return None if self.kind is LossKind.OTHER else getattr(self.base.get_output_embeddings(), "out_features", None)

    @cached_property
    def specials(self) -> list[int]:
        added = getattr(self.tokenizer, "added_tokens_decoder", {})
        marked = {number for number, token in added.items() if token.special}
        return sorted(marked | set(getattr(self.tokenizer, "all_special_ids", ())))

    @cached_property
    def enders(self) -> list[int]:
        """Tokens that end an answer: EOS, and a chat template's end of turn."""
        stops = getattr(getattr(self.base, "generation_config", None), "eos_token_id", None)
        found = {self.eos, self._token("sep"), *(stops if isinstance(stops, list) else ())}
        for number in self.specials:
            token = str(self.tokenizer.convert_ids_to_tokens(number)).lower()
            if any(word in token for word in ("im_end", "eot", "end_of_turn", "<|end|>", "endoftext", "<turn|>")):
                found.add(None if number == self.pad != self.eos else number)
        return sorted(number for number in found if number is not None)

    @cached_property
    def adds_bos(self) -> bool:
        return self.tokenizer is not None and self.tokenizer.encode("a")[:1] == [self.bos]

    @cached_property
    def shifts_labels(self) -> bool:
        """Most causal models shift the labels themselves; the decoder halves of BART and its kin do not."""
        return not hasattr(self.config, "decoder_layers") and self.config.model_type != "xlnet"

    @property
    def device(self) -> Any:
        return self.base.get_input_embeddings().weight.device

    @cached_property
    def tolerance(self) -> float:
        """The relative change that rounding alone can make."""
        return 1e-4 if self.base.dtype in (torch.float32, torch.float64) else 4e-2

    def decode(self, ids: list[int]) -> str:
        if self.tokenizer is None or not all(0 <= number < self.tokenizer_size for number in ids):
            return " " + " ".join(map(str, ids))
        return str(self.tokenizer.decode(ids))

    def token(self, number: int | None) -> str:
        return "none" if number is None else self.decode([number]).strip()
