from importlib.util import find_spec
from pathlib import Path

import pytest

from batchwright import BatchwrightError
from batchwright.encoding.chat.template import ChatTemplate
from batchwright.exporting.turn_format import derive_format
from support.exporting import CHATML

CHAT = [("system", "S {{ x }}"), ("user", "one"), ("assistant", "two"), ("user", "three\nfour")]
MESSAGES = [{"role": role, "content": text} for role, text in CHAT]
EACH = "{%% for m in messages %%}%s{%% endfor %%}"


def template(source):
    return ChatTemplate(source, {"bos_token": "<s>", "eos_token": "</s>"})


def test_the_templates_of_trl_are_derived():
    if (trl := find_spec("trl")) is None:
        pytest.skip("needs TRL")
    files = [file for file in Path(trl.origin).parent.glob("chat_templates/*.jinja") if "training" not in file.name]
    assert len(files) > 50
    for file in sorted(files)[::6]:
        own = template(file.read_text(encoding="utf-8"))
        found = derive_format(own)
        for messages in (MESSAGES[1:2], MESSAGES[1:], *[MESSAGES] * (found.with_system != found.without_system)):
            assert found.render(messages) == own.render(messages, prompt=True), file.name


def test_a_system_prompt_may_stand_in_the_last_question():
    body = "{% if m.role != 'system' %}[{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}: "
    found = derive_format(template(EACH % (body + "{% endif %}{{ m.content }}]{% endif %}")))
    assert found.render(MESSAGES) == "[one][two][S {{ x }}: three\nfour]" and not found.notes


def test_trimming_is_followed_and_a_refused_system_prompt_is_named():
    assert derive_format(template(CHATML)).trimmed == {"system", "user", "assistant"}
    refusing = EACH % "{% if m.role == 'system' %}{{ raise_exception('no') }}{% endif %}<{{ m.content }}>"
    assert derive_format(template(refusing)).notes == (
        "The model's template takes no system prompt, so Ollama leaves one out.",
    )


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (EACH % "Round {{ loop.index }}: {{ m.content }}\n", "its words change"),
        (EACH % "{{ m.content | tojson }}", "its words change"),
        (EACH % "{{ m.content }} (again: {{ m.content }})", "once, and in order"),
        ("{% if messages[1] %}{{ raise_exception('one') }}{% endif %}{{ messages[0].content }}", "several turns"),
    ],
)
def test_a_template_that_is_more_than_fixed_words_is_refused(source, cause):
    with pytest.raises(BatchwrightError, match=f"No template for Ollama.*{cause}"):
        derive_format(template(source))
