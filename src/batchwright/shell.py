"""Words as they must be typed in this system's shell. Every suggested command or option comes from here."""

import os
import re
import shlex
import subprocess
from collections.abc import Iterable
from contextlib import suppress

_WINDOWS_SHELLS = ("cmd.exe", "powershell.exe", "pwsh.exe")


def command(words: Iterable[object]) -> str:
    texts = list(map(str, words))
    return " ".join(map(_windows_word, texts)) if os.name == "nt" else shlex.join(texts)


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


def _windows_word(text: str) -> str:
    """In the quotes that cmd and PowerShell share. Where they share none, in those of the shell that started us."""
    if re.fullmatch(r"[\w./\\:=+-]+", text):
        return text
    if text and not re.search(r'[$`"%\u201c-\u201e]|\\$', text):
        return f'"{text}"'
    shell = _windows_shell()
    if shell == "cmd.exe":
        # A doubled quote keeps cmd inside its quotes. A percent sign can be escaped only outside them.
        parts = (re.sub(r'(\\*)("|\Z)', r"\1\1\2\2", part) for part in text.split("%"))
        return "^%".join(f'"{part}"' for part in parts)
    if shell == "powershell.exe":  # which, unlike pwsh, hands quotes to a program unescaped, and drops an empty word
        text = re.sub(r'(\\*)"', r'\1\1\\"', text) or '""'
    return "'" + re.sub("['\u2018-\u201b]", r"\g<0>\g<0>", text) + "'"


def _windows_shell() -> str:
    import psutil

    with suppress(psutil.Error):
        for parent in psutil.Process().parents():
            if (name := parent.name().lower()) in _WINDOWS_SHELLS:
                return name
    return "pwsh.exe"
