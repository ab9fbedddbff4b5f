"""No command loses a file of the user's."""

import shutil

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from support.runs import rows, trained, write_lines

SHORT = ("--max-steps", 1, "--metric-rows", 0)
NAMES = [
    "README.md", "report.html", "metrics.jsonl", "notes.txt", "page.html", "out.jsonl", "vocab.txt", "config.json",
    "model.safetensors", "tokenizer.json", "batchwright.json", "checkpoints/mine.txt", "logs/a.log", "README.old-1.md",
]  # fmt: skip


def contents(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


def commands(model, run, data, folder, file):
    return {
        "train": ("train", model, data, "--output-dir", folder, *SHORT),
        "export": ("export", run, "--output-dir", folder),
        "preview": ("preview", model, data, "--html", file),
        "predict": ("predict", run, data, "--output", file),
    }


@pytest.mark.parametrize("command", ["train", "export", "preview", "predict"])
@settings(max_examples=8, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(names=st.lists(st.sampled_from(NAMES), min_size=1, max_size=4, unique=True), overwrite=st.booleans())
def test_existing_files_are_found_unchanged(command, names, overwrite, run_cli, tiny_folder, tmp_path_factory):
    """With --overwrite, only a model's files or the very file that was named may go. A page may get another name."""
    folder = tmp_path_factory.mktemp("mine")
    data = write_lines(folder / "rows.jsonl", rows("classify"))
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(f"my {name}")
    before, target = contents(folder), folder / names[0]
    arguments = commands(tiny_folder("bert"), trained("classify", tiny_folder), data, folder, target)[command]
    code = run_cli(*arguments, *["--overwrite"] * overwrite)[0]
    after = contents(folder)
    assert code in (0, 2)
    if code == 2 or not overwrite:
        assert before.items() <= after.items()
    of_a_model = ("config.json", "model.safetensors", "tokenizer.json", "batchwright.json")
    # Beside a record, metrics.jsonl is that run's.
    of_a_model += ("metrics.jsonl",) if "batchwright.json" in names else ()
    may_go = [folder / name for name in of_a_model] if command in ("train", "export") else [target]
    assert [path for path, content in before.items() if path not in may_go and content not in after.values()] == []


@pytest.mark.parametrize("victim", ["data/train.jsonl", "model/model.safetensors", "model/config.json", "link.json"])
def test_no_input_is_replaced_even_with_overwrite(run_cli, tiny_folder, tmp_path, victim):
    model = shutil.copytree(trained("classify", tiny_folder), tmp_path / "model")
    (tmp_path / "link.json").hardlink_to(write_lines(tmp_path / "data" / "train.jsonl", rows("classify")))
    before = contents(tmp_path)
    for command in ("preview", "predict"):
        arguments = commands(model, model, tmp_path / "data", None, tmp_path / victim)[command]
        assert run_cli(*arguments, "--overwrite")[0] == 2
    assert contents(tmp_path) == before


def test_a_preview_replaces_an_earlier_one_unless_it_was_edited(run_cli, tiny_folder, tmp_path):
    page = tmp_path / "page.html"
    arguments = "preview", tiny_folder("bert"), write_lines(tmp_path / "a.jsonl", rows("classify")), "--html", page
    assert [run_cli(*arguments)[0] for _ in range(2)] == [0, 0]
    page.write_text(page.read_text(encoding="utf-8").replace("Rows", "My rows"), encoding="utf-8")
    code, _, said = run_cli(*arguments)
    assert code == 2 and "--overwrite" in said and "My rows" in page.read_text(encoding="utf-8")


def test_training_again_keeps_an_edited_card_and_only_that(run_cli, tiny_folder, tmp_path):
    run = shutil.copytree(trained("classify", tiny_folder), tmp_path / "run")
    edited = (run / "README.md").read_text(encoding="utf-8") + "My own words.\n"
    (run / "README.md").write_text(edited, encoding="utf-8")
    data = write_lines(tmp_path / "a.jsonl", rows("classify"))
    assert run_cli("train", tiny_folder("bert"), data, "--output-dir", run, "--overwrite", *SHORT)[0] == 0
    assert {path.name: path.read_text(encoding="utf-8") for path in run.glob("*.old-*")} == {"README.old-1.md": edited}


def test_data_that_has_the_name_of_a_runs_file_is_refused(run_cli, tiny_folder, tmp_path):
    data = write_lines(tmp_path / "metrics.jsonl", rows("classify"))
    before = contents(tmp_path)
    code, _, said = run_cli("train", tiny_folder("bert"), data, "--output-dir", tmp_path, "--overwrite", *SHORT)
    assert code == 2 and "is an input" in said and contents(tmp_path) == before


def test_a_run_in_its_datas_folder_can_be_resumed_and_repeated(run_cli, tiny_folder, tmp_path):
    write_lines(tmp_path / "rows.jsonl", rows("classify"))
    arguments = "train", tiny_folder("bert"), tmp_path, "--output-dir", tmp_path, "--save-every", 1, *SHORT
    assert [run_cli(*arguments, *more)[0] for more in ((), ("--resume",), ("--overwrite",))] == [0, 0, 0]


def test_an_adapter_never_takes_the_place_of_its_base(run_cli, tiny_folder, tmp_path):
    base, data = (
        shutil.copytree(tiny_folder("llama"), tmp_path / "base"),
        write_lines(tmp_path / "r.jsonl", rows("causal")),
    )
    options, before = ("--task", "generate", "--overwrite", *SHORT, "--output-dir"), contents(base)
    assert run_cli("train", base, data, "--lora", 2, *options, tmp_path / "adapter")[0] == 0
    assert run_cli("train", tmp_path / "adapter", data, *options, base)[0] == 2
    assert run_cli("train", base, data, "--lora", 2, *options, base)[0] == 2
    assert contents(base) == before


@pytest.mark.parametrize("name", ["classify", "regress", "causal"])
def test_a_persons_own_predictions_are_not_taken_for_ours(run_cli, tiny_folder, tmp_path, name):
    run, file = trained(name, tiny_folder), write_lines(tmp_path / "own.jsonl", [{"id": 1, "prediction": "mine"}])
    command = ("predict", run, run.parent / "data", "--output", file)
    assert [run_cli(*command, *more)[0] for more in ([], ["--overwrite"], [])] == [2, 0, 0]


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_corrections_in_a_file_of_predictions_stay(run_cli, tiny_folder, tmp_path, suffix):
    run = trained("classify", tiny_folder)
    file = tmp_path / f"predictions.{suffix}"
    command = ("predict", run, run.parent / "data", "--output", file)
    assert [run_cli(*command)[0] for _ in range(2)] == [0, 0]
    corrected = file.read_bytes().replace(b"good", b"fine", 1)
    file.write_bytes(corrected)
    code, _, said = run_cli(*command)
    assert code == 2 and "--overwrite" in said and file.read_bytes() == corrected


def test_a_persons_own_numbers_are_not_taken_for_a_regression(run_cli, tiny_folder, tmp_path):
    run = trained("regress", tiny_folder)
    (tmp_path / "own.csv").write_text("id,prediction\n1,0.5\n2,0.25\n")
    assert run_cli("predict", run, run.parent / "data", "--output", tmp_path / "own.csv")[0] == 2


def test_a_tilde_is_the_home_folder_in_every_path(run_cli, tiny_folder, tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    monkeypatch.chdir(tmp_path)
    shutil.copytree(trained("classify", tiny_folder), tmp_path / "run")
    data = write_lines(tmp_path / "d.jsonl", rows("classify"))
    before = data.read_bytes()
    for output in (data, "~/d.jsonl", "~/run/config.json"):
        code, _, said = run_cli("predict", "~/run", "~/d.jsonl", "--output", output, "--overwrite")
        assert code == 2 and "is also an input" in said
    assert run_cli("predict", "~/run", "~/d*.jsonl", "--output", "~/out/p.jsonl")[0] == 0
    assert run_cli("preview", "~/run", "~/d.jsonl", "--html", "~/out/p.html")[0] == 0
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"p.jsonl", "p.html"}
    assert data.read_bytes() == before and not (tmp_path / "~").exists()
