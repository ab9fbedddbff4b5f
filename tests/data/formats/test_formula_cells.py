from hypothesis import given
from hypothesis import strategies as st

import batchwright
from batchwright.data.formats.formula_cells import escaped, unescaped
from support.runs import trained


@given(st.text("'=+-@ 1a\t"))
def test_a_cell_is_no_formula_and_gives_its_text_back(text):
    assert unescaped(escaped(text)) == text
    assert not escaped(text).lstrip().startswith(("=", "@"))


def test_predict_says_how_many_cells_it_changed(tiny_folder, tmp_path, capsys):
    rows = [{"text": text} for text in ("+44 20", "-1.5", "=A1", "plain")]
    batchwright.predict(trained("classify", tiny_folder), rows, output=tmp_path / "p.csv")
    assert "before 2 cells" in capsys.readouterr().err
