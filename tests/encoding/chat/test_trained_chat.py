"""A base model that was trained on conversations works in plain transformers."""

import pytest
import transformers

import batchwright
from support import tiny
from support.chats import CHATML, assistant, tokenizer_for, user


@pytest.mark.parametrize(("template", "end"), [(CHATML, "<|im_end|>"), (None, "</s>")], ids=["own", "default"])
def test_the_saved_model_answers_through_its_template_and_stops(template, end, tmp_path):
    tokenizer = tokenizer_for(template) if template else tiny.tokenizer("llama")
    rows = [{"messages": [user("which river"), assistant("the good river")]}] * 4
    options = {"max_steps": 40, "learning_rate": 1e-2, "eval_fraction": 0, "precision": "fp32"}
    batchwright.train(tiny.model("llama"), rows, tokenizer=tokenizer, output_dir=tmp_path, **options)

    saved = transformers.AutoTokenizer.from_pretrained(tmp_path)
    prompt = saved.apply_chat_template([user("which river")], add_generation_prompt=True, return_tensors="pt")
    output = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).generate(**prompt, max_new_tokens=20)
    assert saved.decode(output[0, prompt["input_ids"].shape[1] :]) == "the good river" + end
