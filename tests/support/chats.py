"""Conversations, tokenizers for any chat template, and the rule that examples are held to."""

import re
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

import transformers

from batchwright.data.records import Conversation, Record, Turn
from batchwright.data.rows import Place
from batchwright.example import IGNORE
from support import encoding, tiny

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Its name."}}}
TOOLS = [{"type": "function", "function": {"name": "look_up", "description": "Finds it.", "parameters": _PARAMETERS}}]

# What the real tokenizers of the tested templates hold as added tokens.
_SPECIAL = re.compile(r"<[|｜][\w▁｜|]+>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]|</?assistant>")
_ORDINARY = re.compile(r"</?(?:think|tool_call|tool_response)>")


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def system(text):
    return {"role": "system", "content": text}


def call(*cities, text=""):
    functions = [{"name": "look_up", "arguments": {"city": city}} for city in cities]
    calls = [{"type": "function", "id": f"call{n:05}", "function": function} for n, function in enumerate(functions)]
    return assistant(text, tool_calls=calls)


def result(text):
    return {"role": "tool", "name": "look_up", "tool_call_id": "call00000", "content": text}


def record(*messages, tools=None, unlearned=()):
    turns = (Turn(m, m["role"] == "assistant" and i not in unlearned) for i, m in enumerate(messages))
    return Record(Place("chats.jsonl", 1), conversation=Conversation(tuple(turns), tools))


def tokenizer_for(template):
    tokenizer = tiny.tokenizer("llama")
    tokenizer.add_tokens(sorted(set(_SPECIAL.findall(template))), special_tokens=True)
    tokenizer.add_tokens(sorted(set(_ORDINARY.findall(template))))
    tokenizer.chat_template = template
    return tokenizer


def encoder_of(tokenizer, family="causal", hard_limit=None, **settings):
    kind = {"causal": transformers.LlamaConfig, "seq2seq": transformers.T5Config}[family]
    config = kind(
        eos_token_id=tokenizer.eos_token_id, max_position_embeddings=hard_limit or 0, vocab_size=len(tokenizer)
    )
    return encoding.encoder_of(encoding.source_of(config, tokenizer), "generate", conversational=True, **settings)


def trl_templates():
    """The original templates in TRL's wheel, by name. TRL itself is slow to import, and is not imported."""
    spec = find_spec("trl")
    files = (Path(spec.origin).parent / "chat_templates").glob("*.jinja") if spec else ()
    return {path.stem: path for path in sorted(files) if not path.stem.endswith("_training")}


def learned_spans(encoded):
    """For each learned turn, the tokens before it and its own."""
    spans = []
    for example in encoded.examples:
        for ignored, run in groupby(range(len(example.labels)), lambda i, e=example: e.labels[i] == IGNORE):
            first, *_, last = [*run] * 2
            if not ignored:
                assert example.labels[first : last + 1] == example.input_ids[first : last + 1]
                spans.append((example.input_ids[:first], example.input_ids[first : last + 1]))
    return spans


def learned_texts(encoded, tokenizer):
    return [tokenizer.decode(reply) for _, reply in learned_spans(encoded)]


def inference_prompts(tokenizer, row, **options):
    """What transformers gives before each learned turn."""
    turns = row.conversation.turns
    options |= {"tools": row.conversation.tools, "add_generation_prompt": True, "return_dict": False}
    return [
        tokenizer.apply_chat_template([turn.message for turn in turns[:index]], **options)
        for index in range(1, len(turns))
        if turns[index].learned
    ]
