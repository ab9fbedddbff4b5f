"""The architectures that are tried, as configs from which models with random weights are built."""

from __future__ import annotations

import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
import transformers
from tokenizers import Tokenizer, models

from batchwright.family import Family
from batchwright.heads import PRETRAINING_HEADS, ClassHead, Head
from batchwright.model.anatomy import blocks, family_of, stacks
from batchwright.model.files.source import ModelSource
from batchwright.model.weights.loading import auto_class, config_for, load_model
from batchwright.model.weights.lora import LoraChoices, add_lora

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

    from batchwright.model_types import Model

LORA_RANK = 16

_TINY = {"vocab_size": 256, "hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
_TINY_DECODER = _TINY | {"intermediate_size": 128, "num_key_value_heads": 2, "max_position_embeddings": 4096}
_WINDOWS_AND_CAP = {
    "head_dim": 32,
    "query_pre_attn_scalar": 32,
    "sliding_window": 24,
    "layer_types": ["sliding_attention", "full_attention"],
    "final_logit_softcapping": 4.0,
}
_TINY_T5 = {"vocab_size": 256, "d_model": 128, "d_kv": 32, "d_ff": 128, "num_layers": 2, "num_heads": 4}
_QWEN = {"num_key_value_heads": 2, "tie_word_embeddings": True}
_QWEN_HALF_BILLION = _QWEN | {
    "vocab_size": 151_936,
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
}
_QWEN_FOR_A_CPU = _QWEN | _TINY | {"vocab_size": 4096, "hidden_size": 256, "intermediate_size": 768}


@dataclass(frozen=True)
class Specimen:
    name: str
    config: PreTrainedConfig
    head: Head
    labels: tuple[str, ...] = ()
    trust_remote_code: bool = False

    def source(self, model: Model | None = None) -> ModelSource:
        config = self.config if model is None else model.config
        return ModelSource(
            name=self.name, config=config, tokenizer=_no_words(), loaded=model, trust_remote_code=self.trust_remote_code
        )

    def build(self, device: str, dtype: torch.dtype = torch.float32) -> Any:
        """With dropout off, and with weights large enough that attention is far from even."""
        config = config_for(self.source(), self.head, self.labels)
        config.initializer_range = config.init_std = config.hidden_size**-0.5
        torch.manual_seed(0)
        with torch.device(device):
            model = auto_class(self.head, config).from_config(
                config, dtype=dtype, trust_remote_code=self.trust_remote_code
            )
        for module in model.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.0
        return model.train()

    def adapted(self, model: Model) -> Any:
        """With adapters as they are later in a run. At first, half of each is zero and the other gets no gradient."""
        source = load_model(self.source(model), self.head, self.labels, device=model.device)
        adapted = add_lora(source, self.head, LoraChoices(LORA_RANK)).model
        for name, parameter in adapted.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(parameter, std=0.02)
        return adapted.train()

    @property
    def family(self) -> Family:
        return family_of(self.config)

    @cached_property
    def outline(self) -> Model:
        """The model without weights."""
        return self.build("meta")

    @cached_property
    def parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.outline.parameters())

    @cached_property
    def layers(self) -> int:
        return sum(len(blocks(stack)) for stack in stacks(self.outline) if stack is not None)


def built_in_specimens() -> list[Specimen]:
    """Grouped queries; a sliding window and capped logits; cross-attention and a relative bias; an encoder's head."""
    encoder = _built_in("bert", _TINY | {"intermediate_size": 128, "max_position_embeddings": 4096})
    return [
        _built_in("qwen2", _TINY_DECODER | _QWEN),
        _built_in("gemma3_text", _TINY_DECODER | _WINDOWS_AND_CAP),
        _built_in("t5", _TINY_T5 | {"feed_forward_proj": "gated-gelu", "decoder_start_token_id": 0}),
        replace(encoder, head=ClassHead(), labels=("a", "b", "c")),
    ]


def timed_specimen(device: str) -> Specimen:
    """On a card, it has the size of Qwen2.5-0.5B."""
    return _built_in("qwen2", _QWEN_HALF_BILLION if device == "cuda" else _QWEN_FOR_A_CPU)


def named_specimen(name: str, *, trust_remote_code: bool) -> tuple[Specimen, list[str]]:
    """Reads the config alone. Also gives a note on each thing that was changed."""
    whole = ModelSource.open(name, _no_words(), trust_remote_code=trust_remote_code).config
    config = copy.deepcopy(whole.get_text_config())
    notes = []
    if config.model_type != whole.model_type:
        notes.append(f"Only the text model of {name} is built.")
    if vars(config).pop("quantization_config", None) or getattr(whole, "quantization_config", None):
        notes.append(f"The weights of {name} are not quantized here.")
    if kinked := [key for key, value in vars(config).items() if isinstance(value, str) and value == "relu"]:
        notes.append("GELU stands in for ReLU, at whose kink a rounding error can switch a gradient on or off.")
        config.update(dict.fromkeys(kinked, "gelu"))
    head = PRETRAINING_HEADS[family_of(config)]
    return Specimen(name, _repeatable(config), head, trust_remote_code=trust_remote_code), notes


def _built_in(model_type: str, settings: dict[str, Any]) -> Specimen:
    config = transformers.AutoConfig.for_model(model_type, pad_token_id=0, bos_token_id=1, eos_token_id=2, **settings)
    return Specimen(model_type, _repeatable(config), PRETRAINING_HEADS[family_of(config)])


def _repeatable(config: PreTrainedConfig) -> object:
    """Nothing random in a forward pass, and no loss but the head's."""
    random = [
        key for key, value in vars(config).items() if isinstance(value, float) and ("drop" in key or "jitter" in key)
    ]
    config.update(dict.fromkeys(random, 0.0))
    config.update({key: False for key in ("use_cache", "output_router_logits") if hasattr(config, key)})
    return config


def _no_words() -> object:
    """The examples are made as ids, but a source has a tokenizer."""
    return transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel()))
