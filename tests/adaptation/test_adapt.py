"""`adapt` from end to end, on small models."""

import json
import shlex
import shutil
import socket

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig, LlamaModel

import lengthgen as lg
from lengthgen.adaptation import exam, student, training
from lengthgen.adaptation.base import LargerBase
from lengthgen.adaptation.job import AdaptationJob
from lengthgen.adaptation.options import AdaptListener, AdaptOptions
from lengthgen.pretrained.loading import load_pretrained
from lengthgen.pretrained.snippets import adapt_command
from lengthgen.probe import precision
from tests.adaptation.conftest import TRAINED, sentences
from tests.support.commands import command, snapshot
from tests.support.families import NAMES
from tests.support.probes import save_model
from tests.support.processes import Command
from tests.support.simulated_gpu import GPU
from tests.support.tiny_models import CHAT, LLAMA3, LONGROPE

pytestmark = pytest.mark.usefixtures("blank_figures")
LENGTH = 512
WITHOUT_ROPE = ["gpt2", "opt", "bloom", "mpt"]


def arguments(source, text, out, *others, steps=8):
    return [
        "adapt",
        source,
        "--length",
        LENGTH,
        "--text",
        text,
        "--out",
        out,
        "--steps",
        steps,
        "--device",
        "cpu",
        *others,
    ]


def weights(folder):
    return load_file(folder / "model.safetensors")


@torch.no_grad()
def plain_loss(folder, length, **config):
    """By transformers alone, on the last 32 bytes of new sentences."""
    model = AutoModelForCausalLM.from_pretrained(folder, **config)
    texts = [sentences(200 + row, 40)[-length:] for row in range(8)]
    rows = torch.tensor(AutoTokenizer.from_pretrained(folder)(texts)["input_ids"])
    return float(model(rows, labels=rows.where(torch.arange(length) >= length - 32, -100)).loss)


@pytest.mark.parametrize("lora", [0, 8])
def test_a_model_that_fails_on_long_inputs_is_repaired(source, text, tmp_path, lora):
    before = snapshot(source)
    out = tmp_path / "long"
    result = lg.adapt(source, LENGTH, out, text=text, steps=200, lora=lora, device="cpu")
    assert result.better, result.verdict
    usual = plain_loss(source, TRAINED)
    rope = {"rope_type": "default", "rope_theta": 1e4 * 8 ** (16 / 14)}
    untrained = min(plain_loss(source, LENGTH), plain_loss(source, LENGTH, rope_parameters=rope))
    assert plain_loss(out, LENGTH) - usual < 0.7 * (untrained - usual)
    assert plain_loss(out, TRAINED) < usual + 0.1
    assert snapshot(source) == before
    assert [path.name for path in tmp_path.iterdir()] == ["long"]

    old, new = weights(source), weights(out)
    changed = {name for name in old if not old[name].equal(new[name])}
    assert (new.keys(), changed) == (old.keys(), {name for name in old if "self_attn" in name})
    unsteered = [name for name in changed if "v_proj" in name or "o_proj" in name]
    ranks = {int(torch.linalg.matrix_rank(new[name] - old[name], rtol=1e-4)) for name in unsteered}
    assert ranks == {8} if lora else min(ranks) > 8
    config = json.loads((out / "config.json").read_text())
    assert config["rope_parameters"] == pytest.approx(rope)
    assert config["max_position_embeddings"] == LENGTH
    card = (out / "README.md").read_text()
    assert result.verdict in card
    assert result.verdict.replace("'", "&#39;") in result.report.read_text()
    assert (out / "LICENSE").read_text() == "Some terms."
    assert str(source.parent) not in card + (out / "adapt.json").read_text()


