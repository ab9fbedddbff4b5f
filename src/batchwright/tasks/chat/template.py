"""Render a chat template to the text that `apply_chat_template` gives.

The compiled template is called directly, for two reasons: the date that it prints can be pinned, so that a resumed run
sees the same tokens, and the messages, which are plain data already, are not copied three times for each turn.
"""

import json
from collections.abc import Callable, Sequence
from datetime import date
from typing import Any

import jinja2

from batchwright.errors import BatchwrightError

Message = dict[str, Any]
Tools = list[dict[str, Any]] | None

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
ANOTHER_TEMPLATE = "Give another template with --chat-template, or leave such rows out with --bad-rows skip."

# Messages to experiment with. Their text occurs in no template.
QUESTION: Message = {"role": "user", "content": "ZqQuestionqZ"}
ANSWER: Message = {"role": "assistant", "content": "ZqAnswerqZ"}
FOLLOW_UP: Message = {"role": "user", "content": "ZqFollowqZ"}
_FUNCTION = {"name": "ZqFunctionqZ", "arguments": {"key": "value"}}
CALL: Message = {"role": "assistant", "tool_calls": [{"type": "function", "id": "a1b2c3d4e", "function": _FUNCTION}]}
RESULT: Message = {"role": "tool", "name": "ZqFunctionqZ", "tool_call_id": "a1b2c3d4e", "content": "ZqResultqZ"}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
TOOLS: Tools = [
    {"type": "function", "function": {"name": "ZqToolqZ", "description": "A tool.", "parameters": _PARAMETERS}}
]


class Refusal(Exception):
    """Why one conversation cannot be encoded."""

    def __init__(self, problem: str, cure: str = ANOTHER_TEMPLATE) -> None:
        super().__init__(problem, cure)
        self.problem, self.cure = problem, cure


class Template:
    """One template, with the form of message that it was found to take."""

    def __init__(self, source: str, special_tokens: dict[str, Any], day: date | None = None) -> None:
        self.source = source
        self.compiled = _compile(source)
        self._variables = {**special_tokens, "documents": None}
        if day is not None:
            self._variables["strftime_now"] = lambda pattern: day.strftime(pattern)
        self._typed_parts = self._arguments_as_text = False
        self.on_render: Callable[[dict[str, Any]], object] | None = None
        """Is shown the variables of each rendering."""
        self._find_forms()

    def render(self, messages: Sequence[Message], tools: Tools = None, *, prompt: bool) -> str:
        adapted = [self._adapted(message) for message in messages]
        variables = self._variables | {"messages": adapted, "tools": tools, "add_generation_prompt": prompt}
        try:
            if self.on_render:
                self.on_render(variables)
            return self.compiled.render(variables)
        except Exception as error:  # a template is a program, and may raise anything
            raise Refusal(f"the chat template cannot render this conversation: {error}") from error

    def _adapted(self, message: Message) -> Message:
        message = {key: value for key, value in message.items() if value is not None}
        message.setdefault("content", "")
        if reasoning := reasoning_of(message):
            message = {"thinking": reasoning, **message, "reasoning_content": reasoning}
        if self._typed_parts:
            message["content"] = [{"type": "text", "text": message["content"]}]
        if self._arguments_as_text and "tool_calls" in message:
            message["tool_calls"] = [_with_arguments_as_text(call) for call in message["tool_calls"]]
        return message

    def _find_forms(self) -> None:
        """Templates of vision models want content in typed parts, and some others want arguments as JSON text."""
        if problem := self._problem([QUESTION], QUESTION["content"]):
            self._typed_parts = True
            if self._problem([QUESTION], QUESTION["content"]):
                raise BatchwrightError(
                    f"The chat template fails on a single user turn: {problem}.", "Give another with --chat-template."
                )
        if self._problem([QUESTION, CALL], "ZqFunctionqZ", TOOLS):
            self._arguments_as_text = True
            self._arguments_as_text = not self._problem([QUESTION, CALL], "ZqFunctionqZ", TOOLS)

    def _problem(self, messages: list[Message], expected: str, tools: Tools = None) -> str | None:
        try:
            return None if expected in self.render(messages, tools, prompt=False) else "its text is left out"
        except Refusal as refusal:
            return str(refusal.__cause__)


def prints_date(source: str) -> bool:
    return "strftime_now" in source


def reasoning_of(message: Message) -> str:
    return next((str(message[field]) for field in REASONING_FIELDS if message.get(field)), "")


def _compile(source: str) -> jinja2.Template:
    from transformers.utils.chat_template_utils import _compile_jinja_template

    try:
        compiled: jinja2.Template = _compile_jinja_template(source)
    except jinja2.TemplateSyntaxError as error:
        raise BatchwrightError(
            f"The chat template is not valid Jinja, at line {error.lineno}: {error.message}",
            "Mend it, or give another with --chat-template.",
        ) from error
    return compiled


def _with_arguments_as_text(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"]
    if isinstance(function.get("arguments"), str):
        return call
    return call | {"function": function | {"arguments": json.dumps(function.get("arguments", {}), ensure_ascii=False)}}
