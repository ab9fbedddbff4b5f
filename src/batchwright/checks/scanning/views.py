"""One batch as the model sees it, with labels in one convention whoever computes the loss.

That convention is transformers': a causal model's label lies under the token that it is, and -100 is ignored.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from batchwright.checks.profile import IGNORE, Kind, Profile
from batchwright.checks.spy import Loss

Array = np.ndarray[Any, Any]
TOKEN_KINDS = ("causal", "masked", "tag")
SEQUENCE_KINDS = (*TOKEN_KINDS, "seq2seq")


@dataclass(kw_only=True)
class View:
    inputs: dict[str, Any]
    kind: Kind
    ids: Array
    mask: Array | None
    widths: Array
    labels: Array | None = None
    classes: int | None = None
    target: torch.Tensor | None = None
    """The labels as the loss gets them, for their type and shape."""
    outside: Loss | None = None
    """The loss, where it is computed outside the model."""
    numbers: Sequence[int] = ()
    rows: Sequence[Any] = ()
    """Before the collator."""
    mended: bool = False
    """The padding is the checker's, because the user's collator failed."""
    extras: dict[str, Array] = field(default_factory=dict)

    def before(self, index: int) -> Mapping[str, Any] | None:
        row = self.rows[index] if len(self.rows) == len(self.ids) else None
        return row if isinstance(row, Mapping) and "input_ids" in row else None


def view_of(profile: Profile, inputs: Mapping[str, Any], losses: Sequence[Loss] = ()) -> View | None:
    """None where the inputs hold no tensor of ids."""
    ids = inputs.get("input_ids")
    if not (isinstance(ids, torch.Tensor) and ids.ndim and ids.numel()):
        return None
    flat = _rows(ids).astype(np.int64, copy=False)
    alike = {name: value for name, value in inputs.items() if getattr(value, "shape", None) == ids.shape}
    view = View(
        inputs=dict(inputs),
        kind=profile.kind,
        ids=flat,
        mask=_rows(alike["attention_mask"]) != 0 if "attention_mask" in alike else None,
        widths=np.full(len(flat), flat.shape[1]),
        classes=profile.classes,
        extras={name: _rows(alike[name]) for name in ("position_ids", "token_type_ids") if name in alike},
    )
    if torch.is_tensor(inputs.get("decoder_input_ids")):
        view.extras["decoder_input_ids"] = _rows(inputs["decoder_input_ids"])
    counted = [loss for loss in losses if loss.weight is not None]
    if counted or (losses and "labels" not in inputs):
        _take_outside_loss(view, profile, max(counted or losses, key=_has_impossible_target))
    elif torch.is_tensor(inputs.get("shift_labels")):
        _take_outside_loss(view, profile, Loss(inputs["shift_labels"], profile.classes))
    elif torch.is_tensor(inputs.get("labels")):
        _take_labels(view, profile, inputs["labels"])
    return view


def _array(tensor: torch.Tensor) -> Array:
    tensor = tensor.detach().cpu()
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy().copy()


def _rows(tensor: torch.Tensor) -> Array:
    return _array(tensor).reshape(-1, tensor.shape[-1])


def _has_impossible_target(loss: Loss) -> bool:
    wrong = (loss.targets != loss.ignore_index) & ((loss.targets < 0) | (loss.targets >= (loss.classes or 0)))
    return loss.classes is not None and bool(wrong.any())


def _take_labels(view: View, profile: Profile, labels: torch.Tensor) -> None:
    view.target = labels
    if view.kind == "other" or not labels.numel() or labels.numel() % len(view.ids):
        return
    values = _array(labels).reshape(len(view.ids), -1)
    if view.kind == "causal" and not profile.shifts_labels and values.shape == view.ids.shape:
        _take_next_tokens(view, values)
    else:
        view.labels = values


def _take_outside_loss(view: View, profile: Profile, loss: Loss) -> None:
    view.target, view.outside, view.classes = loss.targets, loss, loss.classes
    rows, width = view.ids.shape
    targets = _array(loss.targets).reshape(-1)
    if loss.classes is None or not targets.size or targets.size % rows:
        view.kind = "classify" if len(loss.targets.shape) and len(loss.targets) == rows else "other"
        view.labels = targets.reshape(rows, -1) if view.kind == "classify" else None
        return
    counts = targets != loss.ignore_index
    if loss.reduction == "none" and loss.weight is not None:
        counts &= _array(loss.weight).reshape(-1) != 0
    # -100 is out of range for a loss that ignores another value; keep it apart from the ignored ones.
    labels = np.where(counts, np.where(targets == IGNORE, IGNORE - 1, targets), IGNORE).reshape(rows, -1)
    view.kind = _kind_of_loss(profile, loss.classes, labels.shape[1], width)
    if view.kind == "causal" and labels.shape[1] == width:
        _take_next_tokens(view, labels)
    elif view.kind != "other":
        view.labels = np.pad(labels, ((0, 0), (int(view.kind == "causal"), 0)), constant_values=IGNORE)


def _kind_of_loss(profile: Profile, classes: int, per_row: int, width: int) -> Kind:
    kind = profile.language_kind if classes in (profile.vocabulary, profile.text_config.vocab_size) else "tag"
    if per_row == 1 or profile.kind == "classify":
        return "classify" if per_row == 1 else "other"
    fits = kind == "seq2seq" or per_row == width or (kind == "causal" and per_row == width - 1)
    return kind if fits else "other"


def _take_next_tokens(view: View, targets: Array) -> None:
    """Each position has the next token for its target, so a row's last token may be among the targets only."""
    width = targets.shape[1]
    view.labels = np.pad(targets, ((0, 0), (1, 0)), constant_values=IGNORE)
    view.ids = np.pad(view.ids, ((0, 0), (0, 1)), mode="edge")
    mask = None if view.mask is None else np.pad(view.mask, ((0, 0), (0, 1)))
    unshifted = ((targets == view.ids[:, :-1]) | (targets == IGNORE)).all(1)
    for row in np.flatnonzero(~unshifted):
        learned = np.flatnonzero(view.labels[row] != IGNORE)
        last = learned[-1] if len(learned) else 0
        rest = view.ids[row, last:]
        beyond = (rest == rest[0]).all() if mask is None else mask[row, last - 1] and not mask[row, last]
        if last and beyond and view.labels[row, last] >= 0:
            view.ids[row, last], view.widths[row] = view.labels[row, last], max(width, last + 1)
            if mask is not None:
                mask[row, last] = True
    view.mask = mask
