"""What is said when a model does not load."""

import json

from tests.support.commands import command
from tests.support.processes import Command


def test_models_that_cannot_be_loaded(tmp_path):
    assert "neither a folder nor" in command("probe", tmp_path / "absent").err
    assert "no config.json" in command("probe", tmp_path).err
    config = {"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config", "AutoModelForCausalLM": "mine.Model"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "mine.py").write_text("raise SystemExit('it ran')")
    assert "--trust-code" in command("probe", tmp_path).err
    process = Command(["probe", "nobody/nothing"], tmp_path / "log", HF_HUB_OFFLINE="1", HF_HOME=str(tmp_path))
    assert (process.wait(), "hub cannot be reached" in process.output, "Traceback" in process.output) == (
        2,
        True,
        False,
    )
