import functools

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from batchwright.encoding.codec import Codec
from batchwright.encoding.encoder import Unknown
from batchwright.model.files.source import ModelSource
from support.encoding import decode, encode, encoder_of, prepared, record, sides, source_of, texts

SMOL = "HuggingFaceTB/SmolLM2-135M"
from_hub = functools.cache(ModelSource.open)


@pytest.fixture(
    scope="module",
    params=[
        "llama2",
        "qwen2.5-0.5b",
        *(pytest.param(n, marks=pytest.mark.hub) for n in (SMOL, "openai-community/gpt2")),
    ],
)
def causal(request):
    if "/" in request.param:
        return from_hub(request.param)
    folder = request.getfixturevalue("shared") / "data" / "tokenizers" / request.param
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return source_of(transformers.LlamaConfig(vocab_size=len(tokenizer)), tokenizer)


def test_sequences_decode_to_their_text(causal):
    tasks = {newline: encoder_of(causal, "generate", newline=newline) for newline in ("prompt", "answer")}

    @given(prompt=texts.map("Q".__add__), answer=texts)
    def check(prompt, answer):
        row = record(prompt, answer=answer)
        task = tasks[tasks["prompt"].settled([row]).newline]
        (example,) = task.encode([row])[0].examples
        between = "" if prompt[-1].isspace() or answer[0].isspace() else "\n"
        assert decode(causal, example.input_ids, skip_special_tokens=True) == prompt + between + answer
        assert sides(example)[0] == task.prompts([record(prompt)])[0].input_ids

    check()


def test_ordinary_rows_get_the_tokens_of_their_whole_text(causal):
    task, tokenizer = encoder_of(causal, "generate"), causal.tokenizer
    for prompt, answer in [("Summary: ", "The end."), ("Sum: ", "42"), ("Query:\n", "SELECT 1;"), ("Q: ", "漢字")]:
        (example,) = encode(task, prompt, answer=answer).examples
        assert example.input_ids == [*tokenizer(prompt + answer).input_ids, tokenizer.eos_token_id]


def test_any_text_gives_the_tokenizers_own_ids(causal):
    codec, tokenizer = Codec(causal.tokenizer), causal.tokenizer
    odd = st.sampled_from([" ", " ", tokenizer.eos_token, "▁", "\xa0", "\u0301", "\x1c", "\x85", "\u2003", "'", "."])

    @settings(max_examples=100)
    @given(text=st.lists(texts | odd | st.text(max_size=3)).map("".join))
    def check(text):
        assert codec.ids([text]) == [tokenizer(text, add_special_tokens=False).input_ids]

    check()


@pytest.mark.hub
def test_a_byte_that_the_vocabulary_lacks_is_reported():
    assert encode(encoder_of(from_hub(SMOL), "generate"), "a\x04é ", answer="b").unknown == [Unknown("input", "\x04")]


@pytest.mark.hub
def test_t5_is_said_to_lose_characters_in_87_sql_answers(shared):
    data = shared / "data" / "sql" / "train.jsonl"
    summary = prepared(from_hub("google-t5/t5-small"), data, hold_out=False).summary
    assert summary.train.unknown["answer"].rows == 87 and "<" in summary.train.unknown["answer"].characters
    assert summary.train.longest == 1024


@pytest.mark.hub
@pytest.mark.parametrize("name", ["google-bert/bert-base-uncased", "FacebookAI/roberta-base"])
def test_pairs_and_words_get_the_tokenizers_own_ids(name):
    info = from_hub(name)
    (pair,) = encode(encoder_of(info, "regress"), "Is it raining?", "It pours.", number=1).examples
    expected = info.tokenizer("Is it raining?", "It pours.")
    assert (pair.input_ids, pair.token_type_ids) == (expected.input_ids, expected.get("token_type_ids"))
    words = ("Zanzibar", "isn't", "far")
    (tagged,) = encode(encoder_of(info, "tag", labels=("O",)), words=words, labels=("O",) * 3).examples
    assert tagged.input_ids == info.tokenizer(" " + " ".join(words)).input_ids
    assert tagged.labels.count(0) == 3
