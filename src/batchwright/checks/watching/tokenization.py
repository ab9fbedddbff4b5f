"""Watch the script's tokenizers: which texts they cut, and where they lack a pad token."""

import copy
import inspect
import secrets
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from batchwright.checks.code_lines import frames, here, user_frames
from batchwright.checks.events import PaddingWithoutPadToken, RowsDropped
from batchwright.checks.hooks import Hooks
from batchwright.checks.observations import Observations, TokenizerCalls
from batchwright.errors import brief
from batchwright.model import upstream

_TEXTS_KEPT = 200
_CUT_TEXTS_KEPT = 500
_ROWS_REPLAYED = 1000
_ROWS_REMADE = 16


def watch_tokenizers(hooks: Hooks, seen: Observations) -> None:
    def note_tokenizer(
        original: Callable[..., object], tokenizer: PreTrainedTokenizerBase, *args: object, **kwargs: object
    ) -> None:
        original(tokenizer, *args, **kwargs)
        seen.tokenizers[:] = [*seen.tokenizers[-3:], tokenizer]

    def note_texts(
        original: Callable[..., object], tokenizer: PreTrainedTokenizerBase, *args: object, **kwargs: object
    ) -> object:
        encoded = original(tokenizer, *args, **kwargs)
        _note_texts(seen, tokenizer, args, kwargs, encoded)
        return encoded

    def lend_pad_token(
        original: Callable[..., object], tokenizer: PreTrainedTokenizerBase, *args: object, **kwargs: object
    ) -> object:
        try:
            return original(tokenizer, *args, **kwargs)
        except ValueError as error:
            if tokenizer.pad_token is not None or tokenizer.eos_token is None:
                raise
            tokenizer.pad_token = tokenizer.eos_token
            hooks.callback(setattr, tokenizer, "pad_token", None)
            strategies = original(tokenizer, *args, **kwargs)
            seen.events.append(PaddingWithoutPadToken(brief(error), seen.location(here())))
            seen.substituted("The end token stood in for the missing pad token.")
            return strategies

    hooks.wrap(PreTrainedTokenizerBase, "__init__", note_tokenizer)
    hooks.wrap(PreTrainedTokenizerBase, "__call__", note_texts)
    hooks.wrap(PreTrainedTokenizerBase, "encode", note_texts)
    hooks.wrap(PreTrainedTokenizerBase, upstream.PADDING_STRATEGIES, lend_pad_token)


def _note_texts(
    seen: Observations, tokenizer: PreTrainedTokenizerBase, args: tuple[Any, ...], kwargs: dict[str, Any], encoded: Any
) -> None:
    texts = args[0] if args else kwargs.get("text") or kwargs.get("text_target")
    texts = [texts] if isinstance(texts, str) else texts
    if not isinstance(texts, list) or (place := here()) is None:
        return
    limit = kwargs.get("max_length") or (tokenizer.model_max_length if kwargs.get("truncation") else None)
    if place not in seen.tokenizer_calls:
        special_tokens = kwargs.get("add_special_tokens", True)
        seen.tokenizer_calls[place] = TokenizerCalls(tokenizer, limit, special_tokens, _collections())
    calls = seen.tokenizer_calls[place]
    calls.count += len(texts)
    if (targets := kwargs.get("text_target")) is not None and (args or kwargs.get("text")):
        _keep(calls.targets, [targets] if isinstance(targets, str) else targets)
    second = args[1] if len(args) > 1 else kwargs.get("text_pair")
    second = [second] if isinstance(second, str) else second
    plain = all(isinstance(text, str) for text in texts[:1])
    if kwargs.get("is_split_into_words"):
        _keep(calls.words, [texts] if plain else texts)
    elif plain and isinstance(second, list) and all(isinstance(text, str) for text in second[:1]):
        _keep(calls.pairs, zip(texts, second, strict=False))
        if len(seen.answers) < _CUT_TEXTS_KEPT:
            _note_answers(seen, texts, second)
    if second is not None or kwargs.get("is_split_into_words") or not plain:
        return
    _keep(calls.texts, texts)
    cuts = kwargs.get("truncation") not in (False, "do_not_truncate") and not kwargs.get("return_overflowing_tokens")
    if limit and limit == calls.limit and cuts and len(calls.at_limit) < _CUT_TEXTS_KEPT:
        calls.at_limit += [text for text, length in zip(texts, _lengths(encoded), strict=False) if length >= limit]


def _collections() -> dict[str, Any]:
    """Among the running line's variables. `map` will take columns out of the batch that it lent, so that is copied."""
    frame = next(user_frames())
    held = {name: one for name, one in {**frame.f_globals, **frame.f_locals}.items() if isinstance(one, Sized)}
    return held | {name: copy.copy(one) for name, one in held.items() if type(one).__name__ == "LazyBatch"}


def _keep(sample: list[Any], more: Iterable[Any]) -> None:
    sample += islice(more, _TEXTS_KEPT - len(sample))


