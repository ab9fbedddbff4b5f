"""Tiny causal models with real tokenizers, which llama.cpp's converter knows."""

import logging
import runpy
import shutil
import subprocess
import sys

import pytest
import transformers

from batchwright.exporting import llama_cpp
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


def convert_in_this_process(monkeypatch):
    """llama.cpp's converter, run in this process, since it spends ten seconds on importing what is loaded here."""
    in_a_process = llama_cpp._run

    def run(words, folder=None):
        if words[0] != sys.executable:
            return in_a_process(words, folder)
        with monkeypatch.context() as patch:
            patch.setattr(sys, "argv", list(map(str, words[1:])))
            patch.setattr(sys, "path", list(sys.path))
            patch.setattr(logging, "basicConfig", lambda **_: None)
            patch.chdir(folder)
            runpy.run_path(sys.argv[0], run_name="__main__")
        return subprocess.CompletedProcess(words, 0, "")

    monkeypatch.setattr(llama_cpp, "_run", run)
