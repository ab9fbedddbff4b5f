"""Every shared data file gives its rows, or a message that names the cause."""

import pytest

from batchwright.data.rows import BadRow
from batchwright.errors import BatchwrightError
from batchwright.tasks import describe, reader_for
from support.reading import brief, columns, examples, records, splits

PAIR = "input: prompt; target: completion"
ALPACA = "instruction: instruction; input: input; target: output"
OPENAI, SHAREGPT = "conversation: messages", "conversation: conversations"

# Path: task, columns, rows in each split.
READ = {
    "sql": ("generate", PAIR, 2000, 200),
    "geoquery": ("generate", PAIR, 598, 280),
    "xsum": ("generate", "input: document; target: summary", 850, 150),
    "cnn_dailymail": ("generate", "input: article; target: highlights", 699, 100),
    "classify/banking77": ("classify", "input: text; target: category", 10003, 3080),
    "classify/stsb": ("regress", "input: 1 and 2; target: 3", 5747, 1500),
    "classify/goemotions": ("multilabel", "input: 1; target: 2", 7580, 1407),
    "ner": ("tag", "input: 1; target: 2", 1704, 865),
    "chat": ("generate", OPENAI, 800, 150),
    "instruct": ("generate", ALPACA, 1000, 100),
    "instruct/alpaca_*": ("generate", ALPACA, 900, 99),
    "formats/openai_chat_toy.jsonl": ("generate", OPENAI, 5),
    "formats/openai_tool_calls.jsonl": ("generate", OPENAI + "; tools: tools", 10),
    "formats/openai_function_call_legacy.jsonl": ("generate", OPENAI + "; tools: functions", 10),
    "formats/openai_weight.jsonl": ("generate", OPENAI, 3),
    "formats/sharegpt_fastchat.json": ("generate", SHAREGPT, 100),
    "formats/llamafactory_alpaca_zh.json": ("generate", ALPACA, 50),
    "formats/alpaca_history_zh.json": ("generate", ALPACA.replace("target", "history: history; target"), 2),
    "formats/llamafactory_glaive_toolcall.json": ("generate", SHAREGPT + "; tools: tools", 30),
    "formats/llamafactory_v1_loss_weight.jsonl": ("generate", OPENAI, 30),
    "formats/axolotl_alpaca.json": ("generate", ALPACA, 2),
    "formats/torchtune_chat_tiny.json": ("generate", SHAREGPT, 1),
    "formats/ner_tokens_tags.json": ("tag", "input: words; target: ner", 10),
    "formats/mrpc_pairs.tsv": ("classify", "input: #1 String and #2 String; target: Quality", 6),
    "formats/no_header.tsv": ("multilabel", "input: 1; target: 2", 191),
    "formats/sms_spam_latin1.csv": ("classify", "input: v2; target: v1", 86),
    "formats/openai_preference.jsonl": (
        "prefer",
        "conversation: input.messages; rejected: non_preferred_output; target: preferred_output",
        12,
    ),
    "formats/llamafactory_dpo.json": ("prefer", "conversation: conversations; rejected: rejected; target: chosen", 10),
    "formats/torchtune_hh_rlhf_tiny.json": ("prefer", "conversation: chosen; rejected: rejected", 1),
    "formats/squad_nested.json": ("extract", "input: question and context; target: answers", 135),
    "preference/human": ("prefer", "input: prompt; rejected: rejected; target: chosen", 635, 120),
    "thumbs/chat": ("prefer", "conversation: messages; verdict: label", 250, 43),
    "retrieval": ("embed", "input: query; target: positive", 3315, 1000),
    "qa": ("extract", "input: question and context; target: answers", 1980, 1190),
    "formats/plain_text.txt": ("text", "text: text", 1),
}
REFUSED = {
    "formats/axolotl_sharegpt_missing_turns.json": "turn 2: the assistant's message is empty",
    "formats/translation_en_ro.json": "--input translation.en --target translation.ro",
    "geoquery/geography.sqlite": "SQLite database",
    "sql/databases": "holds no data files",
    "tokenizers/llama2": "a model or a tokenizer",
    "tokenizers/qwen2.5-0.5b": "a model or a tokenizer",
}


@pytest.mark.parametrize("name", READ)
def test_a_public_file_is_read_whole_with_no_options(shared, name):
    task, described, *counts = READ[name]
    path = shared / "data" / name
    meaning, both = columns(path, "causal" if task in ("generate", "prefer") else "encoder"), splits(path)
    assert (meaning.task, describe(meaning)) == (task, described)
    assert [len([reader_for(meaning).record(row) for row in part]) for part in (both.main, both.eval) if part] == counts


@pytest.mark.parametrize("name", REFUSED)
def test_a_public_file_that_cannot_be_read_as_it_is_says_why(shared, name):
    with pytest.raises((BatchwrightError, BadRow), match=REFUSED[name]):
        records(shared / "data" / name)


def test_no_public_format_is_left_out(shared):
    assert {f"formats/{path.name}" for path in (shared / "data/formats").iterdir()} <= {*READ, *REFUSED}


def test_the_awkward_public_files_give_their_values(shared):
    formats = shared / "data/formats"
    questions = records(formats / "squad_nested.json", records="data.paragraphs.qas")
    assert len(questions) == 135 and brief(questions[0])[1] == "308"
    assert len(examples(formats / "translation_en_ro.json", input="{translation.en}", target="{translation.ro}")) == 16
    assert examples(formats / "mrpc_pairs.tsv", "encoder")[0][1].startswith('" The foodservice')
    assert any("£" in text for text, _ in examples(formats / "sms_spam_latin1.csv", "encoder"))
    quoted = {labels for text, labels in examples(formats / "no_header.tsv", "encoder") if text.startswith('"But Aunt')}
    assert quoted == {("10", "27")}
