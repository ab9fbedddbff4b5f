import io

import pytest

import batchwright
from batchwright.inference.generation import Generator
from support.runs import rows, trained


@pytest.fixture
def chat(run_cli, monkeypatch, capsys):
    def talk(model, lines, *options):
        monkeypatch.setattr(
            "sys.stdin", io.TextIOWrapper(io.BytesIO(lines if type(lines) is bytes else lines.encode()))
        )
        capsys.readouterr()
        return run_cli("chat", model, *options)

    return talk


@pytest.fixture
def prompts(monkeypatch):
    seen, stream = [], Generator.stream
    monkeypatch.setattr(Generator, "stream", lambda self, ids, *more: seen.append(ids) or stream(self, ids, *more))
    return seen


def turn(role, content):
    return {"role": role, "content": content}


@pytest.fixture(scope="module")
def with_system(tiny_folder, tmp_path_factory):
    data = [{"messages": [turn("system", "the state"), *row["messages"]]} for row in rows("chat_lora", 8)]
    folder = tmp_path_factory.mktemp("chat") / "run"
    options = {"max_steps": 30, "learning_rate": 1e-2, "metric_rows": 0, "max_length": 200}
    return batchwright.train(tiny_folder("llama"), data, output_dir=folder, **options).output_dir


def test_each_turn_sees_the_system_prompt_and_the_history_until_it_is_reset(chat, prompts, with_system):
    code, out, _ = chat(with_system, "\ufeffriver\r\n\ncity\n/reset\nriver\n", "--temperature", 0)
    first, second, third = out.splitlines()
    history = [turn("system", "the state"), turn("user", "river"), turn("assistant", first), turn("user", "city")]
    example = batchwright.prepare(with_system, [{"messages": [*history, turn("assistant", second)]}])[-1]
    assert code == 0 and first in ("good", "bad") and third == first and prompts[2] == prompts[0]
    assert example["input_ids"][: len(prompts[1])] == prompts[1] and example["labels"][len(prompts[1])] != -100


@pytest.mark.parametrize("name", ["causal", "seq2seq", "classify"])
def test_any_other_model_takes_each_line_as_predict_takes_a_text(chat, tiny_folder, name):
    run, texts = trained(name, tiny_folder), ["good river", "bad city card"]
    expected = [batchwright.predict(run, text=text)[0]["prediction"] for text in texts]
    assert chat(run, "\n".join(texts))[1].splitlines() == expected


def test_a_tab_parts_a_pair(chat, tiny_folder):
    run = trained("pair_lora", tiny_folder)
    code, out, said = chat(run, "river\tcity\nriver\n")
    assert out.splitlines() == [batchwright.predict(run, text=["river", "city"])[0]["prediction"]]
    assert code == 2 and "Line 2" in said and "with a tab between" in said


@pytest.mark.parametrize("name", ["chat_lora", "causal"])
def test_compare_lets_the_base_answer_the_same_prompt(chat, prompts, tiny_folder, name):
    run, short = trained(name, tiny_folder), ("--temperature", 0, "--max-target-length", 4)
    out = chat(run, "river", "--compare", *short)[1]
    same_prompt = ("--input", "what is {q}\nanswer: ", "--task", "generate") if name == "causal" else ("--as-chat",)
    tuned, base = chat(run, "river", *short)[1], chat(tiny_folder("llama"), "river", *short, *same_prompt)[1]
    assert out == f"tuned: {tuned}base:  {base}" and tuned != base and prompts[0] == prompts[1]


def test_a_conversation_is_sampled_by_its_seed(chat, tiny_folder):
    options = ("--as-chat", "--max-target-length", 8, "--seed")
    answers = [chat(tiny_folder("llama"), "river", *options, seed)[1] for seed in (1, 1, 2)]
    assert answers[0] == answers[1] != answers[2]


def test_the_answer_is_shown_while_it_is_written(chat, tiny_folder, monkeypatch, capsys):
    shown, stream = [], Generator.stream

    def watched(self, ids, most, on_token):
        return stream(self, ids, most, lambda token: (on_token(token), shown.append(capsys.readouterr().out)))

    monkeypatch.setattr(Generator, "stream", watched)
    chat(trained("causal", tiny_folder), "good river")
    assert len(list(filter(None, shown))) > 1 and "".join(shown).endswith(" card")


def test_a_history_that_no_longer_fits_is_cut_with_a_notice(chat, with_system):
    code, out, said = chat(with_system, "the river in the city\n" * 12, "--temperature", 0)
    assert code == 0 and len(out.splitlines()) == 12 and "cut to fit 200 tokens" in said


@pytest.mark.parametrize(
    ("name", "lines", "options", "cause"),
    [
        ("classify", "a", ["--compare"], "no trained head"),
        ("classify", "a", ["--temperature", 1], "nothing to sample"),
        ("causal", "a", ["--top-p", 90], "from 0 to 1"),
        ("causal", b"a\ncaf\xe9", [], "Line 2 is not UTF-8"),
    ],
)
def test_a_mistake_is_named(chat, tiny_folder, name, lines, options, cause):
    code, _, said = chat(trained(name, tiny_folder), lines, *options)
    assert code == 2 and cause in said
