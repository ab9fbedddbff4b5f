"""What every objective says about its head, its labels, its loss, its predictions and its metrics."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from enum import Enum, StrEnum, auto
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self, TypeVar

from batchwright.example import IGNORE, Example, Labels, padded_rows

if TYPE_CHECKING:
    from pathlib import Path

    from numpy.typing import NDArray
    from torch import Tensor

    from batchwright.data.meaning import Columns
    from batchwright.data.records import Record
    from batchwright.encoding.encoder import Prompt
    from batchwright.objectives.metrics import Metrics, Scorer
    from batchwright.options import DataOptions

Fields = dict[str, Any]
"""What `predict` adds to a row."""
Value = TypeVar("Value")


def added_later(default: Value, *, compare: bool = True) -> Value:
    """A field of an objective that runs of an earlier release lack. `default` is what those runs did."""
    return field(default=default, compare=compare, metadata={"added_later": True})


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
    MATCH = auto()
    """A text that belongs with the input."""
    SPAN = auto()
    """A stretch of the second input."""

    @property
    def is_text(self) -> bool:
        return self in (TargetKind.ANSWER, TargetKind.WHOLE_TEXT)

    @property
    def is_label(self) -> bool:
        return self in (TargetKind.CLASS, TargetKind.CLASSES, TargetKind.NUMBER, TargetKind.TAGS)


@dataclass(frozen=True)
class Defaults:
    batch_size: int
    rate_at_100m: float
    """AdamW's peak rate for a model of 100 million parameters."""
    wanted_steps: int
    most_epochs: int
    least_rate: float = 5e-6
    """However large the model."""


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


