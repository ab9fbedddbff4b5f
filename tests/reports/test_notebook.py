import nbclient
import nbformat
import pytest


@pytest.mark.slow
def test_a_notebook_shows_the_preview_one_line_of_progress_and_the_report(model, data, tmp_path):
    given = f"{model('llama')!r}, {data('llama')!r}"
    sources = [
        f"import batchwright\nbatchwright.preview({given})",
        f"batchwright.train({given}, output_dir={str(tmp_path / 'run')!r}, max_steps=5, max_target_length=30)",
    ]
    book = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    nbclient.NotebookClient(book, timeout=600).execute()
    preview, train = (
        [(out.output_type, out.data["text/html"]) for out in cell.outputs if "data" in out] for cell in book.cells
    )
    assert preview[-1][0] == "execute_result" and "Data preview" in preview[-1][1]
    (live_kind, live), (result_kind, report) = train
    assert (live_kind, result_kind) == ("display_data", "execute_result")
    assert "<progress" in live and report.startswith("<iframe sandbox") and "eval loss" in report
