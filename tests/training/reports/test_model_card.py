import shlex

import pytest
from markdown_it import MarkdownIt

import batchwright
from support.runs import trained


@pytest.mark.parametrize("name", ["my model; rm x", "<img src=x>*a*[b](c)", "a```b", "-a", "red\x1b[31m"])
def test_a_folders_name_stays_text_in_the_card(tiny_folder, tmp_path, name):
    card = (batchwright.export(trained("classify", tiny_folder), tmp_path / name).output_dir / "README.md").read_text()
    blocks = MarkdownIt().parse(card.split("---\n", 2)[2])
    kinds = {child.type for block in blocks for child in block.children or ()}
    assert "\x1b" not in card and kinds <= {"text", "code_inline", "softbreak"}
    command, _ = (block.content for block in blocks if block.type == "fence")
    assert shlex.split(command)[2].removeprefix("./") == name.replace("\x1b", "\\x1b")


def test_a_column_without_a_name_is_described_in_the_example(tiny_folder, tmp_path):
    (tmp_path / "rows.conll").write_text("the O\nriver B-LOC\n\na O\ncity B-LOC\n\n" * 4)
    options = {"max_steps": 1, "eval_fraction": 0, "output_dir": tmp_path / "run"}
    batchwright.train(tiny_folder("bert"), tmp_path / "rows.conll", **options)
    card = (tmp_path / "run" / "README.md").read_text()
    assert "<1>" not in card and "<text" in card


def test_a_taggers_example_reads_a_long_text_to_its_end(tiny_folder, tmp_path):
    (tmp_path / "rows.conll").write_text("the B-A\nriver B-LOC\n\na B-A\ncity B-LOC\n\n" * 4)
    options = {"max_steps": 1, "eval_fraction": 0, "max_length": 16, "output_dir": tmp_path / "run"}
    batchwright.train(tiny_folder("bert"), tmp_path / "rows.conll", **options)
    code = (tmp_path / "run" / "README.md").read_text().split("```python")[1].split("```")[0]
    text = "the river " * 30 + "city"
    names = {}
    exec(code.replace("pipe(text", f"pipe({text!r}").replace("'run'", repr(str(tmp_path / "run"))), names)
    assert names["result"][-1]["end"] == len(text)
