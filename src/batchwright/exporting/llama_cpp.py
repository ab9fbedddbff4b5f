"""llama.cpp's converter, quantizer and server: finding them, and calling them."""

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from batchwright.encoding.chat.template import Message
from batchwright.errors import BatchwrightError
from batchwright.exporting.answers import RuntimeAnswer
from batchwright.exporting.server import (
    HOST,
    LocalServer,
    RequestRefused,
    RuntimeFailure,
    environment_without,
    free_port,
    last_lines,
    serving,
)
from batchwright.inference.batches import Ids

_CONVERTER = "convert_hf_to_gguf.py"
_QUANTIZER = "llama-quantize"
SERVER = "llama-server"
_INSIDE_A_FOLDER = ("", "bin", "build/bin", "build/bin/Release")
_INSTALL = (
    "Install llama.cpp, and put it on PATH or name its folder with --llama-cpp. A built clone of "
    "github.com/ggml-org/llama.cpp has all that is needed, and so has conda-forge's build 8646 (later ones lack the "
    "converter):\n  micromamba create -p ./llama.cpp -c conda-forge llama.cpp=8646"
)
_TYPE_IN_HELP = re.compile(r"^\s*\d+\s+or\s+(\w+)", re.MULTILINE)
# The server refuses an answer that holds half a character, in words that depend on its build.
_BROKEN_TEXT = ("Failed to parse input at pos", "output that does not match the expected")
_NEED_AN_IMPORTANCE_MATRIX = {"IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ2_M", "IQ3_XXS", "IQ3_XS", "Q2_K_S"}
_WITHOUT_DRAFT_LAYERS = "--no-mtp"
_SCORES_COMPARED = 5


class LlamaCpp:
    def __init__(self, folders: Sequence[str]) -> None:
        """`folders` are searched before PATH. Each may be a clone or an environment."""
        given = [Path(folder).expanduser() for folder in folders]
        if absent := [folder for folder in given if not os.path.isdir(folder)]:  # noqa: PTH112 - for a name too long
            raise BatchwrightError(f"--llama-cpp {absent[0]} is not a folder.", "Give the folder of llama.cpp.")
        self._folders = [folder / inner for folder in given for inner in _INSIDE_A_FOLDER]
        self._folders += [Path(folder) for folder in os.get_exec_path() if folder]
        converter = next((file for folder in self._folders if os.path.isfile(file := folder / _CONVERTER)), None)  # noqa: PTH113
        if converter is None:
            raise BatchwrightError(f"GGUF is written by llama.cpp's {_CONVERTER}, which was not found.", _INSTALL)
        self._converter = converter.resolve()

    def quantization_type(self, asked: str) -> str:
        if self._quantizer is None:
            raise BatchwrightError(
                f"--quantize needs llama.cpp's {_QUANTIZER}, and none that runs was found.", _INSTALL
            )
        types = set(_TYPE_IN_HELP.findall(_run([self._quantizer, "--help"]).stdout)) - _NEED_AN_IMPORTANCE_MATRIX
        if asked.upper() not in types:
            why = ", which needs an importance matrix" if asked.upper() in _NEED_AN_IMPORTANCE_MATRIX else ""
            raise BatchwrightError(f"--quantize cannot be {asked!r}{why}.", f"Give one of: {', '.join(sorted(types))}.")
        return asked.upper()

    def convert(self, folder: Path, file: Path, weights: str, name: str) -> None:
        """`name` is the base model's: llama.cpp knows the habits of some tokenizers by it."""
        options = ["--outfile", file.name, "--outtype", weights.lower(), f"--model-name={name}"]
        if _lacks_its_draft_layers(folder) and _WITHOUT_DRAFT_LAYERS.encode() in self._converter.read_bytes():
            options.append(_WITHOUT_DRAFT_LAYERS)
        done = _run(
            [sys.executable, self._converter, folder, *options], file.parent
        )  # braces in a path would be filled
        if not done.returncode:
            return
        if "pre-tokenizer was not recognized" in done.stdout:
            reason = "it does not know how this tokenizer splits text"
        else:
            reason = last_lines(done.stdout.strip().rpartition("\n")[2]) or f"it ended with code {done.returncode}"
        raise BatchwrightError(
            f"llama.cpp's converter cannot convert this model: {reason}",
            f"A newer llama.cpp than {self._converter} may know the model. Otherwise serve an export in --format hf.",
        )

    def quantize(self, whole: Path, file: Path, weights: str) -> None:
        done = _run([self._quantizer, whole, file, weights])
        if done.returncode:
            raise BatchwrightError(
                f"llama.cpp cannot quantize this model to {weights}: {last_lines(done.stdout)}",
                "Choose another --quantize, such as Q8_0 or Q4_K_M.",
            )

    @cached_property
    def server(self) -> str | None:
        return self._program(SERVER)

    @cached_property
    def _quantizer(self) -> str | None:
        return self._program(_QUANTIZER)

    def _program(self, name: str) -> str | None:
        """The first that starts: a package that was installed only for its converter lacks the libraries."""
        found = filter(None, (shutil.which(name, path=folder) for folder in dict.fromkeys(self._folders)))
        return next((program for program in found if "usage" in _run([program, "--help"]).stdout), None)


