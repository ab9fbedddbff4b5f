"""Run a Modelfile in an Ollama of our own, with its own port and home. The user's server and models are not touched."""

from __future__ import annotations

import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from batchwright.encoding.chat.template import Message
from batchwright.exporting.answers import RuntimeAnswer
from batchwright.exporting.server import (
    HOST,
    LocalServer,
    RuntimeFailure,
    environment_without,
    free_port,
    last_lines,
    serving,
)
from batchwright.inference.batches import Ids
from batchwright.model import upstream
from batchwright.writing import staging_folder

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_MODEL = "export"


@dataclass(frozen=True)
class OllamaRuntime:
    _server: LocalServer
    _tokenizer: PreTrainedTokenizerBase
    name = "Ollama"

    def prompt_ids(self, messages: Sequence[Message]) -> Ids:
        """Ollama has no endpoint for ids, but tells those of a prompt and its answer together, without a start token.

        An end token after the prompt keeps the answer's text from merging with it. The count of the prompt's tokens
        shows whether a start token was added.
        """
        end = self._tokenizer.eos_token
        end_id = self._tokenizer.eos_token_id
        prompt = self._prompt(messages) + end
        reply = self._ask("/api/generate", 1, prompt=prompt, template="{{ .Prompt }}")
        ids = reply["context"]
        ends = [index for index, token in enumerate(ids) if token == end_id]
        length = ends[prompt.count(end) - 1] if len(ends) >= prompt.count(end) else len(ids)
        return [*[self._tokenizer.bos_token_id] * (reply["prompt_eval_count"] - length - 1), *ids[:length]]

    def answer(self, messages: Sequence[Message], most_tokens: int) -> RuntimeAnswer:
        """Not from the chat endpoint, which moves reasoning and tool calls out of the text."""
        reply = self._ask("/api/generate", most_tokens, prompt=self._prompt(messages), raw=True)
        return RuntimeAnswer(reply["response"], {}, was_aborted=not reply["done"])

    def _prompt(self, messages: Sequence[Message]) -> str:
        rendered = self._ask("/api/chat", 1, messages=messages, **{upstream.RENDER_ONLY: True}).get(upstream.RENDERED)
        if rendered is None:
            raise RuntimeFailure("this version does not show its prompts; upgrade it")
        return str(rendered["rendered_template"])

    def _ask(self, path: str, most_tokens: int, **question: object) -> Any:
        options = {"temperature": 0, "num_predict": most_tokens, "num_thread": torch.get_num_threads()}
        return self._server.ask(path, {"model": _MODEL, "stream": False, "options": options, **question})


@contextmanager
def in_ollama(
    program: str, modelfile: Path, tokenizer: PreTrainedTokenizerBase, scratch: Path
) -> Iterator[OllamaRuntime]:
    port = free_port()
    with staging_folder(scratch / "ollama") as home:
        environment = environment_without("OLLAMA_") | {
            "OLLAMA_HOST": f"{HOST}:{port}",
            "OLLAMA_MODELS": str(home / "models"),
            "OLLAMA_NO_CLOUD": "1",
            "HOME": str(home),
            "USERPROFILE": str(home),
        }
        with serving([program, "serve"], environment, port, ready="/api/version", log=home / "log") as server:
            created = subprocess.run(
                [program, "create", _MODEL, "--file", modelfile],
                env=environment,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
            )
            if created.returncode:
                raise RuntimeFailure(f"it refused the Modelfile: {last_lines(created.stderr.rpartition('Error:')[2])}")
            yield OllamaRuntime(server, tokenizer)
