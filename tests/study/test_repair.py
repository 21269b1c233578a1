"""Damaged and foreign files in a finished study."""

import json
import random
import shutil
from contextlib import suppress

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import ByteLevelBPETokenizer

import lengthgen as lg
from lengthgen.report import page
from lengthgen.runs import training
from lengthgen.store.outputs import LEDGER
from lengthgen.store.run_folder import RunFolder
from tests.support.commands import EXAMPLES, command, snapshot, write_study
from tests.support.pinned import STORED
from tests.support.studies import ADDITION, TEXT, csv_rows, write_books

pytestmark = pytest.mark.usefixtures("blank_figures")

STUDY = """lengths = [4, 8]
[methods.text]
task = { kind = "text", path = "books", train_length = 4, tokenizer = "tokenizer.json" }
encoding = "my_encoding.py:Decay"
seeds = 1
train.track_lengths = [4]
[methods.text-window]
task = { kind = "text", path = "books", train_length = 4, tokenizer = "tokenizer.json" }
encoding = "my_encoding.py:Decay"
seeds = 1
train.track_lengths = [4]
eval.pattern = "window"
[methods.parity]
task = { kind = "parity", train_length = 4 }
ids = "coupled"
encoding = "offset-table"
pattern = "id-window"
seeds = 1
eval.certify = true
"""
SHEETS = ("results.csv", "positions.csv", "tracking.csv")


def write_tokenizer(folder, text):
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([text] * 3, vocab_size=258, show_progress=False)
    tokenizer.save(str(folder / "tokenizer.json"))


def run(folder, *changes):
    return command("run", folder / "study.toml", *changes, "--out", folder / "out", "--device", "cpu")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    write_books(folder)
    write_tokenizer(folder, "says says")
    shutil.copy(EXAMPLES / "my_encoding.py", folder)
    write_study(folder, STUDY)
    assert run(folder).code == 0
    shutil.copytree(folder / "out", folder / "pristine")
    return folder


def restored(folder):
    shutil.rmtree(folder / "out")
    shutil.copytree(folder / "pristine", folder / "out")
    return folder


def damage(file, how, place):
    data = bytearray(file.read_bytes())
    digits = [at for at, byte in enumerate(data) if chr(byte) in "012345678"]
    if how == "another digit" and digits:
        data[digits[place % len(digits)]] += 1
    elif how == "one bit" and data:
        data[place % len(data)] ^= 1
    elif how == "cut":
        data = data[: place % max(len(data) - 1, 1)]
    elif how == "zeros":
        data = bytes(len(data))
    else:
        data = [b"{}", b"[]", b"null", b"\xff\xfe junk"][place % 4]
    file.unlink() if how == "deleted" else file.write_bytes(data)


def contents(file):
    """What a file holds. JSON is parsed, because a number's 17th digit can change and leave the same float."""
    data = file.read_bytes()
    with suppress(ValueError):
        return json.loads(data) if file.suffix == ".json" else data
    return data


@pytest.mark.xdist_group("damage")
@pytest.mark.parametrize("turn", range(6))
def test_any_one_file_may_be_damaged(original, turn):
    """Over the turns, each file meets each kind of damage, at a random place."""
    rng = random.Random(turn)
    kinds = ["cut", "another digit", "zeros", "deleted", "one bit", "replaced"]
    names = sorted(file.relative_to(original / "pristine") for file in (original / "pristine").rglob("*.*"))
    names = [name for name in names if name.parts[0] not in ("figures", "tables", LEDGER)]
    wanted = {sheet: (original / "pristine" / sheet).read_bytes() for sheet in SHEETS}
    assert len(names) > 25
    for number, name in enumerate(names):
        file, how, trained = restored(original) / "out" / name, kinds[(number + turn) % 6], []
        before = contents(file)
        damage(file, how, rng.randrange(10**6))
        changed = not file.exists() or contents(file) != before
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(page, "write_page", lambda *_: None)
            train = training.start_training
            patch.setattr(
                training,
                "start_training",
                lambda *a, train=train, trained=trained, **k: trained.append(1) or train(*a, **k),
            )
            for other in ("status", "report"):
                code, _, err = command(other, original / "out")
                assert code == 0 or (code == 2 and name.name in err), (name, how, err)
            code, _, err = run(original)
        if code == 0:
            assert {sheet: (original / "out" / sheet).read_bytes() for sheet in SHEETS} == wanted, (name, how)
            assert len(trained) == (name.name == "weights.safetensors"), (name, how)
        else:
            assert (code, name.name in err) == (2, True), (name, how, err)
        always_written = name.name in (*SHEETS, "report.html") or name.suffix == ".lock"
        if changed and not always_written and how != "deleted" and not (how == "one bit" and name.suffix == ".json"):
            assert (name.name in err, "is complete" in err) == (True, False), (name, how, err)
        assert file.exists() or name.name in ("report.html", "run.lock", "digests.json"), (name, how)


