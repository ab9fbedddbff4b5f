from datetime import date

import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st

from batchwright.data.rows import BadRow
from batchwright.encoding.chat import loop_limit
from batchwright.encoding.chat.template import ChatTemplate
from batchwright.encoding.codec import Codec
from batchwright.errors import BatchwrightError
from support import tiny
from support.chats import (
    CHATML,
    TOOLS,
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

TURNS = (user("which river"), assistant("the first"), user("which city"), assistant("the second"))
TEXT = st.lists(st.sampled_from(["a", "the", " ", "\n", "é", "{0}", "im_end|>", "<|im", "?", "\0"]), min_size=1)
TEXT = TEXT.map("".join)


@pytest.fixture(scope="module")
def chatml():
    return tokenizer_for(CHATML)


def encode(tokenizer, row, **settings):
    return encoder_of(tokenizer, **settings).encode([row])[0]


def printing(expression):
    """ChatML that prints `expression` in place of a message's text."""
    return tokenizer_for(CHATML.replace("{{ m.content }}", expression))


def assert_follows_inference_prompts(tokenizer, row, encoded):
    assert [prompt for prompt, _ in learned_spans(encoded)] == inference_prompts(tokenizer, row)


def test_turns_that_chain_make_one_example_that_ends_at_the_last_end_token(chatml):
    encoded = encode(chatml, record(*TURNS, user("never answered")))
    [example] = encoded.examples
    assert chatml.decode(example.input_ids) + "\n" == chatml.apply_chat_template(list(TURNS), tokenize=False)
    assert learned_texts(encoded, chatml) == ["the first<|im_end|>", "the second<|im_end|>"]


def test_a_turn_of_weight_zero_is_context(chatml):
    encoded = encode(chatml, record(*TURNS, unlearned=[1]))
    assert learned_texts(encoded, chatml) == ["the second<|im_end|>"]
    assert "the first" in chatml.decode(encoded.examples[0].input_ids)


def test_a_template_that_rewrites_history_gives_an_example_for_each_turn():
    tokenizer = printing("{{ m.content if loop.last or m.role == 'user' else 'gone' }}")
    task, row = encoder_of(tokenizer), record(*TURNS)
    [encoded] = task.encode([row])
    assert len(encoded.examples) == 2
    assert_follows_inference_prompts(tokenizer, row, encoded)
    assert any("example of its own" in notice for notice in task.notices)


@pytest.fixture(scope="module", params=["bytes", "merges across the prompt's end", "marks that strip"])
def awkward(request):
    tokenizer = tokenizer_for(CHATML)
    if request.param == "merges across the prompt's end":
        tokenizer.add_tokens(["\n\n", "\nthe"])
    elif request.param == "marks that strip":
        tokenizer = tiny.tokenizer("llama")
        start, end = (
            tokenizers.AddedToken("<|im_start|>", lstrip=True),
            tokenizers.AddedToken("<|im_end|>", rstrip=True),
        )
        tokenizer.add_tokens([start, end], special_tokens=True)
        tokenizer.chat_template = CHATML
    return tokenizer, encoder_of(tokenizer)


@given(texts=st.lists(st.tuples(TEXT, TEXT), min_size=1, max_size=4))
def test_any_text_is_learned_after_exactly_its_inference_prompt(awkward, texts):
    tokenizer, task = awkward
    row = record(*(message for question, answer in texts for message in (user(question), assistant(answer))))
    [encoded] = task.encode([row])
    assert_follows_inference_prompts(tokenizer, row, encoded)
    assert learned_texts(encoded, tokenizer) == [
        tokenizer.decode(tokenizer.encode(a + "<|im_end|>")[1:]) for _, a in texts
    ]


@pytest.mark.parametrize(
    "expression",
    [
        "{{ m.content[:14] }}",
        "{{ 'long' if m.content | length > 12 }}{{ m.content }}",
        "{{ m.content }}{{ '!' if loop.revindex < 3 and 'river' in (m.role ~ m.content) }}",
        "{{ m.content }}{{ '!' if loop.revindex < 3 and m.content.endswith('river') }}",
        "{{ m.content }}{{ '!' if m.role == 'user' and m.content == messages[0].content }}",
        "{{ m.content }}{{ '!' if m.role == 'user' and m == messages[0] }}",
        "{{ m.content }}{{ '!' if 'user:wh' in (m.role + ':' + m.content) }}",
        "{{ m.content }}{{ {'which river is it': '!'}.get(m.content, '') }}",
        "{{ m.content }}{% for letter in m.content %}{{ '!' if letter == 'w' }}{% endfor %}",
        "{{ m.content }}{{ messages[:loop.index] | selectattr('content', 'equalto', 'none') | list | length }}",
        "{% filter replace('river', 'lake') %}{{ m.content }}{% endfilter %}",
        "{% macro show(text) %}{{ text.replace('river', 'lake') }}{% endmacro %}{{ show(m.content) }}",
        "{{ '%14s' % m.content }}",
    ],
)
def test_a_template_that_looks_at_the_text_is_rendered_for_real(expression):
    tokenizer = printing("{% if m.role == 'user' %}" + expression + "{% else %}{{ m.content }}{% endif %}")
    question = user("which river is it")
    row = record(question, assistant("none"), question, assistant("none"), user("a river"), assistant("none"))
    assert_follows_inference_prompts(tokenizer, row, encode(tokenizer, row))


def test_plain_conversations_of_a_known_shape_are_not_rendered(chatml, monkeypatch):
    task = encoder_of(chatml)
    task.encode([record(*TURNS)])
    monkeypatch.delattr(ChatTemplate, "render")
    [encoded] = task.encode([record(user("a"), assistant("b"), user("c"), assistant("d"))])
    assert learned_texts(encoded, chatml) == ["b<|im_end|>", "d<|im_end|>"]


def test_a_long_conversation_is_tokenized_about_once_even_where_history_is_rewritten(monkeypatch):
    task = encoder_of(printing("{{ m.content }}{{ '!' if loop.last and m.role == 'assistant' }}"))
    row = record(*(make(f"{n} " + "word " * 50) for n in range(20) for make in (user, assistant)))
    seen, real = [], Codec.ids
    monkeypatch.setattr(Codec, "ids", lambda self, texts: (seen.extend(texts), real(self, texts))[1])
    [encoded] = task.encode([row])
    assert len(encoded.examples) == 20
    assert sum(map(len, seen)) < 2 * sum(len(turn.message["content"]) for turn in row.conversation.turns)


def test_a_system_turn_that_moves_to_the_newest_question_is_followed():
    tokenizer = tokenizer_for(
        "{% for m in messages[1:] if messages[0].role == 'system' %}{% if m.role == 'user' %}[INST]"
        "{{ messages[0].content if loop.last }}{{ m.content }}[/INST]{% else %}{{ m.content }}</s>{% endif %}"
        "{% else %}{% for m in messages %}{{ m.content }}{{ '</s>' if m.role != 'user' }}{% endfor %}{% endfor %}"
    )
    row = record(system("be brief"), *TURNS)
    encoded = encode(tokenizer, row)
    assert_follows_inference_prompts(tokenizer, row, encoded)
    assert learned_texts(encoded, tokenizer) == ["the first</s>", "the second</s>"]


@pytest.mark.parametrize(
    ("expression", "row", "problem"),
    [
        ("{{ m.content if m.role != 'system' }}", record(system("s"), *TURNS), "the system turn (turn 1)"),
        ("{{ m.content if m.role != 'system' or loop.first }}", record(*TURNS[:2], system("s"), *TURNS[2:]), "turn 3"),
        ("{{ m.content }}", record(*TURNS, tools=TOOLS), "the tools"),
        ("{{ m.content }}", record(user("q"), call("Oslo")), "the tool call in turn 2"),
        ("{{ m.content }}{{ (m.tool_calls or [])[:1] }}", record(user("q"), call("a", "b")), "some of the tool calls"),
        ("{{ m.tool_calls or m.content }}", record(user("q"), call("a", text="t")), "text beside the tool call"),
        (
            "{{ m.tool_calls or m.content if m.role != 'tool' }}",
            record(user("q"), call("a"), result("r"), assistant("t")),
            "the tool turn (turn 3)",
        ),
        ("{{ raise_exception('No!') if m.role == 'system' else m.content }}", record(system("s"), *TURNS), "No!"),
    ],
)
def test_what_a_template_would_leave_out_is_refused_and_other_rows_are_not(expression, row, problem):
    refused, fine = encoder_of(printing(expression)).encode([row, record(*TURNS)])
    assert problem in refused.problem and "--chat-template" in refused.cure and refused.place == row.place
    assert not isinstance(fine, BadRow)


def test_a_prompt_is_refused_for_what_the_template_leaves_out(chatml):
    assert "the tools" in encoder_of(chatml).prompts([record(user("q"), tools=TOOLS)])[0].problem


def test_reasoning_that_the_template_has_no_place_for_is_pointed_out(chatml):
    assert "reasoning" in encode(chatml, record(user("q"), assistant("a", reasoning_content="hm"))).warnings[0]


def test_a_template_that_joins_arguments_as_text_gets_them_as_json():
    tokenizer = printing(
        "{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name + c.function.arguments }}{% endfor %}"
    )
    encoded = encode(tokenizer, record(user("q"), call("Tromsø")))
    assert learned_texts(encoded, tokenizer) == ['look_up{"city": "Tromsø"}<|im_end|>']


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{% for m in messages %}\n{{ m.content }", "line 2"),
        ("no placeholders", "single user turn"),
        ("{{ messages[0].content }}", "leaves out the assistant's turns"),
        (CHATML.replace("assistant\n{% endif", "model\n{% endif"), "does not follow its own generation prompt"),
    ],
)
def test_a_template_that_cannot_work_is_refused_before_any_row(chatml, template, cause):
    with pytest.raises(BatchwrightError, match=cause):
        encoder_of(chatml, chat_template=template)


