"""What every objective says about its head, its labels, its loss, its predictions and its metrics."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from typing import TYPE_CHECKING, Any, ClassVar

from batchwright.example import IGNORE, Example, Labels, padded_rows

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor

    from batchwright.data.records import Record
    from batchwright.encoding.encoder import Prompt
    from batchwright.objectives.metrics import Scorer

Fields = dict[str, Any]
"""What `predict` adds to a row."""


class Family(StrEnum):
    """How a model's body is built, whatever head it has."""

    CAUSAL = auto()
    SEQ2SEQ = auto()
    ENCODER = auto()


class TargetKind(Enum):
    """What a row gives the model to learn. It decides how columns are read, and which encoder makes the tokens."""

    ANSWER = auto()
    WHOLE_TEXT = auto()
    CLASS = auto()
    CLASSES = auto()
    NUMBER = auto()
    TAGS = auto()

    @property
    def is_text(self) -> bool:
        return self in (TargetKind.ANSWER, TargetKind.WHOLE_TEXT)


@dataclass(frozen=True)
class Defaults:
    batch_size: int
    rate_at_100m: float
    """AdamW's peak rate for a model of 100 million parameters."""
    wanted_steps: int
    most_epochs: int


# A generator learns from every answer token, and soon memorises. A head learns one label a row, and needs more steps.
GENERATING = Defaults(batch_size=16, rate_at_100m=3.75e-4, wanted_steps=250, most_epochs=5)
LABELLING = Defaults(batch_size=32, rate_at_100m=6.5e-5, wanted_steps=1000, most_epochs=10)


@dataclass(frozen=True)
class ModelOutput:
    """The logits for one row, and what is needed to read them."""

    logits: Tensor
    record: Record
    prompt: Prompt
    labels: Sequence[str]
    tokenizer: Any


@dataclass(frozen=True)
class Objective:
    """Unless a subclass says otherwise, each token has a class id or IGNORE, and the loss is cross-entropy."""

    name: ClassVar[str]
    """Stored with a run, so it never changes."""
    tasks: ClassVar[Mapping[str, TargetKind]]
    families: ClassVar[tuple[Family, ...]] = tuple(Family)
    defaults: ClassVar[Defaults] = LABELLING

    auto_class: ClassVar[str]
    """The name of the transformers class that loads a model with this head."""
    peft_task: ClassVar[str | None] = None
    problem_type: ClassVar[str | None] = None
    pipeline: ClassVar[str | None] = None
    pipeline_options: ClassVar[str] = ""
    """Source text, for the model card's example."""

    over_vocabulary: ClassVar[bool] = False
    """The head scores tokens. Any other head is sized for the data, and a checkpoint may lack it."""
    named_labels: ClassVar[bool] = False
    """The head has an output for each label of the data."""
    per_token: ClassVar[bool] = True
    predicts_next: ClassVar[bool] = False
    """A position predicts the label of the position after it."""
    has_decoder: ClassVar[bool] = False
    """The labels are a sequence of their own, which a decoder reads."""

    label_type: ClassVar[str] = "int32"
    """Arrow's name for the type of one stored label."""
    labels_are_lists: ClassVar[bool] = True
    added_fields: ClassVar[tuple[str, ...]] = ()
    """What `decode` gives beside "prediction"."""

    @property
    def generates(self) -> bool:
        return self.predicts_next or self.has_decoder

    def head_names(self, labels: Sequence[str]) -> Sequence[str]:
        """A name for each output of the head; none where the head scores tokens."""
        return labels

    def is_head_of(self, config: Any) -> bool:
        """Whether a checkpoint with a classification head was trained for this objective."""
        return False

    def items(self, example: Example) -> int:
        """How many terms the example adds to its step's loss."""
        if not self.per_token:
            return 1
        assert isinstance(example.labels, list)
        labels = example.labels[1:] if self.predicts_next else example.labels  # nothing predicts the first token
        return len(labels) - labels.count(IGNORE)

    def tokens(self, example: Example) -> int:
        """Those of the source and of a decoder's target together."""
        if not self.has_decoder:
            return len(example.input_ids)
        assert isinstance(example.labels, list)
        return len(example.input_ids) + len(example.labels)

    def labels_of(self, record: Record, ids: list[int], classes: int) -> Labels:
        """The label of a whole text, from its row and the ids of the row's labels."""
        raise NotImplementedError

    def label_ids(self, labels: Any, classes: int) -> tuple[NDArray[Any], NDArray[Any]]:
        """From an Arrow column of named labels: lines of the column, and a label id of each."""
        values = labels.flatten().to_numpy()
        return labels.value_parent_indices().to_numpy()[values >= 0], values[values >= 0]

    def stacked(self, labels: Sequence[Any]) -> NDArray[Any]:
        """Several examples' labels as one array."""
        return padded_rows(labels, IGNORE)

    def supervised(self, labels: NDArray[Any]) -> tuple[NDArray[Any] | None, NDArray[Any]]:
        """The flat positions that predict something (None: each whole example does), and what they predict."""
        import numpy as np

        if not self.per_token:
            return None, labels
        if self.predicts_next:
            labels = np.pad(labels[:, 1:], ((0, 0), (0, 1)), constant_values=IGNORE)
        positions = np.flatnonzero(labels != IGNORE)
        return positions, labels.ravel()[positions]

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        """One for each item, never averaged: only the whole step knows their number."""
        from torch.nn import functional

        return functional.cross_entropy(logits, targets, reduction="none")

    def label_text(self, labels: Any, names: Sequence[str]) -> str:
        """The label of a whole text, as a preview shows it."""
        return str(labels)

    def label_notes(self, labels: Mapping[int, int], names: Sequence[str], decode: Decode, end: int) -> dict[int, str]:
        """For labels on single tokens: what a preview shows before each position. The text stops before `end`."""
        raise NotImplementedError

    def prompt_problem(self, prompt: Prompt, tokenizer: Any) -> tuple[str, str] | None:
        """Why nothing can be predicted for a row, and the cure."""
        return None

    def decode(self, output: ModelOutput) -> Fields:
        """The prediction of an objective that does not generate."""
        raise NotImplementedError

    def reference(self, record: Record, prompt: Prompt) -> Any:
        """The row's own target, in the form of a prediction; None if it has none."""
        return prompt.reference if record.labels is None else list(record.labels)

    def scorers(self, labels: Sequence[str]) -> list[Scorer]:
        raise NotImplementedError

    def label_pairs(self, references: Sequence[Any], predictions: Sequence[Any]) -> Iterable[tuple[Any, Any]]:
        """The right label and the given one, for each choice that the model made. None stands for no label."""
        return ()

    def miss(self, reference: Any, fields: Fields) -> float:
        """How far off one prediction is, for ranking errors; 0 if it is right."""
        return float(reference != fields["prediction"])


Decode = Callable[[Sequence[int]], str]


def short(score: float) -> float:
    return float(f"{score:.6g}")
