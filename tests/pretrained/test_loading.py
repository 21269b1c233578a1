"""What is said when a model does not load."""

import json
import os
import subprocess
import sys

from tests.support.commands import command


def test_models_that_cannot_be_loaded(tmp_path):
    assert "neither a folder nor" in command("probe", tmp_path / "absent").err
    assert "no config.json" in command("probe", tmp_path).err
    config = {"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config", "AutoModelForCausalLM": "mine.Model"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "mine.py").write_text("raise SystemExit('it ran')")
    assert "--trust-code" in command("probe", tmp_path).err
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path)}
    arguments = [sys.executable, "-m", "lengthgen", "probe", "nobody/nothing"]
    done = subprocess.run(arguments, env=environment, capture_output=True, text=True, cwd=tmp_path)
    assert (done.returncode, "hub cannot be reached" in done.stderr, "Traceback" in done.stderr) == (2, True, False)
