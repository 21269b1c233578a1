"""Diagnostics in a study and from the command line."""

import lengthgen as lg
from tests.support.commands import command, write_study


def test_diagnostics_in_a_study_and_on_a_run(tmp_path):
    text = 'lengths = [2, 3, 6]\n[task]\nkind = "copy"\ntrain_length = 3\n'
    text += '[methods.a]\nencoding = "rope"\npattern = { kind = "window", size = 4 }'
    results = lg.run(
        write_study(tmp_path, text), ["seeds=1", "eval.diagnostics=true", "model.layers=2"], out=tmp_path / "out"
    )
    fields = {row["length"]: row["value"] for row in results.rows if row["metric"] == "receptive_field"}
    assert list(fields) == [3, 6]
    page = results.report.read_text()
    assert f"99% of the gradient lies within {fields[6]} of 13 tokens, inside the training length of 8" in page
    assert "only the last 7 tokens can reach an output" in page

    run = tmp_path / "out/runs/a-seed0"
    assert lg.load(run).diagnose(6).receptive_field == fields[6]
    code, out, _ = command("diagnose", run, "--lengths", "9", "--skip-first")
    assert code == 0
    assert "of 19 tokens" in out
    assert {"attention_a.svg", "receptive_field.svg", "mean_score.svg", "entropy.svg"} <= {
        f.name for f in (run / "figures").iterdir()
    }
    assert ",9,,resolution," in (tmp_path / "out/results.csv").read_text()
