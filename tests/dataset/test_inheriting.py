"""Training on from a run keeps its columns, its template and its labels, and says what changed."""

import json
import shlex
import shutil

import pytest
import transformers

import batchwright
from support.runs import rows, trained, write_lines


def texts(run, table, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(run)
    return [tokenizer.decode(ids) for ids in batchwright.prepare(run, table, **options)["input_ids"]]


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"q": "river", "a": "good"}, {}),
        ({"prompt": "river", "completion": "good"}, {}),
        ({"x": "river", "y": "good"}, {"input": "x", "target": "y"}),
    ],
)
def test_the_runs_template_is_kept(tiny_folder, capsys, row, options):
    assert texts(trained("causal", tiny_folder), [row], **options) == ["<s>what is river\nanswer: good</s>"]
    assert ("are those that" if "q" in row else "this run reads") in capsys.readouterr().err


def test_a_given_template_wins_and_is_said_to(tiny_folder, capsys):
    assert texts(trained("causal", tiny_folder), [{"q": "river", "a": "good"}], input="{q}? ") == ["<s>river? good</s>"]
    assert "replaces the template" in capsys.readouterr().err


def test_plain_rows_go_through_the_chat_template_of_a_run_on_chats(tiny_folder):
    (text,) = texts(trained("chat_lora", tiny_folder), [{"prompt": "river", "completion": "good"}])
    assert text == "<s>### User:\nriver\n\n### Assistant:\ngood</s>"


def test_an_adapters_labels_keep_their_ids_where_the_new_rows_have_only_some(tiny_folder):
    table = [row for row in rows("pair_lora") if row["label"] == "good"]
    assert set(batchwright.prepare(trained("pair_lora", tiny_folder), table)["labels"]) == {1}


def test_a_chat_adapter_that_another_trainer_saved_again_is_still_prompted_as_a_chat(
    tiny_folder, tmp_path, prompts_fed
):
    run = trained("chat_lora", tiny_folder)
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        shutil.copy(run / name, tmp_path)
    transformers.AutoTokenizer.from_pretrained(run).save_pretrained(tmp_path)
    assert prompts_fed(tmp_path, text="river") == prompts_fed(run, text="river")


def test_more_steps_for_a_finished_run_name_a_command_that_goes_on(run_cli, tiny_folder, tmp_path):
    data, run = write_lines(tmp_path / "a b.jsonl", rows("causal")), tmp_path / "run"
    arguments = "train", tiny_folder("llama"), data, "--input", "{q}: ", "--target", "a", "--output-dir", run
    assert run_cli(*arguments, "--epochs", 1, "--metric-rows", 0)[0] == 0
    code, _, said = run_cli(*arguments, "--epochs", 2, "--resume")
    assert code == 2 and "--overwrite" not in said
    assert run_cli(*shlex.split(said.rpartition("batchwright ")[2]), "--metric-rows", 0)[0] == 0
    first, second = (json.loads((folder / "batchwright.json").read_bytes()) for folder in (run, tmp_path / "run-2"))
    assert (second["recipe"]["columns"], second["metrics"]["steps"]) == (
        first["recipe"]["columns"],
        first["metrics"]["steps"],
    )


def test_an_empty_system_prompt_takes_the_runs_own_out_of_its_saved_template(tiny_folder, tmp_path):
    rows = [{"prompt": "which river", "completion": "the first"}]
    run = batchwright.train(tiny_folder("llama"), rows, output_dir=tmp_path, max_steps=1, system="be brief").output_dir
    shown = [batchwright.preview(run, rows, system=system).summary.example[0][1] for system in (None, "")]
    assert [text.count("be brief") for text in shown] == [1, 0]
