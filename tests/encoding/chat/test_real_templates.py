"""Every original template in TRL's wheel, against `apply_chat_template` and against TRL's patched twin."""

import re
from fnmatch import fnmatch
from pathlib import Path

import pytest

from batchwright.data.rows import BadRow
from support import chats
from support.chats import TOOLS, assistant, call, record, result, system, user

TEMPLATES = chats.trl_templates()
pytestmark = pytest.mark.skipif(not TEMPLATES, reason="needs TRL's chat templates")

TURNS = (user("which river?"), assistant("the {first}"), user("and city?"), assistant("the second"))
THOUGHT = "<think>\nlet me see\n</think>\n\n"
TYPED_PARTS = ("idefics*", "llava_next", "smolvlm")
NO_PLAIN_ANSWER = ("olmo3_think*",)
NO_SYSTEM = ("gemma", "mistral_v3")
NO_REASONING = (*("gemma4_v[6-9]", "gemma4_v10", "qwen3_5_nothink", "deepseekv3_v[56]", "laguna", "laguna_v2"),)
NO_TOOLS = (
    *("cohere*", "deepseek_r1*", "deepseekv3*", "gemma", "gemma3", "idefics*", "lfm2", "lfm2_v3", "llama3"),
    *("llama3_1_v2", "llava_next", "mistral", "mistral_v[23]", "olmo3_think*", "phi*", "qwen2", "qwen2_base"),
    *("qwen2_5_vl", "smol*"),
)
# Twins that learn other text than we do: (ours, theirs) for the answer "A". In each, ours follows the original.
TWIN_DIFFERENCES = {
    "deepseek_r1_distill": ("</think>A<｜end▁of▁sentence｜>", "A<｜end▁of▁sentence｜>"),
    "deepseekv3": ("</think>A<｜end▁of▁sentence｜>", "A<｜end▁of▁sentence｜>"),
    "nemotron_3_[5u]*": ("</think>A<|im_end|>", "<think></think>A<|im_end|>"),
    "nemotron_3_[ns]*": ("</think>\nA<|im_end|>", "<think></think>A<|im_end|>"),
    "olmo3_instruct*": ("A</s>", "A<|im_end|>"),
    "phi3*": ("A<|end|>", "A<|end|>\n</s>"),
    "phi4_mini*": ("A<|end|>", "A<|end|></s>"),
}


def among(name, patterns):
    return any(fnmatch(name, pattern) for pattern in patterns)


def twin_of(name):
    return TEMPLATES[name].with_name(f"{name}_training.jinja")


class Subject:
    def __init__(self, name):
        self.name = name
        self.tokenizer = chats.tokenizer_for(TEMPLATES[name].read_text(encoding="utf-8"))
        self.task = chats.encoder_of(self.tokenizer)

    def as_given(self, message):
        """As a caller of transformers would have to write it."""
        if among(self.name, TYPED_PARTS):
            return message | {"content": [{"type": "text", "text": message["content"]}]}
        return message

    def learned(self, row):
        """The learned texts, each checked to follow its prompt and to end with a stop token."""
        [encoded] = self.task.encode([row])
        if isinstance(encoded, BadRow):
            return encoded
        given = record(*(self.as_given(turn.message) for turn in row.conversation.turns), tools=row.conversation.tools)
        spans = chats.learned_spans(encoded)
        assert [prompt for prompt, _ in spans] == chats.inference_prompts(self.tokenizer, given)
        assert all(reply[-1] in self.task.stop_token_ids for _, reply in spans)
        assert not any(set(reply[:-1]) & set(self.task.stop_token_ids) for _, reply in spans)
        assert self.task.prompts([row])[0].input_ids == spans[-1][0]
        return chats.learned_texts(encoded, self.tokenizer)


@pytest.fixture(scope="module", params=TEMPLATES)
def subject(request):
    return Subject(request.param)