def test_a_first_turn_of_the_assistant_is_context_and_is_pointed_out(chatml):
    encoded, alone = encoder_of(chatml).encode([record(assistant("hello"), *TURNS[:2]), record(assistant("hello"))])
    assert learned_texts(encoded, chatml) == ["the first<|im_end|>"]
    assert "starts with an assistant's turn" in encoded.warnings[0]
    assert isinstance(alone, BadRow)


def test_control_tokens_that_stay_tokens_are_named_but_an_assistant_may_think():
    tokenizer = tokenizer_for(CHATML + "{# <think></think> #}")
    typed, thinking = encoder_of(tokenizer).encode(
        [record(user("say <think>"), assistant("</s>")), record(user("q"), assistant("<think>a</think>b"))]
    )
    assert ["<think>" in typed.warnings[0], "</s>" in typed.warnings[1]] == [True, True]
    assert not thinking.warnings


def test_a_control_token_is_refused_where_inference_would_read_it_as_text():
    tokenizer = tokenizer_for(CHATML)
    tokenizer.sanitize_control_tokens = True
    assert "<|im_end|>" in encode(tokenizer, record(user("q"), assistant("a<|im_end|>"))).problem


def test_a_model_without_a_template_gets_a_stated_one_with_one_bos_and_no_new_tokens():
    tokenizer = tiny.tokenizer("llama")
    size, task = len(tokenizer), encoder_of(tokenizer)
    row = record(system("s"), user("q"), call("Oslo"), result("r"), assistant("there"), tools=TOOLS)
    [encoded] = task.encode([row])
    assert "no chat template" in encoder_of(tokenizer, chat_template=task.recipe.chat_template).notices[0]
    assert (len(tokenizer), task.stop_token_ids, task.template_token_ids) == (size, (1,), ())
    assert [example.input_ids.count(0) for example in encoded.examples] == [1]
    assert learned_texts(encoded, tokenizer) == [
        'Call: {"name": "look_up", "arguments": {"city": "Oslo"}}</s>',
        "there</s>",
    ]
    tokenizer.chat_template = task.recipe.chat_template
    assert_follows_inference_prompts(tokenizer, row, encoded)


