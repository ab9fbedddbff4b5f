import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchwright.data.rows import BadRow
from support import tiny
from support.chats import (
    CHATML,
    assistant,
    call,
    encoder_of,
    inference_prompts,
    learned_spans,
    learned_texts,
    record,
    result,
    system,
    tokenizer_for,
    user,
)

ROUNDS = [turn for n in range(6) for turn in (user(f"question {n}"), assistant(f"answer {n}"))]
REWRITING = CHATML.replace("{{ m.content }}", "{{ m.content }}{{ '!' if loop.last and m.role == 'assistant' }}")


@pytest.fixture(scope="module")
def chatml():
    return tokenizer_for(CHATML)


def encode(tokenizer, *messages, **settings):
    return encoder_of(tokenizer, **settings).encode([record(*messages)])[0]


def length(tokenizer, *messages):
    return len(encode(tokenizer, *messages).examples[-1].input_ids)


@pytest.mark.parametrize(("spare", "first_kept"), [(0, 6), (5, 6), (-1, 8)])
def test_the_fewest_oldest_rounds_go_and_the_system_turn_stays(chatml, spare, first_kept):
    limit = length(chatml, system("be good"), *ROUNDS[6:]) + spare
    encoded = encode(chatml, system("be good"), *ROUNDS, max_length=limit)
    assert encoded.examples == encode(chatml, system("be good"), *ROUNDS[first_kept:]).examples
    [cut] = encoded.cuts
    ids = encoded.examples[0].input_ids
    assert cut.part == "turns" and cut.text.startswith("user: question 0\nassistant: answer 0\n")
    assert cut.tokens == length(chatml, system("be good"), *ROUNDS) - len(ids)
    assert chatml.decode(ids[: cut.at]) == "<|im_start|>system\nbe good<|im_end|>\n"


def test_where_each_turn_is_an_example_none_is_lost_to_the_limit():
    tokenizer = tokenizer_for(REWRITING)
    encoded = encode(tokenizer, *ROUNDS, max_length=length(tokenizer, *ROUNDS[:4]))
    assert learned_texts(encoded, tokenizer) == [f"answer {n}!<|im_end|>" for n in range(6)]
    assert [cut.example for cut in encoded.cuts] == [2, 3, 4, 5]


def test_a_long_run_of_tool_calls_loses_its_oldest_and_keeps_the_question():
    tokenizer = tiny.tokenizer("llama")
    steps = [turn for n in range(5) for turn in (call(f"city {n}"), result(f"result {n}"))]
    kept = (user("the question"), *steps[6:], assistant("done"))
    encoded = encode(tokenizer, kept[0], *steps, kept[-1], max_length=length(tokenizer, *kept))
    assert encoded.examples == encode(tokenizer, *kept).examples


def test_a_long_question_loses_its_middle_and_the_answer_stays_whole(chatml):
    question = "first " + "the river " * 100 + "last?"
    encoded = encode(chatml, system("be good"), user(question), assistant("the answer"), max_length=70)
    [(prompt, _)], [cut] = learned_spans(encoded), encoded.cuts
    assert 66 <= len(encoded.examples[0].input_ids) <= 70
    assert learned_texts(encoded, chatml) == ["the answer<|im_end|>"]
    assert chatml.decode(prompt).startswith("<|im_start|>system\nbe good<|im_end|>\n<|im_start|>user\nfirst")
    assert chatml.decode(prompt).endswith("last?<|im_end|>\n<|im_start|>assistant\n")
    assert cut.part == "input" and cut.text in question


def test_a_system_turn_is_cut_only_where_it_would_fill_the_example(chatml):
    encoded = encode(chatml, system("be good " * 100), user("which city"), assistant("that"), max_length=70)
    assert "which city" in chatml.decode(encoded.examples[0].input_ids)
    assert [cut.part for cut in encoded.cuts] == ["input"] and "be good" in encoded.cuts[0].text


def test_an_answer_that_cannot_fit_is_cut_and_gets_no_end_token(chatml):
    messages = (system("be good"), user("which city"), assistant("the river " * 100))
    encoded = encode(chatml, *messages, max_length=64)
    [(prompt, reply)] = learned_spans(encoded)
    assert [prompt] == inference_prompts(chatml, record(*messages))
    assert len(prompt + reply) == 64 and "<|im_end|>" not in chatml.decode(reply)
    assert [cut.part for cut in encoded.cuts] == ["answer"]


def test_the_answers_limit_cuts_each_answer_and_later_prompts_hold_it_whole(chatml):
    messages = (user("a"), assistant("the river " * 10), user("b"), assistant("a"))
    encoded = encode(chatml, *messages, max_target_length=4)
    assert [prompt for prompt, _ in learned_spans(encoded)] == inference_prompts(chatml, record(*messages))
    assert learned_texts(encoded, chatml) == ["the river the", "a<|im_end|>"]
    assert [(cut.part, cut.example) for cut in encoded.cuts] == [("answer", 0)]


def test_a_limit_that_the_templates_own_words_fill_is_refused(chatml):
    assert "--max-length" in encode(chatml, *ROUNDS, max_length=8).cure


@pytest.fixture(scope="module", params=[CHATML, REWRITING])
def limited(request):
    tokenizer = tokenizer_for(request.param)
    return tokenizer, [encoder_of(tokenizer, max_length=n, max_target_length=m) for n in (50, 90) for m in (None, 9)]


@given(
    words=st.lists(st.tuples(st.integers(1, 60), st.integers(1, 60)), min_size=1, max_size=4), which=st.integers(0, 3)
)
def test_every_example_fits_and_every_learned_turn_follows_a_whole_header(limited, words, which):
    tokenizer, task = limited[0], limited[1][which]
    turns = [turn for asked, said in words for turn in (user("city " * asked), assistant("river " * said))]
    [encoded] = task.encode([record(system("good"), *turns)])
    assert not isinstance(encoded, BadRow)
    assert max(len(example.input_ids) for example in encoded.examples) <= task.recipe.max_length
    for prompt, reply in learned_spans(encoded):
        assert tokenizer.decode(prompt).startswith("<|im_start|>system\ngood<|im_end|>\n<|im_start|>user\nc")
        assert tokenizer.decode(prompt).endswith("<|im_end|>\n<|im_start|>assistant\n")
        assert len(reply) <= (task.recipe.max_target_length or 90)


def test_a_prompt_for_prediction_leaves_room_for_the_answer(chatml):
    task = encoder_of(chatml, hard_limit=100, max_length=100, longest_answer=20)
    [prompt] = task.prompts([record(system("be good"), *ROUNDS)])
    assert len(prompt.input_ids) <= 80 and prompt.cuts[0].part == "turns"
    assert "be good" in chatml.decode(prompt.input_ids) and "question 5" in chatml.decode(prompt.input_ids)


def test_a_seq2seq_source_loses_its_oldest_turns():
    tokenizer = tiny.tokenizer("t5")
    encoded = encode(tokenizer, *ROUNDS, family="seq2seq", max_length=length_of_one_question(tokenizer))
    sources = [tokenizer.decode(example.input_ids) for example in encoded.examples]
    assert sources == [f"User: question {n} Assistant:</s>" for n in range(6)]


def length_of_one_question(tokenizer):
    return len(tokenizer.encode("User: question 0 Assistant:"))
