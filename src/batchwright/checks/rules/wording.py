"""Tell prompts with answers, and conversations, from running text."""

import re

_ANSWER_CUE = re.compile(
    r"\b(answer|response|reply|output|summary|completion|assistant|solution|translation|label|sql|bot|A)\s?:"
    r"|\[/INST\]|TL;DR|[>|]\s?(assistant|model)\b",
    re.IGNORECASE,
)
_ROLE = re.compile(r"\b(user|human|assistant|system)\b\s?[:\n<|]|\[/?INST\]", re.IGNORECASE)
_CUE = re.compile(r"(?:#+ )?\b[A-Za-z]+:|\[/INST\]|TL;DR|<\|?\w+\|?>\s?(?:assistant|model)\b|<\|assistant\|>")


def answer_cues(text: str) -> int:
    return len(_ANSWER_CUE.findall(text))


def system_turns(text: str) -> int:
    return sum(role.lower() == "system" for role in _ROLE.findall(text)) + text.count("<<SYS>>")


def has_roles(text: str) -> bool:
    return _ROLE.search(text) is not None


def cues(text: str) -> set[str]:
    """Headings such as "Summary:", which a template puts between its fields."""
    return set(_CUE.findall(text))
