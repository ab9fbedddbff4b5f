"""Decoding over a cache of fixed size, replayed by the stand-in for CUDA graphs."""

import pytest
import torch

from batchwright.inference.batches import BatchLimits
from batchwright.inference.generation import Generator
from batchwright.inference.replayed import FixedDecoder
from batchwright.inference.sampling import Sampling
from batchwright.model.patching import evaluating
from batchwright.model.weights.loading import Loaded
from batchwright.model.weights.lora import LoraChoices, add_lora
from support.cards import an_h100
from support.generating import STOPS, generate, lively, one_at_a_time, prompts
from support.heads import HEADS


@pytest.fixture(autouse=True)
def _no_cpu_kernels(monkeypatch):
    monkeypatch.setattr("batchwright.inference.batches.use_cpu_kernels", lambda *_: None)


def plain_answers(model, rows, most, start=None):
    with torch.no_grad():
        return [one_at_a_time(model, row, most, start) for row in rows]


@pytest.mark.parametrize(
    ("model_type", "prefix"),
    [("qwen2", 16), ("mistral", 16), ("gemma3_text", 50), ("gemma2", 0), ("gpt2", 16), ("t5", 16), ("bart", 16)],
)
def test_answers_are_those_of_one_row_at_a_time(model_type, prefix):
    model, rows = lively(model_type), prompts(prefix, count=5)
    start = [model.config.decoder_start_token_id] if model.config.is_encoder_decoder else None
    with an_h100(graphs=True):
        answers, generator, notices = generate(model, rows, 10, start, BatchLimits(rows=3))
    assert (generator.route, answers) == ("replayed", plain_answers(model, rows, 10, start)), notices


def test_batches_of_one_size_share_a_graph_and_rows_that_finish_need_no_other():
    model, rows = lively("qwen2"), prompts(16, count=10)
    with an_h100(graphs=True) as recorder:
        answers, *_ = generate(model, rows, 30, budget=BatchLimits(rows=4))
    assert len(set(map(len, answers))) > 1 and recorder.recorded == 2, "the probe's, and the three batches'"


def test_an_adapter_with_trained_tokens_is_replayed():
    model = add_lora(Loaded(lively("qwen2"), [], ()), HEADS["causal"], LoraChoices(4), token_ids=(17, 19)).model
    for name, parameter in model.named_parameters():
        if "lora_B" in name or "tokens_delta" in name:
            torch.nn.init.normal_(parameter, std=0.4)
    plain, rows = model.get_base_model().eval(), [[*row, 17] for row in prompts(16, count=3)]
    with an_h100(graphs=True):
        answers, generator, _ = generate(plain, rows, 8)
    assert (generator.route, answers) == ("replayed", plain_answers(plain, rows, 8))


def test_each_sampled_answer_keeps_its_seed_in_a_batch_alone_and_as_a_stream():
    model, rows, told = lively("llama"), prompts(16, count=2), []

    def generator():
        sampling = Sampling(temperature=1.0, seed=3)
        return Generator(
            model, STOPS, BatchLimits(), pytest.fail, probe_ids=[*range(20, 36)], start=None, sampling=sampling
        )

    with evaluating(model):
        expected = generator().answers(rows, 16, lambda _: None)
        with an_h100(graphs=True) as recorder:
            assert generator().answers(rows, 16, lambda _: None) == expected
            before = recorder.replayed
            assert generator().stream(rows[0], 16, told.append) == told == expected[0]
    assert recorder.replayed >= before + len(told) - 1 > before


def test_a_step_that_goes_wrong_gives_way_with_a_notice(monkeypatch):
    step = FixedDecoder.step
    monkeypatch.setattr(FixedDecoder, "step", lambda own, tokens, positions: step(own, tokens, 0 * positions))
    model, rows = lively("mistral"), prompts(16, count=3)
    with an_h100(graphs=True):
        answers, generator, notices = generate(model, rows, 6)
    assert (generator.route, answers) == ("shared", plain_answers(model, rows, 6))
    assert "not replayed as graphs: in a batch its logits differ" in notices[0]
