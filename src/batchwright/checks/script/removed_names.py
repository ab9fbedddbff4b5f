"""Stand in for names that the libraries have removed, so that one check finds them all, and what lies behind them."""

import importlib
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import transformers

from batchwright.checks.code_lines import expects_failure, here, is_users
from batchwright.checks.events import RemovedNameUsed
from batchwright.checks.hooks import Hooks
from batchwright.checks.observations import Observations
from batchwright.checks.script.services import Inert
from batchwright.example import IGNORE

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


def _blocks(tokenizer: Any, file_path: str, block_size: int, *_: Any, **__: Any) -> list[torch.Tensor]:
    ids = tokenizer.encode(Path(file_path).read_text(encoding="utf-8"), add_special_tokens=False, verbose=False)
    frame = tokenizer.encode("")
    size = block_size - len(frame)
    starts = range(0, len(ids) - size + 1, size)
    return [torch.tensor([*frame[:1], *ids[start : start + size], *frame[1:]]) for start in starts]


def _lines(tokenizer: Any, file_path: str, block_size: int) -> list[dict[str, torch.Tensor]]:
    lines = [line for line in Path(file_path).read_text(encoding="utf-8").splitlines() if line.strip()]
    return [
        {"input_ids": torch.tensor(ids)} for ids in tokenizer(lines, truncation=True, max_length=block_size).input_ids
    ]


class _AutoWithHead:
    @staticmethod
    def from_pretrained(name: str, **kwargs: Any) -> Any:
        config = kwargs.get("config") or transformers.AutoConfig.from_pretrained(name)
        kind = "MaskedLM" if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING else "CausalLM"
        kind = "Seq2SeqLM" if getattr(config, "is_encoder_decoder", False) else kind
        return getattr(transformers, f"AutoModelFor{kind}").from_pretrained(name, **kwargs)


def _metric(*args: Any, **kwargs: Any) -> Any:
    return importlib.import_module("evaluate").load(*args, **kwargs)


@contextmanager
def _as_target(tokenizer: Any) -> Iterator[None]:
    def as_target(original: Original, self: Any, text: Any = None, *args: Any, **kwargs: Any) -> Any:
        return original(self, *args, **{"text_target": text} | kwargs)

    with Hooks() as hooks:
        hooks.wrap(transformers.PreTrainedTokenizerBase, "__call__", as_target)
        yield


def _seq2seq_batch(
    tokenizer: Any, src_texts: Any, tgt_texts: Any = None, max_target_length: int | None = None, **kwargs: Any
) -> Any:
    kwargs = {"padding": "longest", "truncation": True} | kwargs
    batch = tokenizer(src_texts, **kwargs)
    if tgt_texts is not None:
        kwargs["max_length"] = max_target_length or kwargs.get("max_length")
        batch["labels"] = tokenizer(text_target=tgt_texts, **kwargs)["input_ids"]
    return batch


def _chat_format(model: Any, tokenizer: Any, **_: Any) -> tuple[Any, Any]:
    start, end = "<|im_start|>", "<|im_end|>"
    tokenizer.add_special_tokens({"bos_token": start, "eos_token": end, "pad_token": end})
    tokenizer.chat_template = (
        "{% for turn in messages %}{{ bos_token + turn.role + '\\n' + turn.content + eos_token + '\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ bos_token + 'assistant\\n' }}{% endif %}"
    )
    model.resize_token_embeddings(len(tokenizer))
    return model, tokenizer


def _answers_only(response_template: Any, *_: Any, tokenizer: Any, **__: Any) -> Callable[[Any], Any]:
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


_IN_LAZY_MODULES = {
    "setup_chat_format": _chat_format,
    "DataCollatorForCompletionOnlyLM": _answers_only,
    "AdamW": _AdamW,
    "TextDataset": _blocks,
    "LineByLineTextDataset": _lines,
    "AutoModelWithLMHead": _AutoWithHead,
}
_IN_MODULES: dict[str, dict[str, Any]] = {
    "transformers.optimization": {"AdamW": _AdamW},
    "transformers.utils": {"send_example_telemetry": Inert()},
    "datasets": {"load_metric": _metric},
    "peft": {
        "prepare_model_for_int8_training": lambda model, *_, **__: sys.modules["peft"].prepare_model_for_kbit_training(
            model
        )
    },
}
_IN_TOKENIZERS: dict[str, Any] = {
    "encode_plus": lambda tokenizer, *args, **kwargs: tokenizer(*args, **kwargs),
    "batch_encode_plus": lambda tokenizer, batch_text_or_text_pairs, **kwargs: tokenizer(
        batch_text_or_text_pairs, **kwargs
    ),
    "as_target_tokenizer": _as_target,
    "prepare_seq2seq_batch": _seq2seq_batch,
}


def stand_in_for_removed_names(hooks: Hooks, seen: Observations) -> None:
    noted: set[RemovedNameUsed] = set()

    def note(name: str) -> None:
        if (event := RemovedNameUsed(name, str(here() or ""))) not in noted:
            noted.add(event)
            seen.events.append(event)

    def is_asked_by_user(depth: int) -> bool:
        """A look with hasattr, or an import with a fallback, must find the name gone."""
        frame = sys._getframe(depth + 1)
        while frame.f_back and frame.f_code.co_filename.startswith("<frozen importlib"):
            frame = frame.f_back
        return is_users(frame.f_code.co_filename) and not expects_failure(frame.f_code.co_filename, frame.f_lineno)

    def look_up(names: dict[str, Any], bound: bool, original: Original, owner: Any, name: str) -> Any:
        try:
            return original(owner, name)
        except AttributeError:
            if name not in names or not is_asked_by_user(2):
                raise
        note(name)
        return partial(names[name], owner) if bound else names[name]

    def in_module(names: dict[str, Any], module: ModuleType) -> None:
        own = vars(module).get("__getattr__")

        def look_up_name(name: str) -> Any:
            if name in names and is_asked_by_user(1):
                note(name)
                return names[name]
            if own is None:
                raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
            return own(name)

        hooks.set(module, "__getattr__", look_up_name)

    def pad_as_before(original: Original, tokenizer: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.pop("pad_to_max_length", False) and not kwargs.get("padding"):
            note("pad_to_max_length")
            kwargs["padding"] = "max_length" if kwargs.get("max_length") else "longest"
            kwargs.setdefault("truncation", bool(kwargs.get("max_length")))
        return original(tokenizer, *args, **kwargs)

    tokenizers = transformers.PreTrainedTokenizerBase
    lazy_kinds: set[type] = set()

    def in_lazy_module(module: ModuleType) -> None:
        """Such a module puts another object in its place as it is imported."""
        if (kind := type(sys.modules[module.__name__])) not in lazy_kinds:
            lazy_kinds.add(kind)
            hooks.wrap(kind, "__getattr__", partial(look_up, _IN_LAZY_MODULES, False))

    for module in ("transformers", "trl"):
        hooks.when_imported(module, in_lazy_module)
    hooks.wrap(tokenizers, "__getattr__", partial(look_up, _IN_TOKENIZERS, True))
    for module, names in _IN_MODULES.items():
        hooks.when_imported(module, partial(in_module, names))
    if "pad_to_max_length" not in inspect.getsource(sys.modules[tokenizers.__module__]):
        for method in ("__call__", "encode"):
            hooks.wrap(tokenizers, method, pad_as_before)
