import json


def test_the_demo_trains_and_shows_every_held_out_question_before_and_after(run_cli, tiny_folder, tmp_path):
    code, out, _ = run_cli("demo", "--model", tiny_folder("llama"), "--output-dir", tmp_path / "demo")
    metrics = json.loads((tmp_path / "demo" / "batchwright.json").read_text(encoding="utf-8"))["metrics"]
    assert code == 0
    assert metrics["eval_loss"] < metrics["eval_loss_before"]
    assert [out.count(f"\n  {name} ") for name in ("before", "after", "wanted")] == [8, 8, 8]
    assert "on 8 held-out questions: 0 before" in out
