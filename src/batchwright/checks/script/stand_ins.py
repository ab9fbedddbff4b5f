"""What the names that libraries have removed used to do."""

from __future__ import annotations

import importlib
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import torch
import transformers

from batchwright.checks.hooks import Hooks
from batchwright.checks.script.services import Inert
from batchwright.example import IGNORE

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Original = Callable[..., Any]


class _AdamW(torch.optim.AdamW):
    """With the arguments and defaults that the one in transformers had."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        correct_bias: bool = True,
        no_deprecation_warning: bool = False,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay)


def _blocks(
    tokenizer: PreTrainedTokenizerBase, file_path: str, block_size: int, *_: object, **__: object
) -> list[torch.Tensor]:
    ids = tokenizer.encode(Path(file_path).read_text(encoding="utf-8"), add_special_tokens=False, verbose=False)
    frame = tokenizer.encode("")
    size = block_size - len(frame)
    starts = range(0, len(ids) - size + 1, size)
    return [torch.tensor([*frame[:1], *ids[start : start + size], *frame[1:]]) for start in starts]


def _lines(tokenizer: PreTrainedTokenizerBase, file_path: str, block_size: int) -> list[dict[str, torch.Tensor]]:
    lines = [line for line in Path(file_path).read_text(encoding="utf-8").splitlines() if line.strip()]
    return [
        {"input_ids": torch.tensor(ids)} for ids in tokenizer(lines, truncation=True, max_length=block_size).input_ids
    ]


class _AutoWithHead:
    @staticmethod
    def from_pretrained(name: str, **kwargs: object) -> Any:
        config = kwargs.get("config") or transformers.AutoConfig.from_pretrained(name)
        kind = "MaskedLM" if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING else "CausalLM"
        kind = "Seq2SeqLM" if getattr(config, "is_encoder_decoder", False) else kind
        return getattr(transformers, f"AutoModelFor{kind}").from_pretrained(name, **kwargs)


class _Metric:
    """Loaded at its first use, so that training is checked also where `evaluate` or the hub is missing."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        self._load = cache(lambda: importlib.import_module("evaluate").load(*args, **kwargs))

    def __getattr__(self, name: str) -> object:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._load(), name)


def _linear_schedule(optimizer: torch.optim.Optimizer, warmup_steps: int, t_total: int, last_epoch: int = -1) -> object:
    return transformers.get_linear_schedule_with_warmup(optimizer, warmup_steps, t_total, last_epoch)


def _appended(table: Any, other: object, ignore_index: bool = False, **kwargs: object) -> object:
    pandas = sys.modules["pandas"]
    parts = other if isinstance(other, list) else [other]
    if table.ndim == 2:
        parts = [part if isinstance(part, pandas.DataFrame) else pandas.DataFrame([part]) for part in parts]
    return pandas.concat([table, *parts], ignore_index=ignore_index, **kwargs)


def placeholder(module: str, name: str) -> type:
    """For a name that has no stand-in. Many a script imports more than it uses."""

    def fail(*_: object, **__: object) -> NoReturn:
        raise ImportError(f"cannot import name {name!r} from {module!r}")

    def look_up(cls: type, attribute: str) -> NoReturn:
        if attribute.startswith("_"):
            raise AttributeError(attribute)
        fail()

    made: type = type("Missing", (type,), {"__call__": fail, "__getattr__": look_up})(name, (), {})
    return made


@contextmanager
def _as_target(tokenizer: PreTrainedTokenizerBase) -> Iterator[None]:
    def as_target(original: Original, self: Any, text: object = None, *args: object, **kwargs: object) -> object:
        return original(self, *args, **{"text_target": text} | kwargs)

    with Hooks() as hooks:
        hooks.wrap(transformers.PreTrainedTokenizerBase, "__call__", as_target)
        yield


def _seq2seq_batch(
    tokenizer: PreTrainedTokenizerBase,
    src_texts: object,
    tgt_texts: object = None,
    max_target_length: int | None = None,
    **kwargs: object,
) -> object:
    kwargs = {"padding": "longest", "truncation": True} | kwargs
    batch = tokenizer(src_texts, **kwargs)
    if tgt_texts is not None:
        kwargs["max_length"] = max_target_length or kwargs.get("max_length")
        batch["labels"] = tokenizer(text_target=tgt_texts, **kwargs)["input_ids"]
    return batch


def _chat_format(model: Any, tokenizer: PreTrainedTokenizerBase, **_: object) -> tuple[object, object]:
    start = "<|im_start|>"
    end = "<|im_end|>"
    tokenizer.add_special_tokens({"bos_token": start, "eos_token": end, "pad_token": end})
    tokenizer.chat_template = (
        "{% for turn in messages %}{{ bos_token + turn.role + '\\n' + turn.content + eos_token + '\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ bos_token + 'assistant\\n' }}{% endif %}"
    )
    model.resize_token_embeddings(len(tokenizer))
    return model, tokenizer


def _answers_only(
    response_template: Any, *_: object, tokenizer: PreTrainedTokenizerBase, **__: object
) -> Callable[[object], object]:
    """It learned what follows the last marker, and nothing of a row without one."""
    is_text = isinstance(response_template, str)
    marker = tokenizer.encode(response_template, add_special_tokens=False) if is_text else list(response_template)
    whole = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)

    def collate(rows: Any) -> Any:
        batch = whole([{"input_ids": row["input_ids"]} for row in rows])
        for ids, labels in zip(batch["input_ids"].tolist(), batch["labels"], strict=True):
            ends = [at for at in range(len(marker), len(ids) + 1) if ids[at - len(marker) : at] == marker]
            labels[: max(ends, default=len(ids))] = IGNORE
        return batch

    return collate


IN_LAZY_MODULES = {
    "setup_chat_format": _chat_format,
    "DataCollatorForCompletionOnlyLM": _answers_only,
    "AdamW": _AdamW,
    "TextDataset": _blocks,
    "LineByLineTextDataset": _lines,
    "AutoModelWithLMHead": _AutoWithHead,
    "MODEL_WITH_LM_HEAD_MAPPING": transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
    "WarmupLinearSchedule": _linear_schedule,
}
IN_MODULES: dict[str, dict[str, object]] = {
    "transformers.optimization": {"AdamW": _AdamW},
    "transformers.utils": {"send_example_telemetry": Inert()},
    "datasets": {"load_metric": _Metric},
    "numpy": {"int": int, "float": float, "object": object, "str": str, "Inf": math.inf, "NaN": math.nan},
    "peft": {
        "prepare_model_for_int8_training": lambda model, *_, **__: sys.modules["peft"].prepare_model_for_kbit_training(
            model
        )
    },
}
IN_TOKENIZERS: dict[str, Any] = {
    "encode_plus": lambda tokenizer, *args, **kwargs: tokenizer(*args, **kwargs),
    "batch_encode_plus": lambda tokenizer, batch_text_or_text_pairs, **kwargs: tokenizer(
        batch_text_or_text_pairs, **kwargs
    ),
    "as_target_tokenizer": _as_target,
    "prepare_seq2seq_batch": _seq2seq_batch,
}
IN_TABLES: dict[str, Any] = {
    "append": _appended,
    "applymap": lambda table, *args, **kwargs: table.map(*args, **kwargs),
    "iteritems": lambda table: table.items(),
}
