"""What `export` refuses, and what it says when a runtime is absent or fails. Scripts stand in for llama.cpp here."""

import os

import pytest

import batchwright
from batchwright import BatchwrightError
from batchwright.exporting import to_gguf
from support import architectures, tiny
from support.runs import trained

pytest.importorskip("gguf")

CONVERTER = "import sys; open(sys.argv[sys.argv.index('--outfile') + 1], 'w').write('weights')"


@pytest.fixture
def tools(tmp_path, monkeypatch):
    """The only folder on PATH, with a converter and nothing else."""
    (folder := tmp_path / "tools").mkdir()
    (folder / "convert_hf_to_gguf.py").write_text(CONVERTER, encoding="utf-8")
    monkeypatch.setenv("PATH", str(folder))
    return folder


def add_program(folder, name, script):
    if os.name == "nt":
        pytest.skip("needs a POSIX shell")
    (folder / name).write_text(f"#!/bin/sh\n{script}\n", encoding="utf-8")
    (folder / name).chmod(0o755)


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("classify", {"format": "gguf"}, "for causal models.*\nUse --format onnx"),
        ("seq2seq", {"format": "ollama"}, "for causal models.*\nUse --format hf"),
        ("causal", {"format": "onnx"}, "writes text"),
        ("causal", {"quantize": "Q8_0"}, "--quantize does not apply to --format hf"),
        ("causal", {"format": "gguf", "push_to_hub": "me/model"}, "hf upload"),
        ("causal", {"format": "gguf", "llama_cpp": "nowhere"}, "nowhere is not a folder"),
        ("causal", {"format": "gguf", "quantize": "Q8_0"}, "needs llama.cpp's llama-quantize.*\nInstall"),
        ("classify", {"format": "onnx", "quantize": "Q8_0"}, "Give int8"),
        ("classify", {"format": "onnx", "precision": "bf16"}, "written in fp32"),
    ],
)
def test_what_cannot_work_is_refused(name, options, cause, tiny_folder, tools, out):
    with pytest.raises(BatchwrightError, match=cause):
        batchwright.export(trained(name, tiny_folder), out, **options)
    assert not out.exists()