def test_only_the_answers_are_learned_each_after_its_inference_prompt(subject):
    learned = subject.learned(record(*TURNS))
    if among(subject.name, NO_PLAIN_ANSWER):
        assert "opens <think>" in learned.problem
        return
    assert "the {first}" in learned[0] and "the second" in learned[1]
    assert not any(question in text for question in ("which river", "and city") for text in learned)


def test_a_system_turn_is_kept_or_refused(subject):
    learned = subject.learned(record(system("be brief"), *TURNS))
    assert isinstance(learned, BadRow) == among(subject.name, NO_SYSTEM + NO_PLAIN_ANSWER)


def test_reasoning_in_an_answer_is_learned_once_or_refused(subject):
    learned = subject.learned(record(TURNS[0], assistant(THOUGHT + "one"), TURNS[2], assistant(THOUGHT + "two")))
    assert isinstance(learned, BadRow) == among(subject.name, NO_REASONING)
    if not isinstance(learned, BadRow):
        assert [(text.count("let me see"), text.count("</think>")) for text in learned] == [(1, 1), (1, 1)]


def test_a_tool_call_is_learned_and_its_result_is_not_or_the_row_is_refused(subject):
    learned = subject.learned(record(user("where?"), call("Oslo"), result("north"), assistant("there"), tools=TOOLS))
    if among(subject.name, NO_TOOLS):
        assert "leaves out the tool" in learned.problem
        return
    assert "look_up" in learned[0] and "Oslo" in learned[0] and "there" in learned[1]
    assert "north" not in "".join(learned)


@pytest.mark.parametrize("text", ["plain", " edged\n", "a</think>b", "<tool_response>x</tool_response>", "{0} %s"])
def test_filling_in_a_shape_gives_what_rendering_gives(subject, text):
    turns = (user(text), assistant("one"), user(text), assistant(text))
    # A field that no template reads keeps a conversation from being filled in.
    filled, rendered = subject.task.encode([record(*turns), record(turns[0] | {"unread": 1}, *turns[1:])])
    assert str(filled) == str(rendered) if isinstance(filled, BadRow) else filled.examples == rendered.examples


def test_the_patched_twin_marks_the_same_text(subject):
    if not twin_of(subject.name).exists() or among(subject.name, NO_PLAIN_ANSWER):
        pytest.skip("no twin to compare with")
    messages = [user("Q"), assistant("A")]
    twin = subject.tokenizer.apply_chat_template(
        list(map(subject.as_given, messages)),
        chat_template=twin_of(subject.name).read_text(encoding="utf-8"),
        return_assistant_tokens_mask=True,
    )
    marked = [token for token, mask in zip(twin["input_ids"], twin["assistant_masks"], strict=True) if mask]
    ours, theirs = subject.learned(record(*messages))[0].strip(), subject.tokenizer.decode(marked).strip()
    known = next((texts for pattern, texts in TWIN_DIFFERENCES.items() if fnmatch(subject.name, pattern)), None)
    assert (ours, theirs) == (known or (theirs, theirs))


def test_the_manual_gives_these_counts():
    manual = (Path(__file__).parents[3] / "docs" / "chats.md").read_text(encoding="utf-8")
    refusing = (NO_PLAIN_ANSWER, NO_SYSTEM + NO_PLAIN_ANSWER, NO_REASONING, NO_TOOLS)
    passing = [sum(not among(name, patterns) for name in TEMPLATES) for patterns in refusing]
    compared = [name for name in TEMPLATES if twin_of(name).exists() and not among(name, NO_PLAIN_ANSWER)]
    agreeing = sum(not among(name, TWIN_DIFFERENCES) for name in compared)
    expected = [*((count, len(TEMPLATES)) for count in passing), (agreeing, len(compared))]
    assert [(int(a), int(b)) for a, b in re.findall(r"\*\*(\d+) of (\d+)\*\*", manual)] == expected
