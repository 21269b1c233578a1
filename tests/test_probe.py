"""`lengthgen probe` on tiny random models, against plain transformers."""

import csv
import json
import os
import random
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from conftest import ROOT, command, snapshot
from tiny_models import TRAINED, byte_tokenizer, tiny
from transformers import AutoModelForCausalLM

import lengthgen as lg
from lengthgen.errors import InputError
from lengthgen.pretrained.loading import load_pretrained
from lengthgen.pretrained.methods import EXTENSIONS
from lengthgen.pretrained.predictor import HFPredictor
from lengthgen.pretrained.self_check import SelfCheck
from lengthgen.probe import verdict
from lengthgen.probe.passages import select
from lengthgen.probe.results import ProbeResult
from lengthgen.probe.retrieval import retrieval_prompts, write_prompt
from lengthgen.store.folders import ProbeFolder
from lengthgen.tasks import Sequences
from lengthgen.tasks.text.tokenizers import HFTokenizer

pytestmark = pytest.mark.xdist_group("probe")
BYTES = HFTokenizer(byte_tokenizer().backend_tokenizer)


def document(seed, size=1100):
    return "".join(random.Random(seed).choices("abcdefg ", k=size)).strip()


def save(folder, family, bos=False, **changes):
    tiny(family, **changes).save_pretrained(folder)
    byte_tokenizer(bos).save_pretrained(folder)
    return folder


def probe(model, text, out, *arguments):
    return command("probe", model, "--text", text, "--out", out, "--device", "cpu", *arguments)


