import json

import numpy as np
import pytest
import tokenizers
import torch
import transformers

import batchwright
from batchwright import BatchwrightError
from batchwright.exporting import to_onnx
from support.runs import rows, trained

onnxruntime = pytest.importorskip("onnxruntime")


def logits_of(folder, texts):
    """As docs/serving.md shows it, with no torch and no transformers."""
    encoded = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode_batch(texts)
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    inputs = {one.name: np.array([getattr(row, fields[one.name]) for row in encoded]) for one in session.get_inputs()}
    return torch.from_numpy(session.run(["logits"], inputs)[0])


@pytest.fixture(scope="module")
def pairs(tiny_folder, tmp_path_factory):
    return batchwright.export(trained("pair_lora", tiny_folder), tmp_path_factory.mktemp("onnx"), format="onnx")


@pytest.fixture
def export_again(pairs, tiny_folder, tmp_path, monkeypatch):
    """Exports a run, but takes the graph that was written already."""
    graph = (pairs.output_dir / "model.onnx").read_bytes()
    monkeypatch.setattr(to_onnx.OnnxExport, "_write_graph", lambda _, __, file, ___: file.write_bytes(graph))
    return lambda name, **options: batchwright.export(
        trained(name, tiny_folder), tmp_path / "out", format="onnx", **options
    )


def test_a_classifier_of_pairs_predicts_as_its_run_does(pairs, tiny_folder):
    data = rows("pair_lora", 5, first=300)
    scores, best = (
        logits_of(pairs.output_dir, [(row["premise"], row["hypothesis"]) for row in data]).softmax(-1).max(-1)
    )
    names = json.loads((pairs.output_dir / "config.json").read_bytes())["id2label"]
    assert [(names[str(int(label))], float(score)) for label, score in zip(best, scores, strict=True)] == [
        (row["prediction"], pytest.approx(row["prediction_score"], abs=1e-5))
        for row in batchwright.predict(trained("pair_lora", tiny_folder), data)
    ]
    assert pairs.verified and pairs.report.compared_on == "12 held-out rows"
    assert not [*pairs.output_dir.glob("*.safetensors"), *pairs.output_dir.glob("batchwright*")]


def test_the_graph_holds_no_path(pairs):
    graph = (pairs.output_dir / "model.onnx").read_bytes()
    assert b"site-packages" not in graph and b"to_onnx.py" not in graph


def test_a_tagger_has_logits_for_each_token_at_any_length(tiny_folder, tmp_path, run_cli):
    run = trained("tag", tiny_folder)
    code, said, _ = run_cli("export", run, "--output-dir", tmp_path, "--format", "onnx")
    assert code == 0 and "12 of 12 predictions equal" in said and "[batch, length, labels]" in said
    text = "the river city " * 30
    model, tokenizer = transformers.AutoModelForTokenClassification, transformers.AutoTokenizer.from_pretrained(run)
    expected = model.from_pretrained(run)(**tokenizer(text, return_tensors="pt")).logits
    torch.testing.assert_close(logits_of(tmp_path, [text]), expected, atol=1e-4, rtol=0)


def test_quantizing_reports_its_cost(export_again):
    report = export_again("pair_lora", quantize="int8").report
    whole, quantized = report.agreements
    assert report.sizes["INT8"] < report.sizes["F32"] and whole.difference < 1e-4 < quantized.difference


def test_the_graph_of_another_model_is_refused(export_again, tmp_path):
    with pytest.raises(BatchwrightError, match="In onnxruntime the logits differ"):
        export_again("classify")
    assert not (tmp_path / "out").exists()


def test_a_tokenizer_that_gives_other_ids_is_refused(export_again, monkeypatch):
    def without_lowercase(_, folder):
        described = json.loads((folder / "tokenizer.json").read_bytes())
        (folder / "tokenizer.json").write_text(json.dumps(described | {"normalizer": None}), encoding="utf-8")

    monkeypatch.setattr(to_onnx.OnnxExport, "_limit_tokenizer", without_lowercase)
    with pytest.raises(BatchwrightError, match=r"tokenizer\.json gives other token ids for 'What is"):
        export_again("pair_lora")


def test_an_earlier_export_needs_overwrite_and_the_users_files_stay(export_again, tmp_path):
    (out := tmp_path / "out").mkdir()
    for name in ("model.onnx", "model.onnx.data", "notes.txt"):
        (out / name).write_text("old", encoding="utf-8")
    with pytest.raises(BatchwrightError, match=r"already holds model\.onnx"):
        export_again("pair_lora")
    export_again("pair_lora", overwrite=True)
    assert [path.name for path in out.iterdir() if path.read_bytes() == b"old"] == ["notes.txt"]
