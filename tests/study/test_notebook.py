"""`lg.run` and its results, as Python and a real notebook show them."""

import nbformat
import pytest
from nbclient import NotebookClient

import lengthgen as lg
from tests.support.commands import write_study

STUDY = 'lengths = [3, 6]\n[task]\nkind = "copy"\ntrain_length = 3\n[methods."<b>$a$"]\nencoding = "rope"\n'


@pytest.mark.usefixtures("blank_figures")
def test_a_script_sees_progress_only_if_it_asks_and_the_results_show_as_their_verdict(tmp_path, capsys):
    study = write_study(tmp_path, STUDY)
    quiet = lg.run(study, out=tmp_path / "quiet", device="cpu")
    assert capsys.readouterr() == ("", "")
    shown = lg.run(study, out=tmp_path / "shown", device="cpu", progress=True)
    assert "[2 of 2 runs]" in capsys.readouterr().err
    assert shown.notices == quiet.notices
    text = repr(lg.read(quiet.folder))
    assert text == repr(quiet)
    assert ("<b>$a$" in text, "never learned: 2" in text, len(text) < 1500) == (True, True, True), text


def test_a_notebook_gets_a_bar_that_goes_again_and_a_table(tmp_path):
    code = f"import lengthgen as lg\nlg.run({str(write_study(tmp_path, STUDY))!r}, out={str(tmp_path / 'out')!r})"
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)])
    client = NotebookClient(notebook, timeout=200)
    drawn = []
    process = client.process_message

    def noting(message, *others):
        drawn.append(message["content"].get("data", {}).get("text/plain", ""))
        return process(message, *others)

    client.process_message = noting
    client.execute()
    outputs = notebook.cells[0].outputs
    assert any("all runs" in text and "━" in text for text in drawn)
    assert not any("all runs" in str(output) or "Warning" in str(output) for output in outputs)
    page = outputs[-1].data["text/html"]
    assert ("<table>" in page, "&lt;b&gt;$a$" in page, "<b>" in page) == (True, True, False)
