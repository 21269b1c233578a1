"""Which pairs are trained on and tested, and what a study on pairs stores and says."""

import json
import shutil
from collections import Counter

import numpy as np
import pytest
import torch

import lengthgen as lg
from lengthgen.evaluation import EvalConfig, evaluator_for
from lengthgen.evaluation.predictor import Prediction
from lengthgen.store.folders import StudyFolder
from lengthgen.study.file import read_study
from lengthgen.tasks import Size
from tests.support.commands import command, write_study
from tests.support.studies import plan_of
from tests.support.tasks import make_task, spelled

RNG = np.random.default_rng(0)
WORDS = ["".join(RNG.choice(list("01$→"), length)) for length in (1, 3, 5, 8) for _ in range(60)]
STUDY = '[task]\nkind = "pairs"\npath = "pairs.jsonl"\ntrain_length = 5\n[methods.a]\nencoding = "rope"\n'


def write_pairs(path, words=WORDS):
    path.write_text("".join(json.dumps({"prompt": word, "answer": word[::-1]}) + "\n" for word in words))


def pairs_task(folder, **options):
    write_pairs(folder / "pairs.jsonl")
    task = make_task("pairs", **{"path": "pairs.jsonl", "train_length": 5} | options)
    task.prepare(folder, folder / "cache")
    return task


def plan_for(folder, *changes):
    study = read_study(write_study(folder, STUDY), changes)
    return plan_of(study, folder / "out")


def prompts(task, sequences):
    texts = [text.removeprefix("<s>").removesuffix("<s>").split("<sep>") for text in spelled(task, sequences)]
    assert all(answer == prompt[::-1] for prompt, answer in texts)
    assert sequences.target.sum(1).tolist() == [len(answer) + 1 for _, answer in texts]
    return [prompt for prompt, _ in texts]


def scored_prompts(task, length, **options):
    found = []

    class Recorder:
        def predict(self, sequences, rng):
            found.extend(prompts(task, sequences))
            return Prediction(np.zeros(sequences.tokens[:, 1:].shape), sequences.tokens[:, 1:])

    cell = evaluator_for(task)(task, EvalConfig(draw_more=False, **options)).score(Recorder(), Size(length))
    assert cell.examples["exact_match"] == len(found)
    return found


