import copy
import inspect

import datasets
import peft
import pytest
import torch
import transformers
import trl

import batchwright
from support import tiny
from support.architectures import ARCHITECTURES, build
from support.oracle import gradient, relative_error, step_examples

pytestmark = pytest.mark.filterwarnings("error:batchwright.speed_up")


def rows(objective):
    return [{"input_ids": example.input_ids, "labels": example.labels} for example in step_examples(objective)]


def padded(objective, left=False):
    batch = batchwright.Collator(tiny.tokenizer("bert"))(rows(objective))
    shifts = (batch["attention_mask"] == 0).sum(1).tolist()
    if left:
        batch = {name: torch.stack([r.roll(n) for r, n in zip(v, shifts, strict=True)]) for name, v in batch.items()}
    return batch


def count_tokens(model):
    counts = []
    first = next(m for m in model.modules() if isinstance(m, torch.nn.Linear | transformers.Conv1D))
    first.register_forward_hook(lambda _module, inputs, _output: counts.append(inputs[0].shape[:-1].numel()))
    return counts


def pair(model):
    return model, batchwright.speed_up(copy.deepcopy(model))


def assert_same_step(plain, fast, batch):
    outputs = [model(**batch, output_hidden_states=True) for model in (plain, fast)]
    for output in outputs:
        output.loss.backward()
    assert outputs[1].loss.item() == pytest.approx(outputs[0].loss.item(), rel=1e-6)
    assert relative_error(gradient(fast), gradient(plain)) < 1e-5
    return outputs


@pytest.mark.parametrize(
    ("model_type", "left"),
    [*((name, False) for name in ("llama", "gemma2", "gpt2", "opt", "t5", "bart", "bert")), ("mistral", True)],
)
def test_a_padded_batch_gives_the_same_results_from_fewer_tokens(model_type, left):
    objective = ARCHITECTURES[model_type][0]
    plain, fast = pair(build(model_type))
    batch, counts = padded(objective, left), count_tokens(fast)
    expected, found = assert_same_step(plain, fast, batch)
    real = batch["attention_mask"].bool()
    assert counts[0] < real.sum() if objective == "causal" else counts[0] == real.sum()
    where = real if objective == "causal" else ...
    torch.testing.assert_close(found.logits[where], expected.logits[where])
    states = "encoder_hidden_states" if objective == "seq2seq" else "hidden_states"
    for ours, theirs in zip(found[states], expected[states], strict=True):
        torch.testing.assert_close(ours[real], theirs[real])


def test_a_custom_loss_on_the_logits_has_the_same_gradient_under_peft():
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
    plain, fast = pair(peft.get_peft_model(build("llama"), config))
    batch = padded("causal")
    for model in (plain, fast):
        logits = model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits
        logits[batch["attention_mask"].bool()].square().mean().backward()
    assert relative_error(gradient(fast), gradient(plain)) < 1e-5


@pytest.mark.parametrize("kind", ["Trainer", "SFTTrainer"])
def test_stock_trainers_take_the_same_step_from_fewer_tokens(tmp_path, kind):
    def step(model):
        counts, found = count_tokens(model), []

        class Watch(transformers.TrainerCallback):
            def on_pre_optimizer_step(self, *_, **__):
                found.append(gradient(model))

        settings = {"max_steps": 1, "per_device_train_batch_size": 5, "gradient_accumulation_steps": 2, "bf16": False}
        settings |= {"report_to": "none", "use_cpu": True, "save_strategy": "no", "gradient_checkpointing": True}
        tokenizer, data = tiny.tokenizer("llama"), datasets.Dataset.from_list(rows("causal"))
        common = {"train_dataset": data, "callbacks": [Watch], "processing_class": tokenizer}
        if kind == "Trainer":
            arguments = transformers.TrainingArguments(tmp_path, **settings)
            transformers.Trainer(model, arguments, batchwright.Collator(tokenizer), **common).train()
        else:
            trl.SFTTrainer(model, trl.SFTConfig(tmp_path, **settings), **common).train()
        return found[0], sum(counts)

    (expected, plain_tokens), (found, fast_tokens) = map(step, pair(tiny.model("llama")))
    assert relative_error(found, expected) < 1e-5
    assert fast_tokens < plain_tokens / 2


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_generation_saving_and_copying_are_unchanged(tmp_path, kind):
    plain, fast = pair(tiny.model(kind).eval())
    prompt = torch.tensor([[0, 9, 12, 30]])
    assert torch.equal(fast.generate(prompt, max_new_tokens=6), plain.generate(prompt, max_new_tokens=6))
    assert inspect.signature(fast.forward) == inspect.signature(plain.forward)
    plain.save_pretrained(tmp_path / "plain")
    fast.save_pretrained(tmp_path / "fast")
    for file in (tmp_path / "plain").iterdir():
        assert file.read_bytes() == (tmp_path / "fast" / file.name).read_bytes()
    assert_same_step(plain, copy.deepcopy(fast), padded("causal" if kind == "llama" else "seq2seq"))
    assert all(parameter.grad is None for parameter in fast.parameters())


def test_batches_that_a_stream_cannot_reproduce_stay_padded_with_a_warning():
    batch = padded("causal")
    with pytest.warns(UserWarning, match="padded positions into the loss"):
        assert_same_step(*pair(build("llama")), batch | {"labels": batch["input_ids"]})
    with pytest.warns(UserWarning, match="padded on the left"):
        assert_same_step(*pair(build("gpt2")), padded("causal", left=True))


def test_a_data_parallel_replica_runs_its_own_forward():
    with pytest.warns(UserWarning, match="DataParallel"):
        replica = batchwright.speed_up(build("llama"))._replicate_for_data_parallel()
    assert replica.forward.__self__ is replica


def test_a_model_that_the_probe_rejects_is_left_alone_with_a_warning():
    with pytest.warns(UserWarning, match="leaves this model as it is.*convolutional"):
        assert "forward" not in vars(batchwright.speed_up(build("lfm2")))
    with pytest.raises(batchwright.BatchwrightError, match="given a Linear"):
        batchwright.speed_up(torch.nn.Linear(2, 2))
