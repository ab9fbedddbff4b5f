"""The three ways in which a text model's body is built."""

from enum import StrEnum, auto


class Family(StrEnum):
    """How a model's body is built, whatever head it has."""

    CAUSAL = auto()
    SEQ2SEQ = auto()
    ENCODER = auto()

    @property
    def in_words(self) -> str:
        return _IN_WORDS[self]


_IN_WORDS = {
    Family.CAUSAL: "a causal model (such as Llama)",
    Family.SEQ2SEQ: "a seq2seq model (such as T5)",
    Family.ENCODER: "an encoder (such as BERT)",
}
