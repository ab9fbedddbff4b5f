"""The kinds of thing that a row can give a model to learn."""

from enum import Enum, auto


class TargetKind(Enum):
    """What a row gives the model to learn. Several tasks may learn from one kind."""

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