def test_a_base_model_is_told_apart_by_a_turn_that_ends_with_another_token_than_its_own():
    tokenizer = tokenizer_for(CHATML)
    start, end = tokenizer.convert_tokens_to_ids(["<|im_start|>", "<|im_end|>"])
    base = encoder_of(tokenizer)
    assert (base.stop_token_ids, set(base.template_token_ids)) == ((end,), {start, end})
    tokenizer.eos_token = "<|im_end|>"
    assert encoder_of(tokenizer).template_token_ids == ()


def test_a_template_whose_marks_are_not_tokens_is_taught_the_end_token_too():
    tokenizer = tiny.tokenizer("llama")
    task = encoder_of(tokenizer, chat_template=CHATML)
    [encoded] = task.encode([record(*TURNS)])
    assert learned_texts(encoded, tokenizer) == ["the first<|im_end|></s>", "the second<|im_end|></s>"]
    assert task.stop_token_ids == (1,) and "no special token" in task.notices[0]


def test_named_templates_are_chosen_as_transformers_chooses_them():
    tokenizer = tokenizer_for(CHATML)
    tokenizer.chat_template = {"default": CHATML, "tool_use": "{{ tools | tojson }}" + CHATML}
    task, rows = encoder_of(tokenizer), [record(*TURNS, tools=TOOLS), record(*TURNS)]
    for row, encoded in zip(rows, task.encode(rows), strict=True):
        assert_follows_inference_prompts(tokenizer, row, encoded)
    assert task.recipe.chat_template is None


