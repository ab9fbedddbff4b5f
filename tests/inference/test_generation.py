from functools import partial

import pytest
import torch
from transformers import GenerationConfig

from batchwright.inference.batches import BatchLimits, by_length, halving
from batchwright.inference.generation import Generator
from batchwright.model.patching import evaluating
from support.architectures import ARCHITECTURES
from support.generating import generate, lively, one_at_a_time, prompts

ROUTES = {
    "direct": ["llama", "qwen3"],
    "shared": ["mistral", "gemma2", "gpt2", "opt", "bloom", "gpt_neo", "phi3", "mixtral"],
    "batched": ["t5", "bart", "m2m_100", "lfm2", "gemma4_text"],
    "alone": ["llama4_text", "mamba"],
}


@pytest.mark.parametrize(("model_type", "route"), [(name, route) for route, names in ROUTES.items() for name in names])
def test_answers_are_those_of_one_row_at_a_time(model_type, route):
    model, rows = lively(model_type), prompts(16, count=5)
    start = [model.config.decoder_start_token_id] if model.config.is_encoder_decoder else None
    answers, generator, _ = generate(model, rows, 8, start)
    with torch.no_grad():
        assert answers == [one_at_a_time(model, row, 8, start) for row in rows]
    assert generator.route == route


@pytest.mark.slow
@pytest.mark.parametrize("model_type", [name for name, (kind, *_) in ARCHITECTURES.items() if kind != "classify"])
@pytest.mark.parametrize("prefix_length", [0, 16, 50])
def test_every_architecture_answers_as_it_would_alone(model_type, prefix_length):
    model, rows = lively(model_type), prompts(prefix_length)
    start = [model.config.decoder_start_token_id] if model.config.is_encoder_decoder else None
    most = 2 if model_type == "phi3" and prefix_length == 50 else 14  # past its limit, a cache changes long RoPE
    with torch.no_grad():
        assert generate(model, rows, most, start)[0] == [one_at_a_time(model, row, most, start) for row in rows]


@pytest.mark.parametrize("direct", [True, False])
def test_long_answers_stay_exact_as_the_cache_grows_and_rows_leave(direct, monkeypatch):
    monkeypatch.setattr("batchwright.inference.generation.can_decode_directly", lambda _: direct)
    model, rows = lively("llama", pad_token_id=2), prompts(10)
    answers, *_ = generate(model, rows, 45, budget=BatchLimits(rows=4))
    assert max(map(len, answers)) == 45 and sum(len(answer) < 45 for answer in answers) >= 2
    with torch.no_grad():
        assert answers == [one_at_a_time(model, row, 45) for row in rows]


def test_a_common_prefix_is_computed_once_for_all_batches():
    model, rows, fed = lively("llama"), prompts(200, count=14), []
    model.get_input_embeddings().register_forward_hook(lambda _, ids, __: fed.append(ids[0].numel()))
    generate(model, rows, 1, budget=BatchLimits(rows=4))
    probe = 100
    assert sum(fed) <= 200 + 13 * len(rows) + probe


def test_a_prefix_longer_than_the_window_is_computed_by_each_row():
    model, rows = lively("mistral"), prompts(40, count=3)
    answers, _, notices = generate(model, rows, 4)
    with torch.no_grad():
        assert answers == [one_at_a_time(model, row, 4) for row in rows]
    assert "window" in notices[0]


def test_a_model_that_ignores_the_mask_is_found_out_and_its_own_settings_do_not_count():
    model, rows = lively("llama"), prompts(0, count=3)
    model.model.register_forward_pre_hook(lambda _, a, kw: (a, kw | {"attention_mask": None}), with_kwargs=True)
    own = GenerationConfig(repetition_penalty=5.0, num_beams=3, min_new_tokens=9, suppress_tokens=list(range(50)))
    model.generation_config = own
    answers, _, notices = generate(model, rows, 6)
    with torch.no_grad():
        assert answers == [one_at_a_time(model, row, 6) for row in rows]
    assert "one row at a time" in notices[0]
    assert model.generation_config is own


def test_direct_decoding_that_changes_the_result_is_given_up(monkeypatch):
    monkeypatch.setattr("batchwright.inference.direct._normed", lambda _, states: states)
    model, rows = lively("llama"), prompts(16, count=3)
    answers, generator, notices = generate(model, rows, 4)
    with torch.no_grad():
        assert answers == [one_at_a_time(model, row, 4) for row in rows]
    assert generator.route == "shared" and "own forward pass" in notices[0]


def test_an_answer_ends_at_the_last_position():
    model = lively("gpt2", max_position_embeddings=24)
    rows = [[5] * length for length in (24, 23, 22, 21, 20, 19, 18, 17)]
    generator = Generator(model, [95], BatchLimits(), print, probe_ids=list(range(20, 36)), start=None)
    with evaluating(model):
        assert [len(answer) for answer in generator.answers(rows, 50, lambda _: None)] == [1, 2, 3, 4, 5, 6, 7, 8]


def test_batches_keep_to_their_budget_and_hold_similar_lengths():
    assert by_length([10, 500, 12, 480, 11, 9], rows=3, tokens=2000) == [[1, 3], [2, 4, 0], [5]]
    assert by_length([100, 100, 100], rows=8, tokens=250) == [[0, 1], [2]]


def test_a_batch_that_runs_out_of_memory_is_halved():
    def run(batch):
        if len(batch) > 2:
            raise torch.OutOfMemoryError
        return [-row for row in batch]

    assert halving(run, [1, 2, 3, 4, 5]) == [-1, -2, -3, -4, -5]


def test_apples_way_of_running_out_of_memory_is_halved_too_and_other_errors_are_not():
    def run(message, batch):
        if len(batch) > 1:
            raise RuntimeError(message)
        return batch

    assert halving(partial(run, "MPS backend out of memory"), [1, 2, 3]) == [1, 2, 3]
    with pytest.raises(RuntimeError, match="shapes"):
        halving(partial(run, "shapes cannot be multiplied"), [1, 2, 3])


@pytest.mark.parametrize("count", [0, 3])
def test_cpu_kernels_that_change_the_result_are_not_used(monkeypatch, count):
    monkeypatch.setattr("batchwright.model.cpu.layers._norm", lambda _, states: states)
    model, rows = lively("llama"), prompts(16, count=3)[: count + 1]
    answers, generator, notices = generate(model, rows, 6)
    with torch.no_grad():
        assert answers == [one_at_a_time(model, row, 6) for row in rows]
        assert generator.route == "direct"
    assert notices == ["This model runs on torch's own CPU kernels: the faster ones change its result."]


def test_the_plain_reference_runs_without_the_kernels_and_the_answers_with_them():
    model, seen = lively("llama"), []
    model.register_forward_pre_hook(
        lambda _, __, inputs: seen.append((inputs["use_cache"], "forward" in vars(model.model.norm))), with_kwargs=True
    )
    generate(model, prompts(16, count=3), 2)
    assert set(seen[1:]) == {(False, False), (True, True)}  # the first call is the kernels' own trial
