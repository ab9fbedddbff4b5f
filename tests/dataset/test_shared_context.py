from functools import reduce
from pathlib import Path

import pytest

import batchwright
from batchwright.data.conversations import turn
from batchwright.data.records import Conversation, in_common
from support import training
from support.hub import mock_hub
from support.runs import rows

TOOLS = [{"type": "function", "function": {"name": "count", "description": "count rivers"}}]
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }} {{ tool.function.description }}\n{% endfor %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def conversation(system, tools=None):
    return Conversation((*([turn("system", system)] if system else []), turn("user", "hello")), tools)


@pytest.mark.parametrize(
    ("conversations", "expected"),
    [
        ([("a", TOOLS), ("a", TOOLS)], {"system": "a", "tools": TOOLS}),
        ([("a", TOOLS), ("b",), ("a", TOOLS)], {"system": None}),
        ([("a",), (None,), ("a",)], {}),
        ([(None,), ("a",)], {}),
    ],
)
def test_only_what_every_conversation_has_is_kept(conversations, expected):
    assert reduce(in_common, (conversation(*parts) for parts in conversations), None) == expected


@pytest.mark.parametrize("form", ["messages", "columns"])
def test_a_text_gets_the_preamble_of_training_which_is_never_uploaded(
    form, tiny_folder, tmp_path, prompts_fed, capsys, monkeypatch
):
    (tmp_path / "chat.jinja").write_text(TEMPLATE, encoding="utf-8")
    run, options = tmp_path / "run", {"chat_template": tmp_path / "chat.jinja"}
    if form == "messages":
        system = {"role": "system", "content": "confidential"}
        data = [{"messages": [system, *row["messages"]], "tools": TOOLS} for row in rows("chat_lora")]
        text, bare = data[0]["messages"][1]["content"], rows("chat_lora", 2)
    else:
        data = [row | {"system_prompt": "confidential", "tools": TOOLS} for row in rows("causal")]
        text, bare = data[0]["q"], rows("causal", 2)
        options |= {"input": "what is {q}", "target": "a", "as_chat": True}
    with mock_hub(monkeypatch) as hub:
        more = {"max_steps": 1, "metric_rows": 0, "push_to_hub": "me/model"}
        batchwright.train(tiny_folder("llama"), data, output_dir=run, **options, **more)
    assert b"confidential" not in b"".join(hub.files.values())
    assert b"<system prompt" in hub.files["README.md"] and b"`tools=`" in hub.files["README.md"]

    fed = prompts_fed(run, text=text)
    example = batchwright.prepare(tiny_folder("llama"), data, **options)[0]
    assert fed == [example["input_ids"][: example["labels"].count(-100)]]
    assert "have none" not in capsys.readouterr().err
    prompts_fed(run, bare)
    assert "had a system prompt, and 2 of these 2 have none" in capsys.readouterr().err

    (run / "batchwright.json").write_bytes(hub.files["batchwright.json"])
    prompts_fed(run, text=text)
    assert "had tools, and 1 of these 1 have none" in capsys.readouterr().err


def test_system_goes_to_rows_that_have_none_and_to_every_later_prompt(out, prompts_fed):
    def chat(*system):
        turns = [("system", text) for text in system] + [("user", "red cat"), ("assistant", "blue")]
        return {"messages": [{"role": role, "content": content} for role, content in turns]}

    folder = training.save_model(out.parent / "base", "llama")
    Path(folder, "chat_template.jinja").write_text(TEMPLATE)
    given = batchwright.prepare(folder, [chat(), chat("own")], system="Be brief.")
    assert given[:] == batchwright.prepare(folder, [chat("Be brief."), chat("own")])[:]
    pair = [{"question": "red cat", "answer": "blue"}]
    assert batchwright.prepare(folder, pair, system="Be brief.")[0] == given[0]
    training.train(folder, [chat(), chat("own")], out, system="Be brief.", max_steps=1)
    prompts = [
        *prompts_fed(out, text="red cat"),
        *prompts_fed(out, [chat()]),
        *prompts_fed(out, text="red cat", system="own"),
    ]
    assert [
        row["input_ids"][: len(prompt)] for row, prompt in zip(given.select([0, 0, 1]), prompts, strict=True)
    ] == prompts
    assert batchwright.prepare(out, pair)[0] == given[0]  # training on keeps it