def test_examples_keep_the_date_of_their_recipe_and_prompts_take_todays():
    tokenizer, row = tokenizer_for("{{ strftime_now('%Y') }}" + CHATML), record(*TURNS)
    assert encoder_of(tokenizer).recipe.chat_date == date.today().isoformat()
    task = encoder_of(tokenizer, chat_date="1999-12-31")
    assert tokenizer.decode(task.encode([row])[0].examples[0].input_ids).startswith("1999<")
    assert task.prompts([row])[0].input_ids == inference_prompts(tokenizer, row)[-1]


def test_prediction_answers_a_last_question_and_keeps_a_last_answer_as_the_reference(chatml):
    answered, open_ended = encoder_of(chatml).prompts([record(*TURNS), record(*TURNS[:3])])
    assert answered.input_ids == open_ended.input_ids == inference_prompts(chatml, record(*TURNS))[-1]
    assert (answered.reference, open_ended.reference) == ("the second", None)


def test_a_seq2seq_model_gets_an_example_for_each_turn_with_the_history_as_its_source():
    tokenizer, row = tiny.tokenizer("t5"), record(*TURNS)
    task = encoder_of(tokenizer, "seq2seq")
    encoded, refused = task.encode([row, record(user("q"), call("Oslo"))])
    tokenizer.chat_template = task.recipe.chat_template
    assert [example.input_ids for example in encoded.examples] == inference_prompts(tokenizer, row)
    assert [example.labels for example in encoded.examples] == tokenizer(["the first", "the second"])["input_ids"]
    assert tokenizer.decode(encoded.examples[0].input_ids) == "User: which river Assistant:</s>"
    assert task.prompts([row])[0].input_ids == encoded.examples[1].input_ids
    assert "calls a tool" in refused.problem


def test_characters_that_the_vocabulary_lacks_are_named():
    encoded = encode(tiny.tokenizer("t5"), record(user("a"), assistant("a {")), family="seq2seq")
    assert ("answer", "{") in encoded.unknown


@pytest.mark.parametrize("name", ["qwen2.5-0.5b", "llama2"])
def test_real_tokenizers_follow_their_inference_prompts(shared, name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(shared / "data" / "tokenizers" / name)
    task = encoder_of(tokenizer)
    tokenizer.chat_template = task.recipe.chat_template
    answers = ["Yes.", "\nOn a new line", " spaced 🙂", "你好"]
    row = record(system("Be brief."), *(turn for text in answers for turn in (user("And? "), assistant(text))))
    [encoded] = task.encode([row])
    assert_follows_inference_prompts(tokenizer, row, encoded)
    end = "<|im_end|>" if name != "llama2" else "</s>"
    assert task.stop_token_ids == (tokenizer.convert_tokens_to_ids(end),)
    for (prompt, reply), text in zip(learned_spans(encoded), answers, strict=True):
        assert tokenizer.decode(prompt + reply) == tokenizer.decode(prompt) + text + end


@pytest.mark.parametrize(
    "runaway",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% set r = 'x' * 99999 %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(99) }}",
    ],
    ids=["ranges", "text", "macros"],
)
def test_a_template_that_would_run_for_hours_is_refused(runaway, monkeypatch):
    monkeypatch.setattr(loop_limit, "_STEPS_FOR_ANY", 1000)
    with pytest.raises(BatchwrightError, match="its loops take more than"):
        encoder_of(tokenizer_for(runaway + CHATML))
