"""A few hundred rows from several batches, side by side, so that numpy measures them all at once."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from batchwright.checks.profile import IGNORE, Profile
from batchwright.checks.scanning.views import SEQUENCE_KINDS, TOKEN_KINDS, Array, View

_SURE_RUN = 3
"""So many equal tokens at an edge are padding, even if the token has another meaning too."""


class Sheet:
    """Every matrix has the shape (rows, columns); `present` tells a row's own columns from those added here."""

    def __init__(self, views: Sequence[View], profile: Profile) -> None:
        self.views, self.profile, self.kind = views, profile, views[0].kind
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


def among(tokens: Array, wanted: Sequence[int | None]) -> Array:
    found = np.zeros(tokens.shape, dtype=bool)
    for token in set(wanted) - {None}:
        found |= tokens == token
    return found
