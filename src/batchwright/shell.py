"""Words as they must be typed in this system's shell. Every suggested command or option comes from here."""

import os
import re
import shlex
import subprocess
from collections.abc import Iterable


def command(words: Iterable[object]) -> str:
    texts = list(map(str, words))
    return subprocess.list2cmdline(texts) if os.name == "nt" else shlex.join(texts)


def option(flag: str, value: object) -> str:
    if re.fullmatch(r"\w[\w ]*", str(value)):  # plain words in double quotes can be pasted into every shell
        return subprocess.list2cmdline([flag, str(value)])
    return command(option_words(flag, value))


def option_words(flag: str, value: object) -> list[str]:
    """A value that starts with a dash is joined to its flag, so that it is not taken for another."""
    return [f"{flag}={value}"] if str(value).startswith("-") else [flag, str(value)]


def path_word(path: object) -> str:
    """A file or folder as an argument, which must not look like a flag."""
    return f".{os.sep}{path}" if str(path).startswith("-") else str(path)