def test_only_the_test_reads_more_than_the_trained_length(source, text, tmp_path, monkeypatch):
    seen = []
    forward = LlamaModel.forward

    def watched(self, input_ids, **given):
        seen.append(input_ids.shape[1])
        return forward(self, input_ids, **given)

    def stop(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(LlamaModel, "forward", watched)
    monkeypatch.setattr(exam.Exam, "score", stop)
    assert command(*arguments(source, text, tmp_path / "out", steps=24)).code == 130
    assert TRAINED // 2 < max(seen) <= TRAINED


def test_a_model_that_is_no_better_is_kept_and_exits_with_1(text, tmp_path):
    random = save_model(tmp_path / "random", "llama", max_position_embeddings=TRAINED, initializer_range=0.01)
    code, shown, err = command(*arguments(random, text, tmp_path / "out"))
    assert (code, "no better than its source" in shown) == (1, True), err
    assert "no better" in (tmp_path / "out/README.md").read_text()
    assert "this will take up to about" in err.splitlines()[0]


def test_training_stops_once_the_forecast_is_good(source, text, tmp_path):
    random = save_model(tmp_path / "random", "llama", max_position_embeddings=TRAINED, initializer_range=0.01)
    progress = lg.adapt(random, LENGTH, tmp_path / "easy", text=text, steps=32, device="cpu").record.progress
    assert (progress.step, len(progress.forecasts)) == (4, 1)
    progress = lg.adapt(source, LENGTH, tmp_path / "hard", text=text, steps=16, device="cpu").record.progress
    assert (progress.step, len(progress.forecasts)) == (16, 8)


@pytest.mark.parametrize(
    ("owner", "name", "calls"),
    [(training.AdaptationTrainer, "_step", 5), (exam.Exam, "score", 5), (exam.Exam, "score", 11)],
)
def test_an_interrupted_adaptation_resumes_to_the_same_bits(source, text, tmp_path, monkeypatch, owner, name, calls):
    monkeypatch.setattr(training, "_SAVE_SECONDS", 0)
    whole = command(*arguments(source, text, tmp_path / "whole"))
    original = getattr(owner, name)
    count = []

    def counted(*given):
        count.append(1)
        if len(count) == calls + 1:
            raise KeyboardInterrupt
        return original(*given)

    monkeypatch.setattr(owner, name, counted)
    out = tmp_path / "out"
    code, _, err = command(*arguments(source, text, out))
    assert (code, "same command" in err, out.exists()) == (130, True, False)
    assert "with --seed 0" in command(*arguments(source, text, out, "--seed", 1)).err
    monkeypatch.setattr(training, "CURVATURE_LESSONS", 2)  # as on another device, the moments would now differ
    resumed = command(*arguments(source, text, out))
    assert "resuming from step" in resumed.err
    assert len(count) == 1 + (8 if name == "_step" else 12)
    assert resumed.out.replace(str(out), str(tmp_path / "whole")) == whole.out
    assert (out / "model.safetensors").read_bytes() == (tmp_path / "whole/model.safetensors").read_bytes()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "whole"]


def test_a_finished_folder_is_shown_again_and_never_replaced(source, text, tmp_path):
    out = tmp_path / "out"
    first = command(*arguments(source, text, out))
    before = snapshot(out)
    assert command(*arguments(source, text, out))[:2] == first[:2]
    code, _, err = command(*arguments(source, text, out, steps=9))
    assert (code, "with --steps 8" in err) == (2, True)
    assert snapshot(out) == before


def test_two_processes_equal_a_batch_of_two(source, text, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        group = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(unused.getsockname()[1])}
    ranks = [Command(arguments(source, text, tmp_path / "two"), tmp_path / f"{n}.log", RANK=n, **group) for n in "01"]
    alone = command(*arguments(source, text, tmp_path / "one", "--batch", 2))
    assert [rank.wait() for rank in ranks] == [alone.code, 0], ranks[0].output + ranks[1].output
    assert ["Report:" in rank.output for rank in ranks] == [True, False]
    old, one, two = weights(source), weights(tmp_path / "one"), weights(tmp_path / "two")
    for name in old:
        assert (two[name] - one[name]).norm() <= 0.02 * (one[name] - old[name]).norm()


@pytest.mark.parametrize(
    "family", [name for name in NAMES if name not in (*WITHOUT_ROPE, "mistral-sliding")] + ["mistral"]
)
def test_every_family_with_rope_is_saved_as_it_was_trained(family, text, tmp_path, monkeypatch):
    folder = save_model(tmp_path / "source", family, bos=True, max_position_embeddings=TRAINED)
    check_saved_as_trained(folder, text, tmp_path, monkeypatch)