@pytest.mark.parametrize("validation", [False, True])
def test_every_prompt_has_one_use(validation, tmp_path):
    task = pairs_task(tmp_path, held_out=0.25, validation=validation)
    trained = set(prompts(task, task.training_batch(np.random.default_rng(0), 1500)))
    tested = [prompt for length in (1, 3, 5, 8) for prompt in scored_prompts(task, length)]
    validated = [prompt for n in (1, 3, 5, 8) if validation for prompt in scored_prompts(task, n, split="validation")]
    assert sorted([*trained, *tested, *validated]) == sorted(set(WORDS))
    total = Counter(map(len, set(WORDS)))
    quarter = {length: -(-count // 4) for length, count in total.items()}
    assert Counter(map(len, tested)) == quarter | {8: total[8] - validation * quarter[8]}
    assert Counter(map(len, validated)) == (quarter if validation else {})
    assert max(map(len, trained)) == 5 and task.footprint(None).tokens == 12


def test_methods_with_other_splits_share_their_tests_and_a_seed_draws_others(tmp_path):
    tasks = [pairs_task(tmp_path, train_length=length, validation=length == 3) for length in (3, 5, 8)]
    first, *others = (scored_prompts(task, 8, examples=5) for task in tasks)
    assert others == [first] * 2 and set(scored_prompts(tasks[0], 8, examples=5, seed=1)) != set(first)


def test_bins_one_length_and_a_training_length_that_no_pair_has(tmp_path):
    assert set(map(len, scored_prompts(pairs_task(tmp_path, min_length=4, bin_width=5), 5))) == {5}
    records = plan_for(tmp_path, "task.train_length=4").records()
    assert (records["a"].train_length, records["a"].spec.eval["lengths"]) == (3, [3, 5, 8])
    task, rng = pairs_task(tmp_path, bin_width=3, one_length=True), np.random.default_rng(0)
    assert set(map(len, scored_prompts(task, 5))) == {3, 5}
    assert {frozenset(map(len, prompts(task, task.training_batch(rng, 9)))) for _ in range(30)} == {
        frozenset([length]) for length in (1, 3, 5)
    }


def test_a_study_on_pairs(tmp_path, blank_figures):
    """It gives the same run from a spreadsheet's file, mends its copy of the pairs, and notices a change."""
    write_pairs(tmp_path / "pairs.jsonl")
    study, out = write_study(tmp_path, STUDY), tmp_path / "out"
    first = command("run", study, "seeds=1", "--out", out)
    counts = Counter(map(len, set(WORDS)))
    for text in (" ".join(first.err.split()), (out / "report.html").read_text("utf-8")):
        assert f"{-(-counts[5] // 10)} at 5, {counts[8]} at 8" in text and "no held-out prompt occurs" in text
    rows = [f"{word};{word[::-1]}" for word in sorted(WORDS)]
    (tmp_path / "saved.csv").write_text("\r\n".join(["Words;", ";", "Prompt;Answer", *rows]), "utf-8-sig")
    command("run", study, "seeds=1", "task.path=saved.csv", "--out", tmp_path / "saved")
    weights = [lg.load(folder / "runs/a-seed0").state_dict() for folder in (out, tmp_path / "saved")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)

    wanted = lg.load(out / "runs/a-seed0").evaluate(8)
    for file in sorted((out / "corpus").glob("*/*")):
        whole = file.read_bytes()
        file.write_bytes(whole[:-3])
        assert lg.load(out / "runs/a-seed0").evaluate(8) == wanted and file.read_bytes() == whole
    write_pairs(tmp_path / "pairs.jsonl", WORDS[1:])
    again = command("run", study, "seeds=1", "--out", out)
    assert again.code == 2 and "file of pairs that has changed" in " ".join(again.err.split())
    shutil.rmtree(out / "corpus")
    model = lg.load(out / "runs/a-seed0")
    assert set(model.solve("01$")) <= set("01$→…<sep>")
    with pytest.raises(lg.InputError, match="has changed since"):
        model.evaluate(8)
    with pytest.raises(lg.InputError, match="no pair has the characters 'x'"):
        model.solve("0x")


def test_leaks_conflicts_and_new_characters_are_named(tmp_path):
    write_pairs(tmp_path / "pairs.jsonl")
    write_pairs(tmp_path / "tests.jsonl", [WORDS[60], WORDS[120], WORDS[121], "0000z", WORDS[-1]])
    with (tmp_path / "pairs.jsonl").open("a") as file:
        file.write(json.dumps({"prompt": WORDS[-2], "answer": "0"}))
    changes = ["task.test_path=tests.jsonl", "task.strict_tests=false"]
    said = command("run", write_study(tmp_path, STUDY), *changes, "--dry-run").err
    for part in (
        "training has 180 pairs",
        "by memory: 2 of 3 at 5, 1 of 1 at 3",
        "lines 239 and 241",
        "characters 'z'",
    ):
        assert part in " ".join(said.split())
    assert "no held-out prompt" not in said


def test_a_file_of_longer_tests_and_one_method_that_chooses(tmp_path):
    """The training length is held out, no long test is lost or chosen on, and all methods have one split."""
    write_pairs(tmp_path / "pairs.jsonl")
    write_pairs(tmp_path / "tests.jsonl", [*WORDS[-50:], *(word + "0" for word in WORDS[-12:])])
    plan = plan_for(tmp_path, "task.test_path=tests.jsonl", "methods.b={encoding = 'none', train.select = 5}")
    assert [record.spec.eval["lengths"] for record in plan.records().values()] == [[5, 8, 9]] * 2
    train, validation, test = (set(rows["prompt"]) for rows in plan.methods["a"].task.split)
    assert plan.methods["a"].task is plan.methods["b"].task and validation and not (train | validation) & test
    assert (
        len(evaluator_for(plan.methods["a"].task)(plan.methods["a"].task, EvalConfig()).diagnosis_inputs(9, 64)) == 12
    )


def test_what_an_earlier_run_has_seen_or_was_chosen_on_is_carried_on(tmp_path, blank_figures):
    write_pairs(tmp_path / "pairs.jsonl")
    later = "".join(
        f'[methods.{name}]\ntask.train_length = {length}\ntrain.start_from = "method:{source}"\n'
        for name, length, source in (("b", 3, "a"), ("c", 3, "b"), ("longer", 8, "a"))
    )
    results = lg.run(write_study(tmp_path, STUDY + "train.select = 8\n" + later), ["seeds=1"], out=tmp_path / "out")
    notes = {name: " ".join(record.notes) for name, record in StudyFolder(tmp_path / "out").manifest().methods.items()}
    assert [name for name in notes if "no held-out prompt" in notes[name]] == ["a", "longer"]
    assert [notice[0] for notice in results.notices if "may hold the text" in notice] == ["b", "c"]
    assert "validation examples of length 8" in notes["c"]


def test_a_tuned_method_is_not_tested_on_the_pairs_that_chose_it(tmp_path, blank_figures):
    write_pairs(tmp_path / "pairs.jsonl")
    tune = "[tune]\nseeds = [100]\nspace.train.learning_rate = [1e-3, 1e-2]"
    results = lg.run(write_study(tmp_path, STUDY + tune), overrides=["seeds=1", "eval.examples=99"], out=tmp_path / "o")
    assert {row["examples"] for row in results.rows if row["length"] == 8} == {54}


@pytest.mark.parametrize("ids", ["abacus", "randomized", "random-start"])
def test_solve_writes_what_a_full_pass_would(ids, tmp_path, blank_figures):
    """The answers mix digits with other signs, so Abacus's IDs depend on what is written."""
    write_pairs(tmp_path / "pairs.jsonl")
    study = write_study(tmp_path, STUDY.replace('"rope"', f'"learned"\nids = "{ids}"'))
    lg.run(study, overrides=["seeds=1", "train.steps=60", "train.learning_rate=1e-2"], out=tmp_path / "out")
    model = lg.load(tmp_path / "out/runs/a-seed0")
    task, predictor = model._stored.task, model._predictor
    for word in WORDS[120:126] + WORDS[-1:]:
        answer = model.solve(word)
        if ids != "randomized":  # whose IDs depend on the room that was left
            frame = task.frame(word, [task.codes[sign] for sign in answer.removesuffix("…")[: len(word)]])
            guesses = predictor.predict(frame, np.random.default_rng(0)).guess[frame.target[:, 1:]]
            assert answer.startswith("".join(task.spell(guesses)).removesuffix("<s>"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("eval.lengths=[5,7]", "eval.lengths: no held-out pair has a length of 7. The nearest that have some are 1, 3"),
        ("task={train_length = 2, min_length = 2}", "task.train_length: no pair has a length from 2 to 2"),
        ("train.hard_share=0.5", "no hard examples"),
        ("eval.shifts.x.held_out=0.2", "cannot be shifted"),
        ("eval.split=validation", "set task.validation"),
        ("task.test_path=none.csv", "task.test_path: "),
        ("ids=coupled", "coupled"),
    ],
)
def test_refusals(change, message, tmp_path):
    write_pairs(tmp_path / "pairs.jsonl")
    outcome = command("run", write_study(tmp_path, STUDY), change, "--dry-run")
    assert outcome.code == 2 and message in " ".join(outcome.err.split())


def test_tested_prompts_are_left_out_of_training(tmp_path):
    tested = {*WORDS[60:63], *WORDS[120:140], WORDS[-1]}
    write_pairs(tmp_path / "tests.jsonl", tested)
    task = pairs_task(tmp_path, test_path="tests.jsonl")
    trained = set(prompts(task, task.training_batch(np.random.default_rng(0), 3000)))
    assert trained == set(WORDS[:180]) - tested
    assert f"{sum(word in tested for word in WORDS[:180])} pairs are left out" in task.reading_notices()[0]
    with pytest.raises(lg.InputError, match=r"test_path: .*nothing to train on"):
        pairs_task(tmp_path, test_path="pairs.jsonl")


def test_a_prompt_with_two_lengths_is_not_both_trained_on_and_tested(tmp_path):
    rows = [f"{word},{word[::-1]},{length}" for word in WORDS[120:] for length in (1, 2)]
    (tmp_path / "own.csv").write_text("\n".join(["prompt,answer,n", *rows[:-20], *rows[-20::2]]))
    task = pairs_task(tmp_path, path="own.csv", length_field="n", train_length=1)
    trained = set(prompts(task, task.training_batch(np.random.default_rng(0), 500)))
    assert trained and trained.isdisjoint(scored_prompts(task, 2))


def test_the_bin_of_a_longer_test_takes_no_training_length(tmp_path):
    assert set(map(len, scored_prompts(pairs_task(tmp_path, bin_width=5), 8))) == {8}
    assert set(map(len, scored_prompts(pairs_task(tmp_path, bin_width=5, strict_tests=False), 8))) == {5, 8}
