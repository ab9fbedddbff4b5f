"""The chat template for a model that has none. It is plain text, so the vocabulary stays as it is."""

from typing import Any

from batchwright.errors import BatchwrightError
from batchwright.model_info import ModelInfo

_TURNS = r"""
{%- if tools %}
    {{- '### Tools:\n' }}
    {%- for tool in tools %}{{ (tool | tojson) + '\n' }}{% endfor %}
    {{- '\n' }}
{%- endif %}
{%- for message in messages %}
    {{- '### ' + (message.role | capitalize) + ':\n' }}
    {%- if message.content %}{{ message.content }}{% endif %}
    {%- for call in message.tool_calls or [] %}
        {%- if message.content or not loop.first %}{{ '\n' }}{% endif %}
        {{- 'Call: ' + ({'name': call.function.name, 'arguments': call.function.arguments} | tojson) }}
    {%- endfor %}
    {%- if message.role == 'assistant' %}{{ eos_token }}{% endif %}
    {{- '\n\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '### Assistant:\n' }}{% endif %}
"""

# Encoder-decoder vocabularies often lack newlines and braces, and a source ends with the end token.
_SOURCE = r"""
{%- if tools %}{{ 'Tools: ' + (tools | tojson) + ' ' }}{% endif %}
{%- for message in messages %}
    {{- (message.role | capitalize) + ': ' + message.content + ' ' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ 'Assistant:' }}{% endif %}
{{- eos_token }}
"""


def default_template(info: ModelInfo) -> tuple[str, str]:
    """The template, and the sentence that states it."""
    tokenizer = info.tokenizer
    if tokenizer.eos_token is None:
        raise BatchwrightError(
            f"{info.name} has neither a chat template nor an end token.", "Give a template with --chat-template."
        )
    if info.family == "seq2seq":
        body, form = _SOURCE, "User: … Assistant:"
    else:
        body, form = _TURNS, rf"### User:\n…\n\n### Assistant:\n…{tokenizer.eos_token}"
    start = "{{- bos_token }}" if _adds_bos(tokenizer) else ""
    notice = f'The model has no chat template, so it gets a plain one, saved with it: "{form}".'
    return (start + body).strip(), notice


def _adds_bos(tokenizer: Any) -> bool:
    return bool(tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id)
