import json

import pytest

from batchwright.data.rows import BadRow
from batchwright.errors import BatchwrightError
from support.reading import columns, examples, records


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def told(speaker, value):
    return {"from": speaker, "value": value}


def turns(row, **options):
    return [(turn.message, turn.learned) for turn in records([row], **options)[0].conversation.turns]


SYSTEM, HI, HELLO = said("system", "Be kind."), said("user", "Hi"), said("assistant", "Hello")
TOOL = {"name": "weather", "parameters": {"type": "object"}}
CALL = {"name": "weather", "arguments": {"city": "Oslo"}}
CALL_AS_TEXT = {"name": "weather", "arguments": '{"city": "Oslo"}'}


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [SYSTEM, HI, HELLO]},
        {"Messages": json.dumps([SYSTEM, HI, HELLO])},
        {"log": [said("developer", "Be kind."), said("User", "Hi"), said("assistant", "Hello", tool_calls=None)]},
        {
            "messages": [
                SYSTEM,
                HI,
                said("assistant", [{"type": "text", "text": "Hel"}, {"type": "text", "value": "lo"}]),
            ]
        },
        {"conversations": [told("system", "Be kind."), told("human", "Hi"), told("gpt", "Hello")]},
        {"conversations": [told("human", "Hi"), told("gpt", "Hello")], "system": "Be kind.", "tools": ""},
        {"instruction": "Hi", "input": "", "output": "Hello", "system": "Be kind.", "history": []},
        {"prompt": [SYSTEM, HI], "completion": [HELLO]},
        {"messages": [SYSTEM, HI], "response": "Hello"},
        {"system": "Be kind.", "prompt": "Hi", "completion": [HELLO]},
        {
            "systemInstruction": {"parts": [{"text": "Be kind."}]},
            "contents": [{"role": "user", "parts": [{"text": "Hi"}]}, {"role": "model", "parts": [{"text": "Hello"}]}],
        },
        {"system": [{"text": "Be kind."}], "messages": [HI, said("assistant", [{"text": "Hello"}])]},
        {"messages": [said("System", "Be kind."), said("User", "Hi"), said("Chatbot", "Hello")]},
        {"conversation": [{"system": "Be kind.", "input": "Hi", "output": "Hello"}]},
        {"prompt": SYSTEM | {"replies": [HI | {"replies": [said("assistant", "Go", rank=1), HELLO | {"rank": 0}]}]}},
    ],
)
def test_every_form_gives_the_same_conversation(row):
    assert turns(row) == [(SYSTEM, False), (HI, False), (HELLO, True)]


@pytest.mark.parametrize(
    "row",
    [
        {
            "messages": [
                HI,
                {"role": "assistant", "tool_calls": [{"function": CALL_AS_TEXT}]},
                said("tool", '{"c": 3}'),
            ],
            "tools": [{"type": "function", "function": TOOL}],
        },
        {
            "messages": [HI, said("assistant", None, function_call=CALL_AS_TEXT), said("function", {"c": 3})],
            "functions": [TOOL],
        },
        {
            "conversations": [
                told("human", "Hi"),
                told("function_call", json.dumps(CALL)),
                told("observation", '{"c": 3}'),
            ],
            "tools": json.dumps([TOOL]),
        },
        {
            "contents": [
                {"role": "user", "parts": [{"text": "Hi"}]},
                {"role": "model", "parts": [{"functionCall": {"name": "weather", "args": {"city": "Oslo"}}}]},
                {"role": "user", "parts": [{"functionResponse": {"name": "weather", "response": {"c": 3}}}]},
            ],
            "tools": [{"functionDeclarations": [TOOL]}],
        },
        {
            "messages": [
                HI,
                said("assistant", [{"toolUse": {"name": "weather", "input": {"city": "Oslo"}}}]),
                said("user", [{"toolResult": {"content": [{"text": '{"c": 3}'}]}}]),
            ],
            "toolConfig": {"tools": [{"toolSpec": {"name": "weather", "inputSchema": {"json": {"type": "object"}}}}]},
        },
    ],
)
def test_every_form_of_tool_call_gives_the_one_that_templates_take(row):
    calling = said("assistant", "", tool_calls=[{"type": "function", "function": CALL}])
    assert turns(row) == [(HI, False), (calling, True), (said("tool", '{"c": 3}', name="weather"), False)]
    assert records([row])[0].conversation.tools == [{"type": "function", "function": TOOL}]


def test_call_ids_and_reasoning_are_kept():
    calling = said(
        "assistant", "", reasoning_content="Hm", tool_calls=[{"id": "c1", "type": "function", "function": CALL}]
    )
    messages = [HI, calling, said("tool", "3", tool_call_id="c1", name="weather")]
    assert [message for message, _ in turns({"messages": messages})] == messages


