"""Which models a certificate can cover."""

import pytest

from tests.support.commands import command


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("methods.local-coupling.encoding=learned", "Learned"),
        ("methods.local-coupling.encoding=rope", "RoPE"),
        ("model.layers=2", "2 layers"),
        ("methods.local-coupling.pattern=causal", "not bounded"),
        ("methods.local-coupling.ids=sequential", "IDs are not the task's own"),
        ("task.reverse=none", "no state machine"),
    ],
)
def test_other_kinds_of_model_are_refused(tmp_path, change, reason):
    code, _, err = command("run", "certified-addition", change, "--out", tmp_path / "out")
    assert code == 2
    assert reason in err


def test_certify_refuses_a_stored_run_of_another_kind(tmp_path):
    command("construct", "--out", tmp_path / "run")
    code, _, err = command("certify", tmp_path / "run")
    assert code == 2
    assert "cannot be certified" in err
