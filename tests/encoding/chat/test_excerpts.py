"""A long conversation is rendered in excerpts where the template allows, and gives the same tokens either way."""

import random
from pathlib import Path

import pytest

from batchwright.encoding.chat import excerpts
from batchwright.encoding.chat.locality import reach_of
from batchwright.encoding.chat.template import ChatTemplate
from support import chats, tiny
from support.chats import TOOLS, assistant, call, record, result, system, user

TEMPLATES = chats.trl_templates()
needs_trl = pytest.mark.skipif(not TEMPLATES, reason="needs TRL's chat templates")


def long_chat(turns):
    rng, messages = random.Random(0), [system("be brief")]
    while len(messages) < turns:
        used = [call("Oslo"), result("north")] * rng.randrange(3)
        messages += [user(f"question {len(messages)}"), *used, assistant(f"answer {len(messages)}")]
    unlearned = rng.sample(range(turns), turns // 8)
    return record(*messages, tools=TOOLS, unlearned=unlearned)


def encoded_both_ways(monkeypatch, tokenizer, row):
    [in_excerpts] = chats.encoder_of(tokenizer).encode([row])
    monkeypatch.setattr(excerpts, "reach_of", lambda _: None)
    return in_excerpts, chats.encoder_of(tokenizer).encode([row])[0]


@pytest.mark.parametrize("max_length", [None, 2048])
def test_the_messages_rendered_grow_in_line_with_the_turns(monkeypatch, max_length):
    def rendered(turns):
        task = chats.encoder_of(tiny.tokenizer("llama"), max_length=max_length)
        counts.clear()
        assert task.encode([long_chat(turns)])[0].examples
        return sum(counts)

    counts, render = [], ChatTemplate.render
    monkeypatch.setattr(ChatTemplate, "render", lambda t, m, *a, **k: counts.append(len(m)) or render(t, m, *a, **k))
    assert rendered(400) < 2.3 * rendered(200)


@needs_trl
@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_coder", "llama3_1"])
def test_excerpts_of_a_real_template_give_the_tokens_of_whole_renderings(monkeypatch, name):
    tokenizer, row = chats.tokenizer_for(TEMPLATES[name].read_text(encoding="utf-8")), long_chat(60)
    assert reach_of(ChatTemplate(tokenizer.chat_template, tokenizer.special_tokens_map))
    in_excerpts, whole = encoded_both_ways(monkeypatch, tokenizer, row)
    assert in_excerpts == whole
    assert [prompt for prompt, _ in chats.learned_spans(whole)] == chats.inference_prompts(tokenizer, row)


def template(before="", each="", after="", loop="for m in messages"):
    turn = f"<|im_start|>{{{{ m.role }}}} {each}{{{{ m.content }}}}{{{{ m.tool_calls or '' }}}}<|im_end|>"
    prompt = f"{{% if add_generation_prompt %}}<|im_start|>assistant {after}{{% endif %}}"
    return f"{{{{ tools }}}}{before}{{% {loop} %}}{turn}{{% endfor %}}{prompt}"


def for_others(expression):
    return "{% if m.role != 'assistant' %}" + expression + "{% endif %}"


COUNTER = "{% set ns = namespace(n=0) %}"
LOCAL = [
    template(each=for_others("{{ loop.index0 % 2 }}{{ loop.index0 == 5 }}")),
    template(each=for_others("{{ messages[loop.index0 - 3].content if loop.index0 > 3 }}")),
    template(each=for_others("{{ messages[3].role if messages | length > 3 and loop.index > 4 }}")),
    template(each=for_others("{{ 'rewritten' if loop.last and m.content == 'north' and add_generation_prompt }}")),
    template(each=for_others(COUNTER + "{% set ns.n = ns.n + 1 %}{{ ns.n }}")),
    template(each="{{ raise_exception('no') if m.role == 'tool' and not loop.previtem.tool_calls }}"),
    template(each="{{ raise_exception('late') if m.content[-2:] in ('41', '42', '43', '44', '45', '46') }}"),
]
NOT_LOCAL = [
    template(each=for_others("{{ loop.index }}")),
    template(each=for_others("{{ loop.index0 % 3 }}")),
    template(each=for_others("{{ loop.revindex > 20 }}")),
    template(each=for_others("{{ loop.cycle(1, 2, 3) }}")),
    template(each=for_others("{% for k in range(loop.index0) %}.{% endfor %}")),
    template(each=for_others("{{ messages[loop.index0 // 2].role }}")),
    template(each=for_others("{{ messages[-1].role }}")),
    template(each=for_others("{{ add_generation_prompt }}")),
    template(each=for_others("{% for k in [1] %}{{ loop.last and add_generation_prompt }}{% endfor %}")),
    template(each="{% if m.content == 'stop' %}{% break %}{% endif %}"),
    template(before=COUNTER, each="{% set ns.n = ns.n + 1 %}"),
    template(before=COUNTER + "{% macro up() %}{% set ns.n = ns.n + 1 %}{% endmacro %}", each="{{ up() }}"),
    template(before="{% set next = cycler(1, 2, 3) %}", each="{{ next.next() }}"),
    template(before="{% set all = messages %}{% set n = all | length %}"),
    template(before="{% set last = messages[-1] %}"),
    template(before="{% for m in messages %}{{ m.role }}{% endfor %}"),
    template(after="{{ messages | selectattr('tool_calls') | list | length }}"),
    template(loop="for m in messages if m.content"),
    template(loop="for m in messages[-30:]"),
    "{% filter truncate(900) %}" + template() + "{% endfilter %}",
]


@pytest.mark.parametrize("source", LOCAL, ids=range(len(LOCAL)))
def test_a_template_that_looks_only_nearby_gives_the_same_tokens_or_refusal(monkeypatch, source):
    assert reach_of(ChatTemplate(source, {}))
    in_excerpts, whole = encoded_both_ways(monkeypatch, chats.tokenizer_for(source), long_chat(60))
    assert "late" in source or whole.examples
    assert str(in_excerpts) == str(whole)


@pytest.mark.parametrize("source", NOT_LOCAL, ids=range(len(NOT_LOCAL)))
def test_a_template_that_may_look_far_is_rendered_whole(source):
    assert reach_of(ChatTemplate(source, {})) is None


@needs_trl
def test_the_manual_gives_the_count_of_templates_that_allow_excerpts():
    manual = (Path(__file__).parents[3] / "docs" / "chats.md").read_text(encoding="utf-8")
    tokens = {"bos_token": "<s>", "eos_token": "</s>"}
    count = sum(bool(reach_of(ChatTemplate(path.read_text(encoding="utf-8"), tokens))) for path in TEMPLATES.values())
    assert f"{count} of the {len(TEMPLATES)} tested templates" in manual