@dataclass(frozen=True)
class LlamaRuntime:
    _server: LocalServer
    name = "llama.cpp"

    def prompt_ids(self, messages: Sequence[Message]) -> Ids:
        question = {"content": self._prompt(messages), "add_special": True, "parse_special": True}
        return list(self._server.ask("/tokenize", question)["tokens"])

    def answer(self, messages: Sequence[Message], most_tokens: int) -> RuntimeAnswer:
        """Not from the chat endpoint, which moves reasoning and tool calls out of the text."""
        prompt = self._prompt(messages)
        reply = self._complete(prompt, n_predict=most_tokens)
        first = self._complete(prompt, n_predict=1, n_probs=_SCORES_COMPARED)
        likeliest = [each for entry in first.get("completion_probabilities", ()) for each in entry["top_logprobs"]]
        if any(each["logprob"] is None for each in likeliest):
            raise RuntimeFailure("the model's output is not finite; try --precision bf16")
        return RuntimeAnswer(reply["content"], {each["id"]: each["logprob"] for each in likeliest})

    def _complete(self, prompt: str, n_predict: int, **settings: object) -> Any:
        """An answer with a broken character is asked for again, a token shorter each time, until it has none."""
        for tokens in range(n_predict, 0, -1):
            try:
                question = {"prompt": prompt, "temperature": 0, "n_predict": tokens, **settings}
                return self._server.ask("/completion", question)
            except RequestRefused as refusal:
                if not any(words in refusal.reply for words in _BROKEN_TEXT):
                    raise
        return {"content": ""}

    def _prompt(self, messages: Sequence[Message]) -> str:
        return str(self._server.ask("/apply-template", {"messages": messages})["prompt"])


@contextmanager
def in_llama_cpp(program: str, file: Path, context: int, scratch: Path) -> Iterator[LlamaRuntime]:
    port = free_port()
    words = [program, "--model", file, "--host", HOST, "--port", port, "--offline", "--jinja", "--parallel", 1]
    words += ["--ctx-size", context, "--threads", torch.get_num_threads()]
    with serving(words, environment_without("LLAMA_"), port, ready="/health", log=scratch / "llama.log") as server:
        yield LlamaRuntime(server)


def _lacks_its_draft_layers(folder: Path) -> bool:
    """Qwen3.5's config counts layers that predict several tokens. transformers neither loads nor saves them."""
    config = json.loads((folder / "config.json").read_bytes())
    return str(config["model_type"]).startswith("qwen3_5")


def _run(words: Sequence[object], folder: Path | None = None) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        list(map(str, words)),
        cwd=folder,
        env=environment_without("LLAMA_") | {"HF_HUB_OFFLINE": "1"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    )
