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