def values(out, metric="loss"):
    with (out / "results.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["metric"] == metric]
    return {(row["method"], int(row["length"])): float(row["value"]) for row in rows}


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("texts")
    for seed in range(8):
        (folder / f"{seed}.txt").write_text(document(seed))
    return folder


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save(tmp_path_factory.mktemp("llama"), "llama")


@pytest.mark.parametrize("bos", [False, True])
def test_losses_equal_plain_transformers(bos, tmp_path):
    folder, text = save(tmp_path / "model", "gpt_neox", bos), document(0, 135)
    (tmp_path / "one.txt").write_text(text)
    asked = ["--lengths", "16,64,128", "--methods", "truncate,linear,dynamic,yarn", "--targets", 8, "--measure", "loss"]
    assert probe(folder, tmp_path / "one.txt", tmp_path / "out", *asked).code == 0
    found, ids = values(tmp_path / "out"), byte_tokenizer().encode(text)[: 129 - bos]

    def loss(length, **rope):
        model = tiny("gpt_neox")
        model = tiny("gpt_neox", rope_parameters=model.config.rope_parameters | rope)
        x = torch.tensor([[256] * bos + ids[-(length + 1 - bos) :]])
        return torch.nn.functional.cross_entropy(model(x[:, :-1]).logits[0, -8:], x[0, -8:]).item()

    wanted = {}
    for length in (16, 64, 128):
        wanted["stock", length], wanted["truncate", length] = loss(length), loss(min(length, TRAINED))
        wanted["linear", length] = loss(length, rope_type="linear", factor=4.0)
        wanted["dynamic", length] = loss(length, rope_type="dynamic", factor=1.0)
        wanted["yarn", length] = loss(length, rope_type="yarn", factor=4.0, original_max_position_embeddings=TRAINED)
    assert found == pytest.approx(wanted, abs=1e-4)
    assert values(tmp_path / "out", "gain_over_truncation")["yarn", 64] == pytest.approx(
        wanted["truncate", 64] - wanted["yarn", 64], abs=1e-4
    )


def test_the_default_probe_screens_reports_and_resumes(texts, tmp_path):
    folder, out = save(tmp_path / "<b>model", "llama", max_position_embeddings=256), tmp_path / "out"
    code, shown, err = probe(folder, texts, out, "--documents", 3)
    assert code == 0
    assert "this will take about" in err
    assert shown.startswith("Claimed context: 256 tokens")
    record = json.loads((out / "probe.json").read_text())
    assert record["lengths"] == [64, 128, 256, 512, 1024]
    screened = {result["method"] for result in record["results"] if result["measure"] == "screening"}
    assert len(screened) == 10
    assert len(record["shown"]) == 5
    screening = {name: ProbeResult(ProbeFolder(out)).loss(name, 1024, "screening") for name in screened}
    assert screening[record["chosen"]] == pytest.approx(min(screening.values()), abs=1e-5)  # ntk and dynamic tie
    for metric in ("passkey", "passkey_gain", "receptive_field", "resolution"):
        assert {method for method, _ in values(out, metric)} == set(record["shown"])
    assert values(out, "receptive_field")["truncate", 512] <= 256
    with (out / "retrieval.csv").open() as file:
        assert {row["depth"] for row in csv.DictReader(file)} == {"10", "50", "90"}
    page = (out / "report.html").read_text()
    assert "original_max_position_embeddings" in page
    assert "&lt;b&gt;model" in page
    assert "<b>model" not in page

    model = AutoModelForCausalLM.from_pretrained(folder)
    names = {"model": model, "inputs": {"inputs": torch.ones(1, 300, dtype=torch.long), "max_new_tokens": 2}}
    exec(verdict.usage(ProbeResult(ProbeFolder(out))), names)
    assert names["output"].shape == (1, 302)

    before = (out / "results.csv").read_bytes()
    for number, file in enumerate(sorted((out / "measurements").iterdir())[::9]):
        file.write_text("{") if number % 2 else file.unlink()
    assert "resuming with" in probe(folder, texts, out, "--documents", 3).err
    assert (out / "results.csv").read_bytes() == before
    (out / "results.csv").unlink()
    assert command("report", out).code == 0
    assert (out / "results.csv").read_bytes() == before


def test_order_changes_nothing_even_for_a_model_that_remembers(texts, tmp_path):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
    folder = save(tmp_path / "model", "llama", rope_parameters=rope)
    for out, lengths, methods in (("a", "48,128", "sinks,rerope"), ("b", "128,48", "rerope,sinks")):
        asked = ["--lengths", lengths, "--methods", methods, "--documents", 2, "--measure", "loss"]
        assert probe(folder, texts, tmp_path / out, *asked).code == 0
    assert (tmp_path / "a/results.csv").read_bytes() == (tmp_path / "b/results.csv").read_bytes()

    predictor = HFPredictor(
        SelfCheck(tiny("llama", rope_parameters=rope)), EXTENSIONS.choose("stock").build(TRAINED, 128)
    )
    inputs = [Sequences(np.arange(n)[None], *np.ones((2, 1, n), bool)) for n in (48, 128, 48)]
    first, _, again = (predictor.predict(one, None).loss for one in inputs)
    assert (first == again).all()


def test_gpt2_gets_the_measurements_and_truncation(texts, tmp_path):
    folder = save(tmp_path / "model", "gpt2")
    code, shown, _ = probe(folder, texts, tmp_path / "out", "--documents", 2)
    assert code == 0
    assert "Nothing beats truncation" in shown
    assert set(values(tmp_path / "out", "out_of_range")) == {("stock", 64), ("stock", 128)}
    assert values(tmp_path / "out")["truncate", 128] == values(tmp_path / "out")["stock", 32]
    assert values(tmp_path / "out", "resolution")
    code, _, err = probe(folder, texts, tmp_path / "other", "--methods", "yarn")
    assert (code, "learned table" in err, (tmp_path / "other").exists()) == (2, True, False)


def test_the_receptive_field_of_a_window(llama, texts, tmp_path):
    asked = ["window.size=4", "--methods", "window", "--lengths", 64, "--measure", "diagnostics"]
    assert probe(llama, texts, tmp_path, *asked).code == 0
    (found,) = ProbeResult(ProbeFolder(tmp_path)).results("diagnosis", "window", 64)
    assert found["theoretical_field"] == 7
    assert found["cumulative_gradient"][6] == 1 > found["cumulative_gradient"][5]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--methods", "yran"], 'Did you mean "yarn"'),
        (["yarn.factr=2"], "yarn.factr: unknown key"),
        (["--lengths", "1e12"], "lengths"),
        (["--lengths", "4k"], "as long as the test length of 4,096"),
        (["--lengths", "16", "--targets", "17"], "do not fit"),
        (["--measure", "retrieval", "--lengths", "32"], "needles do not fit"),
        (["--measure", "speed"], "measure"),
    ],
)
def test_bad_input(arguments, message, llama, texts, tmp_path):
    code, _, err = probe(llama, texts, tmp_path / "out", *arguments)
    assert (code, message in err, (tmp_path / "out").exists()) == (2, True, False)


def test_another_probe_is_never_overwritten(llama, texts, tmp_path):
    out, quick = tmp_path / "out", ["--lengths", 16, "--measure", "loss"]
    assert probe(llama, texts, out, *quick).code == 0
    before = snapshot(out)
    assert "a probe of other text" in probe(llama, texts / "0.txt", out, *quick).err
    assert "another model" in probe(save(tmp_path / "qwen", "qwen3"), texts, out, *quick).err
    assert "is no study" in command("run", "certified-copy", "--out", out).err
    assert snapshot(out) == before


@pytest.mark.parametrize("stored", sorted((ROOT / "tests/stored").glob("probe-format-*")), ids=lambda path: path.name)
def test_stored_probes_still_open(stored, tmp_path):
    folder = shutil.copytree(stored, tmp_path / "probe")
    (folder / "results.csv").unlink()
    assert "Best method" in command("report", folder).out
    assert (folder / "results.csv").read_bytes() == (stored / "results.csv").read_bytes()


def test_models_that_cannot_be_loaded(llama, tmp_path):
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


