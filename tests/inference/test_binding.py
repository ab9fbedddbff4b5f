import copy

import pytest
import transformers

import batchwright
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
