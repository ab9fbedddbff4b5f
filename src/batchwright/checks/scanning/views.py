"""One batch as the model sees it, with labels in one convention whoever computes the loss.

That convention is transformers': a causal model's label lies under the token that it is, and -100 is ignored.

A block lays a few hundred rows from several batches side by side, so that NumPy measures them all at once.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch

from batchwright.checks.facts import SEQUENCE_KINDS, TOKEN_KINDS, Array, LossKind, among
from batchwright.checks.model_profile import ModelProfile
from batchwright.checks.watching.call_recorder import Loss
from batchwright.example import IGNORE


@dataclass(kw_only=True)
class BatchView:
    inputs: dict[str, Any]
    kind: LossKind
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

    def class_of(self, index: int) -> int | None:
        """None unless the row has one class."""
        label = self._only_label(index)
        return label if type(label) is int and 0 <= label < (self.classes or 0) else None

    def value_of(self, index: int) -> float | None:
        """None unless the row has one number to predict."""
        label = self._only_label(index)
        return float(label) if label is not None and self.classes in (1, None) else None

    def _only_label(self, index: int) -> float | None:
        if self.kind is not LossKind.TEXT_CLASSES or self.labels is None or self.labels.shape[1] != 1:
            return None
        label: float = self.labels[index, 0].item()
        return label


def view_of(profile: ModelProfile, inputs: Mapping[str, Any], losses: Sequence[Loss] = ()) -> BatchView | None:
    """None where the inputs hold no tensor of ids."""
    ids = inputs.get("input_ids")
    if not (isinstance(ids, torch.Tensor) and ids.ndim and ids.numel()):
        return None
    flat = _rows(ids).astype(np.int64, copy=False)
    alike = {name: value for name, value in inputs.items() if getattr(value, "shape", None) == ids.shape}
    view = BatchView(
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


def _take_labels(view: BatchView, profile: ModelProfile, labels: torch.Tensor) -> None:
    view.target = labels
    if view.kind is LossKind.OTHER or not labels.numel() or labels.numel() % len(view.ids):
        return
    values = _array(labels).reshape(len(view.ids), -1)
    if view.kind is LossKind.CAUSAL and not profile.shifts_labels and values.shape == view.ids.shape:
        _take_next_tokens(view, values)
    else:
        view.labels = values


def _take_outside_loss(view: BatchView, profile: ModelProfile, loss: Loss) -> None:
    view.target = loss.targets
    view.outside = loss
    view.classes = loss.classes
    rows, width = view.ids.shape
    targets = _array(loss.targets).reshape(-1)
    if loss.classes is None or not targets.size or targets.size % rows:
        view.kind = LossKind.TEXT_CLASSES if len(loss.targets.shape) and len(loss.targets) == rows else LossKind.OTHER
        view.labels = targets.reshape(rows, -1) if view.kind is LossKind.TEXT_CLASSES else None
        return
    counts = targets != loss.ignore_index
    if loss.reduction == "none" and loss.weight is not None:
        counts &= _array(loss.weight).reshape(-1) != 0
    # -100 is out of range for a loss that ignores another value; keep it apart from the ignored ones.
    labels = np.where(counts, np.where(targets == IGNORE, IGNORE - 1, targets), IGNORE).reshape(rows, -1)
    view.kind = _kind_of_loss(profile, loss.classes, labels.shape[1], width)
    if view.kind is LossKind.CAUSAL and labels.shape[1] == width:
        _take_next_tokens(view, labels)
    elif view.kind is not LossKind.OTHER:
        view.labels = np.pad(labels, ((0, 0), (int(view.kind is LossKind.CAUSAL), 0)), constant_values=IGNORE)


def _kind_of_loss(profile: ModelProfile, classes: int, per_row: int, width: int) -> LossKind:
    kind = (
        profile.language_kind
        if classes in (profile.vocabulary, profile.text_config.vocab_size)
        else LossKind.TOKEN_CLASSES
    )
    if per_row == 1 or profile.kind is LossKind.TEXT_CLASSES:
        return LossKind.TEXT_CLASSES if per_row == 1 else LossKind.OTHER
    fits = kind is LossKind.SEQ2SEQ or per_row == width or (kind is LossKind.CAUSAL and per_row == width - 1)
    return kind if fits else LossKind.OTHER


def _take_next_tokens(view: BatchView, targets: Array) -> None:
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
            view.ids[row, last] = view.labels[row, last]
            view.widths[row] = max(width, last + 1)
            if mask is not None:
                mask[row, last] = True
    view.mask = mask


_SURE_RUN = 3
"""So many equal tokens at an edge are padding, even if the token has another meaning too."""


class RowBlock:
    """Every matrix has the shape (rows, columns); `present` tells a row's own columns from those added here."""

    def __init__(self, views: Sequence[BatchView], profile: ModelProfile) -> None:
        self.views = views
        self.profile = profile
        self.kind = views[0].kind
        self.origins = [(view, index) for view in views for index in range(len(view.ids))]
        labelled = [view.labels for view in views if view.labels is not None and self.kind in SEQUENCE_KINDS]
        self.columns = np.arange(max(matrix.shape[1] for matrix in [*labelled, *(view.ids for view in views)]))
        self.ids = self.stack([view.ids for view in views], 0)
        self.widths = np.concatenate([view.widths for view in views])
        self.present = self.columns < self.widths[:, None]
        self.attended = self.stack([view.mask for view in views], True) & self.present
        self.has_labels = self.per_view([view.labels is not None for view in views])
        self.labels = self.stack([view.labels if labelled else None for view in views], IGNORE)
        self.learned = self.labels != IGNORE

    def stack(self, matrices: Sequence[Array | None], filler: int) -> Array:
        stacked = np.full((len(self.origins), len(self.columns)), filler)
        start = 0
        for view, matrix in zip(self.views, matrices, strict=True):
            if matrix is not None and len(matrix) == len(view.ids):
                stacked[start : start + len(matrix), : matrix.shape[1]] = matrix[:, : len(self.columns)]
            start += len(view.ids)
        return stacked

    def per_view(self, values: Sequence[object]) -> Array:
        return np.repeat(np.array(values), [len(view.ids) for view in self.views])

    def extra(self, name: str, filler: int) -> Array | None:
        matrices = [view.extras.get(name) for view in self.views]
        return self.stack(matrices, filler) if any(matrix is not None for matrix in matrices) else None

    def at(self, matrix: Array, columns: Array) -> Array:
        return np.asarray(matrix[np.arange(len(matrix)), columns.clip(0, len(self.columns) - 1)])

    def first(self, flags: Array) -> Array:
        """Each row's first true column; one past the last column where there is none."""
        return np.where(flags.any(1), flags.argmax(1), len(self.columns))

    def last(self, flags: Array) -> Array:
        """Each row's last true column; -1 where there is none."""
        return len(self.columns) - 1 - self.first(flags[:, ::-1])

    @cached_property
    def label_widths(self) -> Array:
        return self.per_view([0 if view.labels is None else view.labels.shape[1] for view in self.views])

    @cached_property
    def aligned(self) -> Array:
        """Rows with one label for each token."""
        widths = self.per_view([view.ids.shape[1] for view in self.views])
        return np.asarray((self.label_widths == widths) & (self.kind in TOKEN_KINDS))

    @cached_property
    def padding(self) -> Array:
        """What the mask hides; and in a row of which it hides nothing, what looks like padding."""
        hidden = self.present & ~self.attended
        runs = self.trailing_padding(self.ids, self.widths) | self._leading_padding()
        unmistakable = self.ids == self.profile.pad if self.profile.pad not in self.meaningful else False
        return np.asarray(hidden | (runs & (~hidden.any(1, keepdims=True) | unmistakable)))

    @cached_property
    def real(self) -> Array:
        return np.asarray(self.present & ~self.padding)

    @cached_property
    def start(self) -> Array:
        return self.first(self.real)

    @cached_property
    def end(self) -> Array:
        return self.last(self.real)

    @cached_property
    def label_padding(self) -> Array:
        """Padding among the labels, judged by their values alone."""
        return self.trailing_padding(self.labels, self.last(self.learned) + 1)

    @cached_property
    def is_ender(self) -> Array:
        return among(self.ids, self.profile.enders)

    @property
    def meaningful(self) -> list[int | None]:
        return [*self.profile.enders, self.profile.bos, self.profile.unknown]

    def trailing_padding(self, tokens: Array, widths: Array) -> Array:
        token = self.at(tokens, widths - 1)
        inside = self.columns < widths[:, None]
        begin = self.last(inside & (tokens != token[:, None])) + 1
        # Where padding is made of end tokens, the first of them is the row's own.
        padded = self._is_padding(token, widths - begin)
        begin = begin + among(token, self.profile.enders)
        return np.asarray(padded[:, None] & inside & (self.columns >= begin[:, None]))

    def _leading_padding(self) -> Array:
        token = self.ids[:, 0]
        length = np.minimum(self.first(self.ids != token[:, None]), self.widths)
        own = (token == self.profile.bos) & self.profile.adds_bos
        return np.asarray(self._is_padding(token, length)[:, None] & (self.columns < (length - own)[:, None]))

    def _is_padding(self, token: Array, length: Array) -> Array:
        sure = (token == self.profile.pad) & (self.profile.pad not in self.meaningful)
        return np.asarray(sure | (among(token, [self.profile.pad, self.profile.eos, 0]) & (length >= _SURE_RUN)))