def test_passages_depend_on_contents_alone_and_screening_gets_other_documents(texts, tmp_path):
    lines = [json.dumps({"text": document(seed)}) for seed in (7, 6, 5, 4, 3, 2, 1, 0)]
    (tmp_path / "all.jsonl").write_text("\r\n".join(lines), encoding="utf-16")
    for wanted in (3, 6, 20):
        splits = [select(str(path), "text", BYTES, 200, wanted).split(wanted, True) for path in (texts, tmp_path)]
        assert [[p.digest for p in part] for part in splits[0]] == [[p.digest for p in part] for part in splits[1]]
        sources = [
            {next(n for n in range(8) if byte_tokenizer().decode(p.tokens) in document(n)) for p in part}
            for part in splits[0]
        ]
        assert [len(part) for part in splits[0]] == [wanted, 2]
        assert not sources[0] & sources[1]


def test_prompts_have_their_size_and_their_needles_whole():
    filler = BYTES.encode("x" * 600)[0]
    for prompt in (prompt for some in retrieval_prompts(3).values() for prompt in some):
        tokens, answers = write_prompt(prompt, filler, BYTES, 500)
        text = byte_tokenizer().decode(tokens)
        assert len(tokens) == 500
        for needle, answer in zip(prompt.asked, answers, strict=True):
            assert byte_tokenizer().decode(tokens[answer]) == f" {needle.value}"
            assert text.count(needle.answer) == 2
            assert text[: text.index(needle.answer)].count("x") == text.count("x") * needle.depth // 100
            control = byte_tokenizer().decode(write_prompt(prompt.without_needles(), filler, BYTES, 500)[0])
            assert control.count(needle.answer) == 1
            assert control.count(needle.question) == 1 + (len(prompt.hidden) > 1)
        with pytest.raises(InputError):
            write_prompt(prompt, filler, BYTES, 8)


def findings_with(tmp_path, losses):
    """Four passages a cell, whose differences are steady to within 0.001."""
    results = [
        {"measure": "loss", "method": name, "length": length, "loss": loss + passage + (-1) ** passage * length / 2**18}
        for name, row in losses.items()
        for length, loss in zip((16, 32, 64, 128), row, strict=True)
        for passage in range(4)
    ]
    methods = {name: {"settings": {}, "sees_all": True, "follows_length": False} for name in losses}
    record = {"claimed": 64, "trained": 64, "reference": 64, "lengths": [16, 32, 64, 128], "methods": methods}
    ProbeFolder(tmp_path).write_manifest(record | {"shown": list(losses), "chosen": "yarn", "results": results})
    return dict(verdict.sentences(ProbeResult(ProbeFolder(tmp_path))))


def test_the_verdict_follows_from_the_numbers(tmp_path):
    base = {"stock": [3.5, 3.0, 3.0, 7.0], "truncate": [3.5, 3.0, 3.0, 3.0]}
    said = findings_with(tmp_path, base | {"yarn": [3.7, 3.2, 3.2, 3.1]})
    assert said["Stable"] == "Up to 64 tokens. At 128 the loss goes from 4.50 to 8.50."
    assert said["More context helps"].startswith("Up to 32 tokens: the step from 16 gains +0.500")
    assert said["Best method"].startswith("Nothing beats truncation")
    assert "+0.200" in said["Cost on short inputs"]
    assert findings_with(tmp_path, base | {"yarn": [3.7, 3.2, 3.2, 2.9]})["Best method"].startswith("yarn")


@pytest.mark.hub
@pytest.mark.parametrize("name", ["EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M"])
@torch.no_grad()
def test_real_models(name):
    try:
        model, tokenizer = load_pretrained(name, "cpu", "fp32", False)
    except InputError as error:
        if "hub" not in str(error):
            raise
        pytest.skip(str(error))
    passage = select("sample", "text", HFTokenizer(tokenizer.backend_tokenizer), 385, 1).documents[0][0]
    x = torch.from_numpy(passage.tokens)[None]

    def loss(model):
        return torch.nn.functional.cross_entropy(model(x[:, :-1], logits_to_keep=128).logits[0], x[0, -128:]).item()

    stock, trained = loss(model), model.config.max_position_embeddings
    with lg.extend(model, "window", length=4 * trained):  # through the loop, with nothing hidden
        assert loss(model) == pytest.approx(stock, abs=2e-3)
    with lg.extend(model, "self-extend", length=4 * trained, window=128):
        assert 1e-3 < abs(loss(model) - stock) < 0.5
        prompt = {"inputs": x[:, :140], "max_new_tokens": 4, "do_sample": False}
        assert model.generate(**prompt).equal(model.generate(**prompt, use_cache=False))
    with lg.extend(model, "yarn", length=4 * trained):
        found = loss(model)
    entry = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": trained}
    rope = model.config.rope_parameters | entry
    built = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, rope_parameters=rope)
    assert found == pytest.approx(loss(built), abs=1e-4)
    assert loss(model) == stock
