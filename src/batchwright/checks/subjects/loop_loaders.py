"""The data loaders of a plain loop. Their batches are made here, so that each can be traced back to its rows."""

import re
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard
from torch.utils.data import DataLoader

from batchwright.checks.patching import Patches
from batchwright.checks.places import argument_origin, frames, here, is_users, user_frames
from batchwright.checks.scanning.collation import Fetched
from batchwright.checks.scanning.splits import Split
from batchwright.checks.subject import Subject

_HELD_OUT = re.compile(r"(?<![a-z])(val|valid|validation|eval|test|dev|held|holdout|heldout)", re.IGNORECASE)


@dataclass
class Pass:
    """One iteration over a loader."""

    split: Split
    batches: Iterator[Fetched]
    current: Fetched | None = None
    closed: bool = False


class Loaders:
    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._splits: weakref.WeakKeyDictionary[Any, Split] = weakref.WeakKeyDictionary()

    def watch(self, patches: Patches, follow: Callable[[Split], Iterator[Any] | None]) -> None:
        def iterate(original: Callable[..., Any], loader: Any) -> Any:
            followed = follow(self._splits[loader]) if loader in self._splits else None
            return original(loader) if followed is None else followed

        patches.wrap(DataLoader, "__init__", self._made)
        patches.wrap(Accelerator, "prepare_data_loader", self._prepared)
        for kind in (DataLoader, DataLoaderShard, DataLoaderDispatcher):
            patches.wrap(kind, "__iter__", iterate)

    def _made(self, original: Callable[..., Any], loader: Any, *args: Any, **kwargs: Any) -> None:
        original(loader, *args, **kwargs)
        caller = next(frame for frame in frames() if not frame.f_globals["__name__"].startswith("batchwright."))
        if is_users(caller.f_code.co_filename):
            files = self._subject.files
            places = {"place": argument_origin(here(), "dataset", 0, files)}
            places["collator_place"] = argument_origin(here(), "collate_fn", 6, files)
            self._splits[loader] = Split.of_loader("train", loader, **places)

    def _prepared(self, original: Callable[..., Any], accelerator: Any, loader: Any, *args: Any, **kwargs: Any) -> Any:
        prepared = original(accelerator, loader, *args, **kwargs)
        if loader in self._splits:
            self._splits[prepared] = self._splits[loader]
        return prepared

    def others(self, train: Split | None, names: dict[int, str]) -> list[Split]:
        """The other loaders, named by the variables that hold them."""
        found: dict[int, Split] = {}
        for loader, split in list(self._splits.items()):
            name = names.get(id(loader), "")
            held_out = _HELD_OUT.search(name) is not None
            again = train is not None and split.dataset is train.dataset and split.sampler is train.sampler
            if split is not train and (held_out or not (again or id(split) in found)):
                unnamed = not name and not again
                found[id(split)] = replace(split, name=name or "eval", held_out=held_out or unnamed)
        return list(found.values())


def variable_names(scopes: list[dict[str, Any]] | None = None) -> dict[int, str]:
    """The names under which the user's code holds loaders, also inside dicts."""
    scopes = scopes or [scope for frame in user_frames() for scope in (frame.f_locals, frame.f_globals)]
    pairs = [pair for scope in scopes for pair in list(scope.items())]
    pairs += [pair for _, value in pairs if type(value) is dict and len(value) < 10 for pair in value.items()]
    return {id(value): str(name) for name, value in pairs if isinstance(value, torch.utils.data.DataLoader)}