class ModelFiles(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def family(self) -> Family: ...

    def json_file(self, path: str) -> Any:
        """None where the model has no such file."""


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
    usage: ClassVar[str | None] = None
    """That whole example, where transformers has no pipeline and nothing is generated. `{model}` is its name."""

    over_vocabulary: ClassVar[bool] = False
    """The head scores tokens. A checkpoint may lack any other head."""
    sized_head: ClassVar[bool] = True
    """The data decides how many outputs the head has."""
    has_head: ClassVar[bool] = True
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
    scores_predictions: ClassVar[bool] = True
    """Its metrics compare each row's prediction with that row's target."""
    scored_with_the_loss: ClassVar[tuple[str, ...]] = ()
    """Metrics that come from every held-out row, where the others may come from a sample."""
    takes_dropout: ClassVar[bool] = True
    mixing_cure: ClassVar[str] = "Train on each by itself."
    """For several DATA that give its fields different values."""
    options: ClassVar[tuple[str, ...]] = ()
    """The data options that are for it alone. What they decide becomes its fields, which are stored with a run."""

    @property
    def generates(self) -> bool:
        return self.predicts_next or self.has_decoder

    @property
    def usual_length(self) -> int | None:
        """The limit of an example, where that is less than the model's."""
        return None

    @property
    def input_prefix(self) -> str:
        """The model's own words before an input."""
        return ""

    @property
    def gives_odds(self) -> bool:
        """Its one output is the log-odds that a row's label is 1."""
        return False

    @property
    def scales_its_output(self) -> bool:
        """Its last layer starts at the scale of the targets."""
        return False

    def giving_odds(self) -> Self:
        raise NotImplementedError

    def prompt(self, side: str) -> str:
        """The words before each text of this side."""
        return ""

    def with_prompts(self, by_side: Mapping[str, str]) -> Self:
        raise NotImplementedError

    def as_saved(self, model: ModelFiles) -> Self:
        """With the settings that the model's own files give."""
        return self

    def as_begun(self, begun: Self) -> Self:
        """With the defaults that a resumed run began with, which a later release may have changed."""
        return replace(self, **{name: getattr(begun, name) for name in self._later_defaults()})

    def configured(self, options: DataOptions, columns: Columns) -> Self:
        return self

    def to_json(self) -> dict[str, Any]:
        """Its fields. One that was added later is left out at its default, so an older record stays as it was."""
        later = self._later_defaults()
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        return {name: value for name, value in values.items() if name not in later or value != later[name]}

    def _later_defaults(self) -> dict[str, object]:
        return {each.name: each.default for each in fields(self) if each.metadata.get("added_later")}

    def refuse_small_step(self, rows: int, examples_per_row: int) -> None:
        """Raise where a step of so many rows, with at most so many examples each, could teach nothing."""

    def write_files(self, config: Any, max_length: int | None, folder: Path) -> None:
        """Those that other programs need beside the model, to use it as it was trained."""

    def has_the_head_of(self, other: Objective) -> bool:
        return (self.auto_class, self.problem_type) == (other.auto_class, other.problem_type)

    def head_names(self, labels: Sequence[str]) -> Sequence[str]:
        """A name for each output of the head; none where the head scores tokens."""
        return labels

    def is_head_of(self, config: Any) -> bool:
        """Whether a checkpoint with a classification head was trained for this objective."""
        return False

    def is_saved_in(self, config: Any, model: ModelFiles) -> bool:
        """Whether a checkpoint with no classification head was trained for this objective."""
        return False

    def items(self, example: Example) -> int:
        """How many of its tokens, tags or rows are supervised."""
        if not self.per_token:
            return 1
        assert isinstance(example.labels, list)
        labels = example.labels[1:] if self.predicts_next else example.labels  # nothing predicts the first token
        return len(labels) - labels.count(IGNORE)

    def is_shown(self, example: Example) -> bool:
        return True

    @property
    def loss_in_words(self) -> str:
        """With all that is scored with it."""
        return "the loss" + f" (with {', '.join(self.scored_with_the_loss)})" * bool(self.scored_with_the_loss)

    def terms(self, example: Example) -> int:
        """What the example adds to the number that its step's loss is divided by."""
        return self.items(example)

    def tokens(self, example: Example) -> int:
        """Those of the source and of a decoder's target together."""
        if not self.has_decoder:
            return len(example.input_ids)
        assert isinstance(example.labels, list)
        return len(example.input_ids) + len(example.labels)

    def labels_of(self, record: Record, ids: list[int], classes: int) -> Labels:
        """The label of a whole text, from its row and the ids of the row's labels."""
        raise NotImplementedError

    def made_up_labels(self, like: Labels) -> Labels:
        """The label of a whole text, for a made-up one of any length."""
        return like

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

    def read(self, output: Any, mask: Tensor) -> Tensor:
        """The logits, from what the model gave for a batch with this attention mask."""
        logits: Tensor = output.logits
        return logits

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        """One for each item, never averaged: only the whole step knows their number."""
        from torch.nn import functional

        return functional.cross_entropy(logits, targets, reduction="none")

    def label_text(self, labels: Any, names: Sequence[str]) -> str:
        """The label of a whole text, as a preview shows it."""
        return str(labels)

    def learned_span(self, labels: Any) -> range:
        """The tokens that the label of a whole text points at."""
        return range(0)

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


class Coupled(Objective):
    """A loss whose terms each need several examples.

    An example's *value* is the sum of its `losses`: a number, or a vector. `summed_loss` makes the loss from the
    values. Its slope at each value then weighs that example in an ordinary backward pass, so the examples of a term
    need not share a micro-batch or a device.
    """

    helper_sides: ClassVar[tuple[str, ...]] = ()
    """Examples that only the formula needs. No row of the user's shows them."""
    constant_sides: ClassVar[tuple[str, ...]] = ()
    """Examples through which no gradient flows."""

    def is_shown(self, example: Example) -> bool:
        return example.side not in self.helper_sides

    @property
    def needs_reference(self) -> bool:
        return False

    @property
    def stays_within_rows(self) -> bool:
        """Each term needs the values of one row alone. Such a row begins with the example that has its `terms`."""
        return False

    def summed_loss(self, values: Tensor, examples: Sequence[Example], step: Sequence[Example]) -> Tensor:
        """Over the terms of `examples`, each times its weight. They are all of `step`, or else some of its rows."""
        raise NotImplementedError

    def mean_loss(self, values: Tensor, examples: Sequence[Example]) -> float:
        return float(self.summed_loss(values, examples, examples)) / sum(map(self.terms, examples))

    def figures(self, values: Tensor, examples: Sequence[Example]) -> Metrics:
        raise NotImplementedError

    def remarks(self, metrics: Mapping[str, Any]) -> list[str]:
        """What a user should know of these figures."""
        return []


def needs_reference(objective: Objective) -> bool:
    return isinstance(objective, Coupled) and objective.needs_reference


def positions_of(examples: Sequence[Example], *sides: str) -> list[int]:
    return [index for index, example in enumerate(examples) if example.side in sides]


Decode = Callable[[Sequence[int]], str]


def short(score: float) -> float:
    return float(f"{score:.6g}")