def test_the_converter_is_found_by_the_option_or_its_installation_is_shown(tiny_folder, tools, out, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(BatchwrightError, match=r"convert_hf_to_gguf.py, which was not found.\nInstall"):
        batchwright.export(trained("causal", tiny_folder), out, format="gguf")
    assert not batchwright.export(trained("causal", tiny_folder), out, format="gguf", llama_cpp=tools).verified
    assert (out / "model.gguf").read_bytes() == b"weights"


def test_an_unknown_quantization_is_refused_with_the_known_ones(tiny_folder, tools, out):
    add_program(tools, "llama-quantize", "printf 'usage:\\n   7  or  Q8_0 :\\n'")
    with pytest.raises(BatchwrightError, match=r"cannot be 'Q9'.\nGive one of: Q8_0\."):
        batchwright.export(trained("causal", tiny_folder), out, format="gguf", quantize="Q9")


def test_a_type_that_needs_an_importance_matrix_is_refused_before_converting(tiny_folder, tools, out):
    add_program(tools, "llama-quantize", "printf 'usage:\\n   7  or  Q8_0 :\\n  19  or  IQ2_XXS :\\n'")
    with pytest.raises(BatchwrightError, match=r"needs an importance matrix.\nGive one of: Q8_0\."):
        batchwright.export(trained("causal", tiny_folder), out, format="gguf", quantize="iq2_xxs")


@pytest.mark.parametrize(("model_type", "told"), [("qwen3_5_text", True), ("llama", False)])
def test_a_converter_that_would_count_draft_layers_is_told_that_there_are_none(model_type, told, tools, tmp_path, out):
    architectures.build(model_type, vocab_size=tiny.VOCABULARY_SIZE).save_pretrained(tmp_path / "model")
    tiny.tokenizer("llama").save_pretrained(tmp_path / "model")
    converter = CONVERTER.replace("'weights'", "str('--no-mtp' in sys.argv)")
    (tools / "convert_hf_to_gguf.py").write_text(converter, encoding="utf-8")
    batchwright.export(tmp_path / "model", out, format="gguf")
    assert (out / "model.gguf").read_text(encoding="utf-8") == str(told)


@pytest.mark.parametrize(("words", "is_set"), [(800, False), (1500, True)])
def test_the_modelfile_sets_a_context_only_above_ollamas_least(words, is_set, tools, tmp_path, out):
    tiny.model("llama", max_position_embeddings=8192, num_hidden_layers=1).save_pretrained(tmp_path / "base")
    tiny.tokenizer("llama").save_pretrained(tmp_path / "base")
    data = [{"prompt": "the city " * words, "completion": "good"}]
    batchwright.train(tmp_path / "base", data, max_steps=1, output_dir=tmp_path / "run")
    batchwright.export(tmp_path / "run", out, format="ollama")
    assert ("num_ctx" in (out / "Modelfile").read_text(encoding="utf-8")) == is_set


def test_asking_for_the_type_that_is_written_anyway_quantizes_nothing(tiny_folder, tools, out):
    result = batchwright.export(trained("causal", tiny_folder), out, format="gguf", quantize="f16")
    assert result.report.sizes == {"F16": len("weights")}


def test_a_failed_conversion_gives_its_cause_and_leaves_the_old_model(tiny_folder, tools, out):
    batchwright.export(trained("causal", tiny_folder), out, format="gguf")
    (tools / "convert_hf_to_gguf.py").write_text("raise SystemExit('Model X is not supported')", encoding="utf-8")
    with pytest.raises(BatchwrightError, match="cannot convert this model: Model X is not supported"):
        batchwright.export(trained("causal", tiny_folder), out, format="gguf", overwrite=True)
    assert sorted(path.name for path in out.iterdir()) == ["README.md", "model.gguf"]


def test_an_export_that_no_runtime_ran_says_so(tiny_folder, tools, out, run_cli):
    code, said, notices = run_cli("export", trained("causal", tiny_folder), "--output-dir", out, "--format", "ollama")
    assert code == 0 and "NOT verified" in said and "NOT verified" in (out / "README.md").read_text(encoding="utf-8")
    assert notices.index("not run in llama.cpp") < notices.index("not run in Ollama") < notices.index("Converting")
    assert (out / "Modelfile").read_text(encoding="utf-8").splitlines()[1:-1] == [
        'TEMPLATE """{{ $text := "" }}{{ range .Messages }}{{ $text = .Content }}{{ end }}'
        r'{{ "what is " }}{{ $text }}{{ "\nanswer:" }}"""',
        'PARAMETER stop "</s>"',
        "PARAMETER repeat_penalty 1",
        "PARAMETER temperature 0",
    ]


def test_a_runtime_that_cannot_load_the_model_fails_the_command(tiny_folder, tools, out, run_cli, monkeypatch):
    monkeypatch.setattr(to_gguf, "MOST_TOKENS", 2)
    add_program(tools, "llama-server", '[ "$1" = --help ] && echo usage || echo unknown architecture')
    code, said, notices = run_cli("export", trained("causal", tiny_folder), "--output-dir", out, "--format", "gguf")
    assert code == 1 and "NOT verified" in said and "did not start: unknown architecture" in notices
    assert (out / "model.gguf").exists()


@pytest.mark.parametrize(
    ("system", "line"),
    [
        ('Use {{ .Prompt }}\nand "this".', 'SYSTEM """Use {{ .Prompt }}\nand "this"."""\n'),
        ('a"""\nFROM elsewhere', r"a\x22\x22\x22\nFROM elsewhere"),
        ("no\u00a0break", r"no\U000000a0break"),
    ],
)
def test_a_system_prompt_stays_text_in_the_modelfile(system, line, tiny_folder, tools, out, tmp_path):
    data, options = [{"q": "which city", "a": "good"}], {"max_steps": 1, "input": "q", "target": "a"}
    batchwright.train(tiny_folder("llama"), data, system=system, output_dir=tmp_path / "run", **options)
    batchwright.export(tmp_path / "run", out, format="ollama")
    text = (out / "Modelfile").read_text(encoding="utf-8")
    assert line in text and text.count('"""') == 2 + line.count('"""')