def _note_answers(seen: Observations, first: list[str], second: list[str]) -> None:
    """The function that tokenizes a question and its passage holds the raw row, or a batch of them, in a variable."""
    questions = min(first, second, key=lambda texts: sum(map(len, texts)))
    for row in [value for value in next(user_frames()).f_locals.values() if isinstance(value, Mapping)]:
        names = {str(name).lower(): name for name in islice(row, 30)}
        asked = next((row[name] for key, name in names.items() if key.startswith("question") and "id" not in key), None)
        batched = isinstance(asked, list)
        own = asked if isinstance(asked, list) else [asked]
        if len(own) != len(questions) or str(own[0]).strip() != questions[0].strip():
            continue
        for column in (row[name] for key, name in names.items() if key in ("answer", "answers", "answer_text")):
            for question, answer in islice(zip(questions, column if batched else [column], strict=False), _TEXTS_KEPT):
                seen.answers.setdefault(question, set()).update(_strings(answer))


def _strings(value: object) -> list[str]:
    if isinstance(value, Mapping):
        return _strings(value.get("text"))
    if isinstance(value, list):
        return [one for part in value for one in _strings(part)]
    return [value] if isinstance(value, str) else []


def _lengths(encoded: Any) -> list[int]:
    masked = hasattr(encoded, "keys") and "attention_mask" in encoded
    rows = encoded["attention_mask" if masked else "input_ids"] if hasattr(encoded, "keys") else encoded
    rows = rows.tolist() if hasattr(rows, "tolist") else rows
    rows = rows if rows and isinstance(rows[0], list) else [rows]
    return [sum(row) if masked else len(row) for row in rows]


@contextmanager
def without_padding() -> Iterator[None]:
    """Every tokenizer ignores requests to pad."""

    def unpadded(
        original: Callable[..., object], tokenizer: PreTrainedTokenizerBase, *args: object, **kwargs: object
    ) -> object:
        return original(tokenizer, *args, **kwargs | {"padding": False})

    with Hooks() as hooks:
        hooks.wrap(PreTrainedTokenizerBase, "__call__", unpadded)
        yield


def _no_bar(original: Callable[..., object], *args: object, **kwargs: object) -> object:
    return original(*args, **kwargs | {"disable": True})


def _unhashed(settings: dict[str, object]) -> dict[str, object]:
    """For a `map` that looks for no cache. To name its result, it would spend seconds hashing the tokenizer."""
    return settings | {"new_fingerprint": settings.get("new_fingerprint") or secrets.token_hex(8)}


def watch_maps(hooks: Hooks, seen: Observations) -> None:
    """`Dataset.map` hides the tokenizer's work when it is cached or runs in other processes, so replay a sample."""

    def texts_seen() -> int:
        return sum(calls.count for calls in seen.tokenizer_calls.values())

    def watched_map(original: Callable[..., Any], source: Any, *args: object, **kwargs: object) -> object:
        before = texts_seen()
        result = original(source, *args, **(kwargs if source.cache_files else _unhashed(kwargs)))
        settings = inspect.signature(original).bind(source, *args, **kwargs).arguments
        settings = {name: value for name, value in settings.items() if name not in ("self", "cache_file_name")}
        settings |= {"num_proc": None, "keep_in_memory": True, "load_from_cache_file": False}

        def replay(rows: int) -> Any:
            with Hooks() as quiet:
                quiet.wrap(sys.modules["datasets.arrow_dataset"], "hf_tqdm", _no_bar)
                return original(
                    source.select(range(min(rows, len(source))), keep_in_memory=True), **_unhashed(settings)
                )

        if "input_ids" not in result.column_names:
            return result
        seen.rows_were_merged |= len(result) < 0.7 * len(source)  # a few rows fewer is a filter
        new_columns = set(result.column_names) - set(source.column_names)
        if texts_seen() == before and "input_ids" in new_columns and (result.cache_files or kwargs.get("num_proc")):
            with suppress(Exception):
                replay(_ROWS_REPLAYED)
        if {"labels", "input_ids"} <= new_columns and len(result) == len(source) and not seen.remakers:
            seen.remakers.append(lambda: replay(_ROWS_REMADE).with_format(None).to_list())
        return result

    def watched_filter(original: Callable[..., Any], source: Any, *args: object, **kwargs: object) -> object:
        result = original(source, *args, **kwargs)
        if len(result) < len(source) and any(frame.f_globals["__name__"].startswith("trl.") for frame in frames()):
            seen.events.append(RowsDropped(len(source), len(result), str(here() or "")))
            seen.not_covered(f"{len(source) - len(result):,} of {len(source):,} rows, which TRL dropped.")
        return result

    def watch(module: Any) -> None:
        hooks.wrap(module.Dataset, "map", watched_map)
        hooks.wrap(module.Dataset, "filter", watched_filter)

    def watched_load(original: Callable[..., Any], *args: Any, **kwargs: Any) -> object:
        given = dict(zip(("path", "name"), args, strict=False)) | kwargs
        files = given.get("data_files")
        files = files.get("train") if isinstance(files, Mapping) else files
        files = files[0] if isinstance(files, list | tuple) and len(files) == 1 else files
        if isinstance(files, str | Path):
            seen.data_sources[str(files), None] = None
        elif "data_files" not in given:
            seen.data_sources[str(given.get("path")), given.get("name")] = None
        return original(*args, **kwargs)

    hooks.when_imported("datasets.arrow_dataset", watch)
    hooks.when_imported("datasets", lambda module: hooks.wrap(module, "load_dataset", watched_load))