def test_results_take_the_name_of_the_call_that_they_answer():
    calls = [{"id": name, "function": {"name": name}} for name in ("time", "date")]
    results = [said("tool", "May 1", tool_call_id="date"), said("tool", "9:00", tool_call_id="time")]
    found = turns({"messages": [HI, said("assistant", "", tool_calls=calls), *results]})
    assert [message["name"] for message, _ in found[2:]] == ["date", "time"]


@pytest.mark.parametrize("key", ["weight", "loss_weight"])
def test_a_turn_with_weight_zero_is_context(key):
    messages = [HI | {key: 0.0}, HELLO | {key: 0}, HI, HELLO | {key: 1}]
    assert turns({"messages": messages}) == [(HI, False), (HELLO, False), (HI, False), (HELLO, True)]


def test_only_the_completion_of_a_pair_is_learned():
    assert [learned for _, learned in turns({"prompt": [HI, HELLO, HI], "completion": [HELLO]})] == [0, 0, 0, 1]


def test_an_instruction_row_brings_its_input_and_history():
    row = {"instruction": "Add.", "input": "1, 2", "output": "3", "history": [["Hi", "Hello"]]}
    assert turns(row) == [
        (HI, False),
        (HELLO, True),
        (said("user", "Add.\n\n1, 2"), False),
        (said("assistant", "3"), True),
    ]
    assert examples([row], "seq2seq") == [("Add.\n\n1, 2", "3")]


def test_plain_rows_become_a_chat_only_when_asked():
    row = {"prompt": "Hi", "completion": "Hello"}
    assert not columns([row]).conversational
    assert turns(row, as_chat=True) == [(HI, False), (HELLO, True)]
    assert turns({"prompt": "Hi"}, as_chat=True, need_target=False) == [(HI, False)]


def test_tools_and_a_system_prompt_are_kept_however_late_they_first_appear():
    late = records(
        [{"messages": [HI, HELLO]}] * 600 + [{"messages": [HI, HELLO], "tools": [TOOL], "system": "Be kind."}]
    )
    assert late[-1].conversation.tools and late[-1].conversation.turns[0].message == SYSTEM


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ([HI, HELLO | {"weight": 0.5}], "turn 2: the weight is 0.5"),
        ([HI | {"weight": 1}, HELLO], "turn 1: a user turn has weight 1"),
        ([HI, HELLO | {"weight": 0}], "no assistant turn to learn"),
        ([HI], "no assistant turn to learn"),
        ([HI, said("assistant", " ")], "turn 2: the assistant's message is empty"),
        ([said("narrator", "x"), HELLO], "turn 1: the role 'narrator' is unknown"),
        ([HI, "Hello"], "turn 2: expected a message"),
        ([said("user", [{"type": "image_url"}]), HELLO], "a part of type 'image_url'"),
        ([HI, said("assistant", "", function_call={"name": "f", "arguments": "{oops"})], "not a JSON object"),
        ("Hi", "expected a list of messages"),
        ([], "missing or empty"),
    ],
)
def test_a_conversation_that_cannot_be_honoured_is_a_bad_row(messages, message):
    with pytest.raises(BadRow, match=f"row 2, column 'messages': .*{message}"):
        records([{"messages": [HI, HELLO]}, {"messages": messages}])


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Hi", "chosen": "Hello", "rejected": "Go"},
        {"prompt": [HI], "chosen": [HI, HELLO], "rejected": [HI, HELLO]},
        {"conversations": [told("human", "Hi")], "chosen": told("gpt", "Hello"), "rejected": told("gpt", "Go")},
        {"input": {"messages": [HI]}, "preferred_output": [HELLO], "non_preferred_output": [HELLO]},
    ],
)
def test_preference_data_is_ranked_unless_the_better_answer_is_named(row):
    assert columns([row]).task == "prefer"
    with pytest.raises(BatchwrightError, match="is preference data") as refusal:
        columns([row], task="generate")
    words = refusal.value.cure.partition("pass: ")[2].split()
    options = {flag[2:]: value for flag, value in zip(words[::2], words[1::2], strict=True)}
    assert turns(row, as_chat=True, **options) == [(HI, False), (HELLO, True)]


def test_answers_marked_wanted_or_unwanted_are_preference_data():
    (record,) = records([{"prompt": "Hi", "completion": "Go", "label": False}])
    assert record.liked is False


def test_one_message_a_row_is_not_taken_for_classes():
    with pytest.raises(BatchwrightError, match="one message in each row"):
        columns([HI, HELLO, HI, HELLO])


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [HI, said("assistant", "", function_call={"name": "f", "arguments": '{"a": "\\ud800"}'})]},
        {"messages": [HI, HELLO | {"reasoning_content": "\ud800"}]},
        {"messages": [HI, HELLO, said("tool", {"a": "\ud800"})]},
        {"messages": [HI, HELLO], "tools": [TOOL | {"description": "\ud800"}]},
    ],
)
def test_half_a_character_anywhere_in_a_conversation_is_a_bad_row(row):
    with pytest.raises(BadRow, match="half of a character"):
        records([row])
