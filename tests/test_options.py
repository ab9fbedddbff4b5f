from pathlib import Path

import pytest

import batchwright
from batchwright import BatchwrightError
from batchwright.options import DataOptions, OutputOptions, build, refuse_unknown


def test_values_are_taken_as_yaml_and_python_give_them():
    options = build(DataOptions, {"input": 1, "eval_fraction": "1e-1", "max_rows": 5.0, "chat_template": Path("t")})
    assert (options.input, options.eval_fraction, options.max_rows, options.chat_template) == (("1",), 0.1, 5, "t")


@pytest.mark.parametrize(
    ("name", "value", "cure"),
    [
        ("task", "summarise", "one of: generate"),
        ("max_rows", 2.5, "a whole number"),
        ("max_rows", True, "a whole number"),
        ("eval_fraction", 1, "less than 1"),
        ("eval_fraction", float("nan"), "a number"),
        ("as_chat", "no", "true or false"),
        ("target", {"text": None}, "quote a template"),
    ],
)
def test_a_wrong_value_is_refused_with_what_would_do(name, value, cure):
    with pytest.raises(BatchwrightError, match=cure):
        build(DataOptions, {name: value})


def test_a_misspelt_option_gets_the_nearest_name():
    with pytest.raises(BatchwrightError, match="Did you mean 'max_length'"):
        refuse_unknown({"max_len": 5}, [DataOptions])


ALIASES = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 9)
)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (ALIASES + "seed: *a8", "aliases written out"),
        ("seed: &a [*a]", "nested too deeply"),
        ("seed: " + "[" * 5000, "nested too deeply"),
        ("split: 2024-13-45", "not valid YAML"),
    ],
    ids=["aliases", "cycle", "depth", "date"],
)
def test_a_config_that_yaml_chokes_on_is_refused(run_cli, tmp_path, text, cause):
    (tmp_path / "run.yaml").write_text(text)
    code, _, said = run_cli("train", "model", "data", "--config", tmp_path / "run.yaml")
    assert code == 2 and cause in said


def test_a_path_with_a_null_character_is_refused():
    with pytest.raises(BatchwrightError, match="single quotes"):
        build(OutputOptions, {"output_dir": "runs\0a"})


def test_a_byte_that_is_not_utf_8_is_refused_in_text_and_kept_in_a_path():
    typed = b"caf\xe9".decode(errors="surrogateescape")
    for name in ("system", "input", "add_tokens"):
        with pytest.raises(BatchwrightError, match="text in UTF-8"):
            build(DataOptions, {name: typed})
    assert build(OutputOptions, {"output_dir": typed}).output_dir == typed


def test_a_path_may_start_at_the_home_folder():
    assert build(OutputOptions, {"output_dir": "~/run"}).output_dir == str(Path.home()) + "/run"


def test_a_config_file_alone_cannot_trust_a_models_code(model, data, tmp_path, out):
    (tmp_path / "run.yaml").write_text("trust_remote_code: true\nmax_steps: 1\nmetric_rows: 0\n")
    with pytest.raises(BatchwrightError, match="add --trust-remote-code"):
        batchwright.train(model("llama"), data("llama"), config=tmp_path / "run.yaml", output_dir=out)
    batchwright.train(
        model("llama"), data("llama"), config=tmp_path / "run.yaml", output_dir=out, trust_remote_code=True
    )
