"""Follow each batch from the collator to the loss: do its rows keep their labels, and where does the loss pull them?"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from batchwright.checks.events import Event
from batchwright.checks.facts import Array
from batchwright.checks.rehearsal.events import BatchesFollowed, ScoresPulled
from batchwright.checks.watching.call_recorder import Call, Loss

_BATCHES_FOLLOWED = 100
_MOST_CLASSES = 1000


class PairingWatch:
    def __init__(self) -> None:
        self._made: set[int] = set()
        self._fed: set[int] = set()
        self._batches = self._kept = self._parted = 0
        self._moved: list[tuple[object, object]] = []
        """A row's value and its target, where the rows stayed in place and the targets did not."""
        self._pulls: list[Event] = []

    def add(
        self,
        made: Mapping[object, torch.Tensor],
        calls: Sequence[Call],
        losses: Sequence[Loss],
        pull: tuple[torch.Tensor, torch.Tensor] | None = None,
    ) -> None:
        """`made` is the batch as the collator made it. `pull` is the last layer's scores, and their gradient."""
        fed = [call.inputs["input_ids"] for call in calls if torch.is_tensor(call.inputs["input_ids"])]
        enough = self._batches >= _BATCHES_FOLLOWED and pull is None
        if enough or not fed or any(ids.ndim != 2 for ids in fed):
            return
        self._batches += 1
        ids = fed[-1]
        counted = [loss for loss in losses if loss.weight is not None]
        fields = [_rows(part) for part in made.values() if part.ndim and len(part) == len(ids) and part.numel()]
        own_ids = next((part for part in made.values() if part.ndim == 2 and not part.is_floating_point()), None)
        own_ids = made.get(("input_ids",), own_ids)
        order = range(len(ids)) if own_ids is None else _places(_rows(ids), _rows(own_ids))
        if own_ids is not None:
            self._made.add(hash(tuple(_rows(own_ids))))
            self._fed.add(hash(tuple(row for one in fed for row in _rows(one))))
        if order is None or not fields:
            return
        in_order = [[field[place] for place in order] for field in fields]
        given: list[Any] = [loss.targets for loss in counted] or [calls[-1].inputs.get("labels")]
        targets = [_rows(one.reshape(len(ids), -1)) for one in given if _has_rows(one, len(ids))]
        reordered = [(field, one) for one in targets for field in fields if sorted(one) == sorted(field)]
        if any(one in in_order for one in targets):
            self._kept += 1
        elif own_ids is not None and reordered:
            self._parted += 1
            self._moved += zip(*reordered[0], strict=True) if isinstance(order, range) else []
        if pull is not None and pull[0].shape[:-1] == (len(ids),) and 1 < pull[0].shape[1] <= _MOST_CLASSES:
            scores, gradient = (one.detach().float().cpu().numpy() for one in pull)
            self._note_pull(scores, gradient, in_order, targets)

    def _note_pull(self, scores: Array, gradient: Array, fields: list[list[Any]], targets: list[list[Any]]) -> None:
        classes = {(number,) for number in range(scores.shape[1])}
        labels, taken = ([[row[0] for row in one] for one in ones if set(one) <= classes] for ones in (fields, targets))
        if len(labels) == 1 and len(taken) <= 1:
            self._pulls.append(ScoresPulled(scores, gradient, labels[0], (taken or labels)[0]))

    def events(self, location: str) -> list[Event]:
        # In balanced batches, classes that are numbered anew look like labels that changed places.
        renumbered = 0 < len(set(self._moved)) == len(dict(self._moved)) <= len(self._moved) / 3
        parted = 0 if renumbered else self._parted
        counts = {"made": len(self._made), "fed": len(self._fed), "kept": self._kept, "parted": parted}
        return [BatchesFollowed(batches=self._batches, **counts, location=location), *self._pulls]


def _has_rows(targets: object, rows: int) -> bool:
    return torch.is_tensor(targets) and targets.numel() > 0 and targets.numel() % rows == 0


def _rows(tensor: torch.Tensor) -> list[tuple[Any, ...]]:
    return list(map(tuple, tensor.reshape(len(tensor), -1).tolist()))


def _places(rows: list[Any], among: list[Any]) -> Sequence[int] | None:
    """None where the rows were changed on their way, or cannot be told apart."""
    if rows == among:
        return range(len(rows))
    return [among.index(row) for row in rows] if sorted(rows) == sorted(set(among)) else None
