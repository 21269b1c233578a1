"""Stored JSON as typed records."""

import json
import math

import pytest

from lengthgen.store.folders import REBUILD
from lengthgen.store.records import dump_briefly, dump_record, load_record
from lengthgen.store.run_records import Certificate, LengthScores
from tests.support.commands import command
from tests.support.pinned import STORED


@pytest.mark.parametrize("file", sorted(STORED.glob("*/out/runs/*/certificate.json")), ids=lambda file: file.parts[-5])
def test_a_released_certificate_is_written_back_as_it_was(file):
    stored = json.loads(file.read_bytes())
    assert json.dumps(dump_briefly(load_record(Certificate, stored, file))) == json.dumps(stored)  # 4 is not 4.0


def test_scores_that_are_not_finite_survive_json():
    cell = LengthScores(4, metrics={"perplexity": math.inf, "examples": 3}, loss=math.nan)
    text = json.dumps(dump_record(cell))
    assert repr(load_record(LengthScores, json.loads(text), STORED)) == repr(cell)


def test_a_record_that_lacks_a_key_names_the_file_and_the_key(tmp_path):
    manifest = json.loads((STORED / "format-1/out/study.json").read_bytes())
    del manifest["methods"]["parity"]["setup"]["levels"]
    (tmp_path / "study.json").write_text(json.dumps(manifest))
    code, _, err = command("report", tmp_path)
    assert (code, err) == (
        2,
        f"lengthgen: {tmp_path}/study.json is damaged: methods.parity.spec.levels: field required. {REBUILD}\n",
    )