def run_without_page(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(page, "write_page", lambda *_: None)
        return run(folder)


@pytest.mark.parametrize(
    "name",
    [
        "study.json",
        "*/text-seed0/config.json",
        "*/text-seed0/log.jsonl",
        "*/*/documents.npy",
        "*/*/tokens.bin",
        "*/parity-seed0/weights.safetensors",
    ],
)
@pytest.mark.parametrize("how", ["cut", "zeros"])
def test_a_released_folder_is_repaired_too(tmp_path, name, how):
    folder = shutil.copytree(STORED / "format-1", tmp_path / "study")
    (file,) = (folder / "out").glob(name)
    damage(file, how, file.stat().st_size // 2)
    code, _, err = run_without_page(folder)
    assert (code, f"{file} was damaged" in err, "is complete" in err) == (0, True, False), err
    rows = [row for row in csv_rows(folder / "out") if row["metric"] != "token_accuracy"]  # the sample has none
    assert rows == csv_rows(STORED / "format-1/out")


def test_a_damaged_corpus_is_never_scored(original):
    wanted = lg.load(restored(original) / "out/runs/text-seed0", trust_code=True).evaluate(8)
    damage(next((original / "out").glob("corpus/*/tokens.bin")), "zeros", 0)
    assert lg.load(original / "out/runs/text-seed0", trust_code=True).evaluate(8) == wanted


def test_a_changed_tokenizer_makes_it_a_different_study(original, tmp_path):
    folder = shutil.copytree(restored(original), tmp_path / "copy")
    assert run(folder).code == 0
    write_tokenizer(folder, "number number")
    before = snapshot(folder)
    code, _, err = run(folder, "seeds=2")
    assert (code, "a tokenizer that has changed" in err, snapshot(folder) == before) == (2, True, True)


def refused(study, *words):
    before = snapshot(study)
    for code, out, err in (run(study), run(study, "--methods", "short-table"), command("report", study / "out")):
        assert (code, out, [word for word in words if word not in err]) == (2, "", [])
    assert snapshot(study) == before


def test_replaced_weights_are_noticed(study):
    runs = study / "out/runs"
    shutil.copy(runs / "rope-seed1/weights.safetensors", runs / "rope-seed0")
    refused(study, "rope-seed0/weights.safetensors is not the file")


def test_edited_weights_are_measured_afresh_and_nothing_is_stored(original, tmp_path):
    folder = shutil.copytree(STORED / "format-1", tmp_path / "study")
    weights = (run := folder / "out/runs/parity-seed0") / "weights.safetensors"
    save_file({name: 0 * value for name, value in load_file(weights).items()}, weights)
    before = snapshot(folder)
    code, out, err = command("eval", run, "--lengths", 4)
    assert (code, "100.0%" in out, "not stored" in err) == (0, False, True)
    assert (command("certify", run).code, command("diagnose", run, "--examples", 2).code) == (1, 0)
    assert snapshot(folder) == before


@pytest.mark.parametrize(("seed", "change", "cause"), [(1, "train.steps=3", "steps = 3"), (0, "name=x", "init seed 0")])
def test_another_studys_run_is_not_adopted(study, tmp_path, seed, change, cause):
    write_study(tmp_path, ADDITION)
    assert run(tmp_path, change, f"seeds=[{seed}]", "--methods", "rope").code == 0
    shutil.rmtree(study / "out/runs/rope-seed1")
    shutil.copytree(tmp_path / f"out/runs/rope-seed{seed}", study / "out/runs/rope-seed1")
    refused(study, "rope-seed1/config.json", cause)


def test_nor_is_one_that_lies_where_a_new_seed_would_go(study):
    shutil.copytree(study / "out/runs/short-table-seed0", study / "out/runs/rope-seed2")
    code, _, err = run(study, "seeds=3")
    assert (code, "rope-seed2/config.json" in err) == (2, True)


def test_another_runs_scores_are_measured_again(study):
    runs, wanted = study / "out/runs", csv_rows(study / "out")
    shutil.copytree(runs / "rope-seed1/scores", runs / "rope-seed0/scores", dirs_exist_ok=True)
    code, out, err = command("report", study / "out")
    assert (code, "unfinished: 1" in out, "is of other weights" in err) == (0, True, True)
    assert (run(study).code, csv_rows(study / "out")) == (0, wanted)


def test_another_runs_checkpoint_or_weights_do_not_finish_a_run(tmp_path, monkeypatch):
    write_study(tmp_path, ADDITION)
    with monkeypatch.context() as patch:
        patch.setattr("lengthgen.training.loop.write_tensors", None)
        patch.setattr(RunFolder, "write_log", lambda *_: None)
        assert run(tmp_path, "--methods", "rope").code == 1
    first, second = (RunFolder(tmp_path / f"out/runs/rope-seed{seed}") for seed in (0, 1))
    shutil.copy(second.checkpoints()[0], first.path)
    code, _, err = run(tmp_path, "--methods", "rope")
    assert (code, "was saved by another run" in err, first.weights.exists()) == (1, True, False)
    shutil.copy(second.weights, first.path)
    assert "was not made by this run" in run(tmp_path, "--methods", "rope").err


def test_a_certificate_is_for_the_model_as_it_is_now():
    model = lg.load(STORED / "format-1/out/runs/parity-seed0")
    stored = json.loads((STORED / "format-1/out/runs/parity-seed0/certificate.json").read_text())
    assert (model.certify()["certified"], model.certify()["weights_sha256"]) == (True, stored["weights_sha256"])
    for weight in model.parameters():
        torch.nn.init.zeros_(weight)
    assert (model.certify()["certified"], model.certify()["weights_sha256"] == stored["weights_sha256"]) == (
        False,
        False,
    )


def test_a_backup_of_a_run_is_not_another_seed(original):
    out = restored(original) / "out"
    shutil.copytree(out / "runs/parity-seed0", out / "runs/parity-seed0.bak")
    (out / "study.json").write_text("{")
    assert run(original, "--methods", "text").code == 0
    assert {row["run"] for row in csv_rows(out)} == {"runs/text-seed0", "runs/parity-seed0"}


def test_a_file_that_is_no_longer_skipped_is_named(tmp_path):
    write_books(tmp_path)
    write_study(tmp_path, TEXT)
    (tmp_path / "books/about.json").write_text('{"title": "Books"}')
    assert run(tmp_path, "seeds=1").code == 0
    (tmp_path / "books/about.json").write_text('{"text": "Books"}')
    assert "about.json was skipped then" in run(tmp_path).err
