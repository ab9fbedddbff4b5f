"""What column names usually mean. Names are compared by `plain`, so case and spacing do not matter."""

import difflib
import re
from collections.abc import Iterable
from functools import lru_cache
from itertools import product


def _names(text: str) -> tuple[str, ...]:
    return tuple(text.split())


PROMPTS = _names("prompt input input_text inputs question query")
INPUTS = PROMPTS + _names(
    "instruction problem source_text src document article dialogue text sentence review tweet comment comment_text"
    " message content body utterance passage"
)
RUNNING_TEXT = _names("text content document body article code")
CONTEXTS = _names("context passage schema contexts passages")
WRITTEN_ANSWERS = _names(
    "completion response output output_text answer answers summary highlights target_text tgt solution reply"
    " abstract translation sql query"
)
ANSWERS = (*WRITTEN_ANSWERS, "target", "targets")
LABELS = _names("label labels category categories class classes intent sentiment topic topics emotion tag tags y")
SCORES = _names("score similarity similarity_score relatedness rating price value")
TARGETS = (*LABELS, *SCORES, *ANSWERS)
WORDS = _names("tokens words word token")
TAGS = _names("ner_tags ner tags labels tag label ner_tag")
CHOICES = _names("choices options endings answer_choices")
RIGHT_CHOICES = _names(
    "answer answerkey answer_key answer_idx answer_index correct correct_answer correct_option cop gold label"
)
QUERIES = _names("query anchor question")
POSITIVES = _names("positive pos positives positive_passage positive_document positive_text")
PAIRS = (
    ("premise", "hypothesis"),
    ("claim", "evidence"),
    *product(("question", "query", "prompt"), ("sentence", "passage", "context", "document", "answer", "response")),
)

MESSAGES = _names("messages conversations conversation chat dialogue dialog contents")
SYSTEM = _names("system system_prompt system_message systeminstruction system_instruction")
EXTRAS = {"system": SYSTEM, "tools": _names("tools functions toolconfig"), "history": _names("history chat_history")}

SPLITS = ("train", "eval", "validation", "test")
_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainset"), "train"),
    **dict.fromkeys(("eval", "evaluation"), "eval"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "devset", "testa"), "validation"),
    **dict.fromkeys(("test", "testing", "testset", "testb"), "test"),
}
_KNOWN = {"source"}.union(INPUTS, CONTEXTS, TARGETS, WORDS[:2], TAGS, MESSAGES, SYSTEM, QUERIES, POSITIVES[:1], *PAIRS)


@lru_cache(maxsize=4096)
def plain(name: str) -> str:
    """A control character equals its escape, which is how a message prints it and a user pastes it."""
    name = re.sub(r"\\(r|x[0-9a-f]{2}|u[0-9a-f]{4})", lambda escape: escape[0].encode().decode("unicode_escape"), name)
    return re.sub(r"[\s_-]+", "_", name.strip().lstrip("\ufeff").casefold())


def find(columns: Iterable[str], *wanted: str) -> str | None:
    """The column that has the earliest of the wanted names."""
    by_name = _by_plain_name(tuple(columns))
    return next((by_name[name] for name in map(plain, wanted) if name in by_name), None)


@lru_cache(maxsize=64)  # detection asks hundreds of times, and a table may have thousands of columns
def _by_plain_name(columns: tuple[str, ...]) -> dict[str, str]:
    return {plain(column): column for column in reversed(columns)}


def is_identifier(name: str) -> bool:
    return bool(re.search(r"(^|_)(id|idx|index|uid|uuid|guid|hash)$|^unnamed:|^_index_level", plain(name)))


def speaks_of_labels(name: str) -> bool:
    """As label_id and Class Index do, which are no ids of rows."""
    return plain(name).partition("_")[0] in LABELS


def is_known(name: str) -> bool:
    return plain(name) in _KNOWN or plain(name).rstrip("_12") in _KNOWN or is_identifier(name)


def are_twins(first: str, second: str) -> bool:
    """Whether two names are a pair's, in order: sentence1 and sentence2, or text_a and text_b."""
    pair = plain(first), plain(second)
    stems = {re.sub(r"\d|(?<=_)[ab]$|_pair$", "", name) for name in pair}
    return pair in PAIRS or (len(stems) == 1 and stems != {""} and pair[0] < pair[1])


def split_named(name: str) -> str | None:
    return _SPLIT_WORDS.get(name.strip().casefold())


def split_in(name: str) -> str | None:
    """The split that a word in a longer name stands for. The last counts: training_data_val is for validation."""
    return next(filter(None, map(split_named, reversed(_words_and_numbers(name)))), None)


def family_of(split: str) -> tuple[str, ...]:
    """What a split's name says besides its kind: train_r3 and dev_r3 are of one family."""
    return tuple(word.casefold() for word in _words_and_numbers(split) if split_named(word) is None)


def _words_and_numbers(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))


def suggestion(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, list(known), n=3)
    return f"Did you mean {' or '.join(close)}? " if close else ""
