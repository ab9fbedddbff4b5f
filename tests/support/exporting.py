"""Tiny causal models with real tokenizers, which llama.cpp's converter knows."""

import shutil

import pytest
import transformers

from support import tiny

CHATML = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content | trim }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def needs(*programs):
    absent = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(absent), reason=f"{' and '.join(absent)} not on PATH; .ci/run shows how to install")


def real_tokenizer(shared, name):
    return transformers.AutoTokenizer.from_pretrained(shared / "data" / "tokenizers" / name)


def save_base(folder, tokenizer):
    """Its weights are large enough for a wrong one to show in the scores."""
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    size = {"vocab_size": len(tokenizer), "num_attention_heads": 1, "num_key_value_heads": 1}
    tiny.model("llama", initializer_range=0.2, **size, **ids).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