@pytest.mark.parametrize(
    "rope",
    [
        LLAMA3 | {"original_max_position_embeddings": 32},
        LONGROPE | {"original_max_position_embeddings": 32, "factor": 2.0},
        {"rope_type": "linear", "factor": 2.0},
        {"rope_type": "dynamic", "factor": 2.0},
        {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 32},
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_a_scaling_of_the_models_own_no_longer_follows_the_length(rope, text, tmp_path, monkeypatch):
    folder = save_model(tmp_path / "source", "llama", max_position_embeddings=TRAINED, rope_parameters=rope)
    saved = check_saved_as_trained(folder, text, tmp_path, monkeypatch).config.rope_parameters
    assert saved["rope_type"] != "dynamic"
    assert saved.get("short_factor") == saved.get("long_factor")


def test_longrope_keeps_one_table_within_the_length_that_its_config_claims(text, tmp_path, monkeypatch):
    rope = LONGROPE | {"original_max_position_embeddings": 300, "factor": 4.0}
    folder = save_model(tmp_path / "source", "llama", max_position_embeddings=1200, rope_parameters=rope)
    saved = check_saved_as_trained(folder, text, tmp_path, monkeypatch, 1200).config.rope_parameters
    assert saved["short_factor"] == saved["long_factor"] == rope["long_factor"]


def test_the_card_says_that_a_config_has_stayed(text, tmp_path):
    folder = save_model(tmp_path / "source", "llama", max_position_embeddings=2048)
    result = lg.adapt(folder, 1200, tmp_path / "out", text=text, steps=1, device="cpu")
    assert "claims 2,048 tokens already, so it stays as it is" in (result.folder / "README.md").read_text()


def check_saved_as_trained(folder, text, tmp_path, monkeypatch, longest=4 * TRAINED):
    """Plain transformers must give the saved folder the student's logits, on a long input and a short one."""
    trainers = []
    train = training.AdaptationTrainer.train
    monkeypatch.setattr(training.AdaptationTrainer, "train", lambda *given: trainers.append(given[0]) or train(*given))
    monkeypatch.setattr(student, "_STEP", 0.1)
    monkeypatch.setattr(training, "FORECASTS", 1)
    lg.adapt(folder, longest, tmp_path / "out", text=text, steps=3, device="cpu")
    saved = load_pretrained(str(tmp_path / "out"), "cpu", "auto", False)[0]
    assert type(saved) is type(load_pretrained(str(folder), "cpu", "auto", False)[0])
    assert saved.config.get_text_config().max_position_embeddings == longest
    teacher = trainers[0].teacher
    for length in (20, longest):
        row = torch.randint(256, (1, length), generator=torch.Generator().manual_seed(0))
        with torch.no_grad(), teacher.student.in_force(length):
            wanted = teacher.student.model(input_ids=row).logits
        torch.testing.assert_close(saved(input_ids=row).logits, wanted, atol=2e-4, rtol=0)
    assert max(float(difference.abs().max()) for _, difference in trainers[0].student.differences()) > 1e-3
    return saved


@pytest.mark.parametrize(
    ("family", "reason"),
    [
        ("gpt2", "learned table"),
        ("opt", "learned table"),
        ("bloom", "RoPE"),
        ("mpt", "RoPE"),
        ("mistral-sliding", "last 40"),
    ],
)
def test_other_models_are_refused_before_anything_is_written(family, reason, text, tmp_path):
    folder = save_model(tmp_path / "source", family)
    code, _, err = command(*arguments(folder, text, tmp_path / "out"))
    assert (code, "cannot be adapted" in err, reason in err) == (2, True, True), err
    assert list(tmp_path.iterdir()) == [folder]


@pytest.mark.parametrize(("stretch", "factor"), [(0.5, 1), (1.5, 2.25), (2, 4), (3, 4), (16, 16)])
def test_a_small_stretch_gets_a_larger_factor(stretch, factor):
    assert LargerBase(LargerBase.Config(), 1000, int(1000 * stretch)).config.factor == factor


def test_an_instruct_model_keeps_its_template_and_is_tested_through_it(text, tmp_path):
    folder = save_model(tmp_path / "source", "llama", template=CHAT, max_position_embeddings=400, eos_token_id=257)
    AutoModelForCausalLM.from_pretrained(folder).bfloat16().save_pretrained(folder)
    result = lg.adapt(folder, 800, tmp_path / "out", text=text, steps=8, device="cpu")
    assert AutoTokenizer.from_pretrained(result.folder).chat_template == CHAT
    assert {weight.dtype for weight in weights(result.folder).values()} == {torch.bfloat16}
    assert len(result.found("adapted", 800)) == 8

    pair = result.record.progress.replies[1]
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": pair.request}], add_generation_prompt=True)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    output = model.generate(torch.tensor([prompt["input_ids"]]), max_new_tokens=96)[0, len(prompt["input_ids"]) :]
    assert pair.source == tokenizer.decode(output[output != 257]).replace("\ufffd", "")


def test_an_instruct_model_trains_on_its_own_replies(text, tmp_path, monkeypatch):
    folder = save_model(tmp_path / "source", "llama", template=CHAT, max_position_embeddings=400, eos_token_id=257)
    job = AdaptationJob(str(folder), AdaptOptions(length=800, text=str(text), steps=20), tmp_path / "out", "cpu", False)
    turns = [chat.request + chat.reply for chat in job.trainer._chats()]
    imitated = []
    loss = job.trainer.teacher.loss

    def noting(lesson):
        imitated.append(lesson.tokens[lesson.imitated].tolist())
        return loss(lesson)

    monkeypatch.setattr(job.trainer.teacher, "loss", noting)
    job.run(AdaptListener())
    assert any(tokens in turns for tokens in imitated)


def test_an_adaptation_is_the_same_one_in_another_precision(source, text, tmp_path, monkeypatch):
    def begun():
        return AdaptationJob(str(source), AdaptOptions(length=LENGTH, text=str(text)), tmp_path / "out", "cpu", False)

    wide = begun()
    monkeypatch.setattr(precision, "half_precisions", lambda _: ["bf16"])
    monkeypatch.setattr(precision, "_TOLERANCE", 10)
    narrow = begun()
    assert (wide.subject.dtype, narrow.subject.dtype) == ("fp32", "bf16")
    assert narrow.identity == wide.identity


def test_a_long_system_prompt_leaves_room_for_every_chat(text, tmp_path):
    template = "Be brief. " * 45 + CHAT
    folder = save_model(tmp_path / "source", "llama", template=template, max_position_embeddings=2048, eos_token_id=257)
    job = AdaptationJob(str(folder), AdaptOptions(length=4096, text=str(text)), tmp_path / "out", "cpu", False)
    chats = job.trainer._chats()
    assert (len(chats), sum(bool(chat.text) for chat in chats)) == (176, 24)


def test_the_folder_names_none_of_the_users_files(source, text, tmp_path):
    mine = shutil.copytree(text, tmp_path / "mine")
    (mine / "salaries.xlsx").write_bytes(bytes(100))
    assert "salaries" in command(*arguments(source, mine, tmp_path / "out", steps=2)).err
    files = [file for file in (tmp_path / "out").rglob("*") if file.is_file()]
    assert files
    assert [file for file in files if b"salaries" in file.read_bytes()] == []


def test_generation_is_not_limited_to_the_old_length(source, text, tmp_path):
    folder = shutil.copytree(source, tmp_path / "source")
    GenerationConfig(max_length=TRAINED).save_pretrained(folder)
    result = lg.adapt(folder, LENGTH, tmp_path / "out", text=text, steps=2, device="cpu")
    assert GenerationConfig.from_pretrained(result.folder).max_length == LENGTH


def test_loras_start_depends_on_the_seed_and_on_no_devices_generator(source, text, tmp_path):
    def start(seed, other):
        options = AdaptOptions(length=LENGTH, text=str(text), lora=4)
        trainer = AdaptationJob(str(source), options, tmp_path / "out", "cpu", False).trainer
        moments = trainer.find_moments()
        torch.manual_seed(other)
        trainer.student.begin(moments, seed)
        return torch.cat([change.flatten() for change in trainer.student.state().values()])

    assert start(0, 1).equal(start(0, 2))
    assert not start(0, 1).equal(start(1, 1))


def test_wrong_input_is_refused_and_users_files_stay(source, text, tmp_path):
    mine = tmp_path / "mine"
    mine.mkdir()
    (mine / "notes.txt").write_text("A few words.")
    before = snapshot(tmp_path) | snapshot(source)
    out = tmp_path / "out"
    for given, words in [
        (arguments(source, text, mine), "not an empty folder"),
        (arguments(source, text, source / "inside"), "source's folder"),
        (arguments(source, mine, out), "are needed"),
        (arguments(source, tmp_path / "none", out), "does not exist"),
        (arguments(source, text, out, steps=0), "steps"),
        (["adapt", source, "--length", TRAINED, "--out", out], "must be above 64"),
    ]:
        code, _, err = command(*given)
        assert (code, words in err) == (2, True), err
    assert snapshot(tmp_path) | snapshot(source) == before
    assert list(tmp_path.iterdir()) == [mine]


def test_a_dry_run_of_the_command_that_a_probe_prints_writes_nothing(source, text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    printed = shlex.split(adapt_command(str(source), {"length": LENGTH, "train_length": 48}, ["--no-template"]))[1:]
    code, _, err = command(*printed, "--text", text, "--dry-run")
    assert (code, "GB of memory" in err, list(tmp_path.iterdir())) == (0, True, []), err


def test_a_file_of_the_users_in_the_work_folder_stays(source, text, tmp_path):
    (tmp_path / "out.unfinished").mkdir()
    (tmp_path / "out.unfinished/notes.txt").write_text("mine")
    lg.adapt(source, LENGTH, tmp_path / "out", text=text, steps=2, device="cpu")
    assert [path.name for path in (tmp_path / "out.unfinished").iterdir()] == ["notes.txt"]


@pytest.mark.parametrize("lora", [0, 4])
def test_a_simulated_gpu_gives_the_scores_of_the_cpu(source, text, tmp_path, gpus, monkeypatch, lora):
    monkeypatch.setattr(precision, "half_precisions", lambda _: [])
    results = [
        lg.adapt(source, 128, tmp_path / str(n), text=text, steps=3, lora=lora, device=str(on))
        for n, on in enumerate([GPU, "cpu"])
    ]
    found, wanted = ([row["value"] for row in result.rows] for result in results)
    assert found == pytest.approx(wanted, abs=0.01)
    assert gpus.work
