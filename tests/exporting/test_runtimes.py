"""Replies of builds of llama.cpp and Ollama that the other tests do not install, as their source writes them."""

import json
from types import SimpleNamespace

from batchwright.exporting.llama_cpp import LlamaRuntime
from batchwright.exporting.ollama import OllamaRuntime
from batchwright.exporting.server import RequestRefused
from batchwright.model import upstream

QUESTION = [{"role": "user", "content": "which river"}]


def test_an_answer_is_read_up_to_a_broken_character_that_llama_cpp_does_not_quote():
    def ask(path, question):
        if path == "/apply-template":
            return {"prompt": "which river"}
        if question["n_predict"] > 3:
            message = "The model produced output that does not match the expected peg-native format"
            raise RequestRefused(path, json.dumps({"error": {"code": 500, "message": message}}))
        return {"content": "abc"[: question["n_predict"]]}

    assert LlamaRuntime(SimpleNamespace(ask=ask)).answer(QUESTION, 8).text == "abc"


def test_reasoning_stays_in_the_answer_of_an_ollama_whose_chat_moves_it():
    def ask(path, question):
        if question.get(upstream.RENDER_ONLY):
            return {upstream.RENDERED: {"rendered_template": "which river"}}
        if question.get("raw"):
            return {"response": "<think>Hm.</think>Nile", "done": True}
        return {"message": {"thinking": "Hm.", "content": "Nile"}, "done": True}

    assert OllamaRuntime(SimpleNamespace(ask=ask), None).answer(QUESTION, 8).text == "<think>Hm.</think>Nile"
