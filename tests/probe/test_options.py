"""An option that a command leaves open takes the value that the probe's folder records."""

import pytest

from lengthgen.pretrained.methods import EXTENSIONS
from lengthgen.probe import plan
from lengthgen.probe.options import ProbeOptions
from lengthgen.store.probe_folder import ProbeFolder
from tests.support.commands import command
from tests.support.probes import run_probe

pytestmark = pytest.mark.usefixtures("blank_figures")


def test_later_defaults_change_nothing_of_a_stored_probe(llama, texts, tmp_path, monkeypatch):
    asked = ["--quick", "--measure", "loss", "--train-length", 1024]
    assert "too short for lengths above 1,024" in run_probe(llama, texts, tmp_path / "cut", *asked).err
    assert run_probe(llama, texts, tmp_path / "out", *asked[:3], "--documents", 1, "--dtype", "bf16").code == 0
    before = {name: ProbeFolder(tmp_path / name).manifest() for name in ("cut", "out")}

    monkeypatch.setattr(plan, "_MOST_TARGETS", 2)
    monkeypatch.setattr(plan, "QUICK_METHODS", ("linear",))
    monkeypatch.setattr(EXTENSIONS.kinds["sinks"], "defaults", lambda _: {"size": 5})
    for name, manifest in before.items():
        code, _, err = command("probe", llama, "--quick", "--out", tmp_path / name, "--device", "cpu")
        assert (code, "nothing is left to do" in err) == (0, True), err
        assert ProbeFolder(tmp_path / name).manifest() == manifest


def test_values_are_derived_again_when_their_sources_change(llama, texts, tmp_path):
    def probed(*asked):
        assert run_probe(llama, texts, tmp_path, "--methods", "yarn,sinks", *asked).code == 0
        found = ProbeFolder(tmp_path).manifest()
        return found.lengths, found.targets, found.methods["yarn"].settings["factor"], found.methods["sinks"].settings

    usual = {"size": 28, "sinks": 4}
    assert probed("--quick", "--measure", "loss", "--documents", 1) == ([8, 16, 32, 64], 4, 2, usual)
    assert probed() == ([8, 16, 32, 64, 128], 4, 4, usual)
    assert probed("--lengths", "2,96") == ([2, 96], 2, 3, usual)
    assert probed("sinks.sinks=2") == ([2, 96], 2, 3, {"size": 30, "sinks": 2})


def test_a_folder_grants_no_switch():
    recorded = {"trust_code": True, "quick": True, "judge": "a", "questions": "b", "methods": ["yarn"], "trials": 3}
    assert ProbeOptions(model="m").inheriting(recorded) == ProbeOptions(model="m", trials=3)
