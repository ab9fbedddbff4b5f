import copy

import pytest
import transformers

import batchwright
from batchwright.inference.bound_rows import bind_texts
from batchwright.model.files.source import ModelSource
from batchwright.options import DataOptions
from support import tiny
from support.runs import JOBS, rows, trained


@pytest.mark.parametrize("lora", [None, 4])
def test_a_loaded_model_is_prompted_as_in_the_last_run_that_changed_it(lora, tiny_folder, tmp_path, prompts_fed):
    earlier = trained("causal", tiny_folder)
    model, tokenizer = transformers.AutoModelForCausalLM.from_pretrained(earlier), tiny.tokenizer("llama")
    options = JOBS["causal"][2] | {"input": "please {q} ", "lora": lora, "max_steps": 1, "metric_rows": 0}
    batchwright.train(model, rows("causal"), tokenizer=tokenizer, output_dir=tmp_path, **options)
    of_earlier, of_latest = (prompts_fed(source, text="the city") for source in (earlier, tmp_path))
    of_loaded = prompts_fed(copy.deepcopy(model), text="the city", tokenizer=tokenizer)
    assert of_earlier != of_latest
    assert of_loaded == (of_earlier if lora else of_latest)


@pytest.mark.parametrize("as_chat", [False, True])
def test_a_bare_question_gets_the_words_around_every_training_prompt(tiny_folder, tmp_path, as_chat):
    def framed(question, table="city"):
        return f"CREATE TABLE {table} (name TEXT, river TEXT);\nQuestion: {question}\nSQL:"

    rows = [{"prompt": framed(f"what is {number}?"), "completion": " a"} for number in range(8)]
    run = batchwright.train(tiny_folder("llama"), rows, output_dir=tmp_path, max_steps=1, as_chat=as_chat).output_dir

    def fed(text):
        said = []
        ((row, _),) = bind_texts(ModelSource.open(run), [text], DataOptions(), said.append)
        return row.values["prompt"], any("very training prompt" in sentence for sentence in said)

    assert fed("how many?") == fed("Question: how many?") == (framed("how many?"), True)
    assert fed(framed("how many?")) == (framed("how many?"), False)
    assert fed(framed("how many?", "state")) == (framed("how many?", "state"), True)
