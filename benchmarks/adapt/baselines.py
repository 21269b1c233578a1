"""Trains Pythia-70m for 8,192 tokens in one way, for a given time on one core, and adds a real test to baselines.csv.

Usage: python benchmarks/adapt/baselines.py WAY... --seconds 60 240 [--scales 1 4 16] [--seed N]
Every way has the base, the trained weights and the optimizer of `adapt`, whose step a scale multiplies. The time to
whiten is left out for all. `stock`, `yarn` and `rerope` are not trained. A row that the file has is not made again,
so empty the file after a change to `adapt`.
"""

import argparse
import csv
import tempfile
import time
from dataclasses import replace
from itertools import chain, product
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from lengthgen.adaptation.job import AdaptationJob
from lengthgen.adaptation.lessons import LessonWriter
from lengthgen.adaptation.options import AdaptOptions
from lengthgen.adaptation.training import MIXES
from lengthgen.devices import without_denormals
from lengthgen.pretrained.loading import load_pretrained
from lengthgen.pretrained.methods import EXTENSIONS
from lengthgen.pretrained.self_check import SelfCheck

SHEET = Path(__file__).with_name("baselines.csv")
MODEL = "EleutherAI/pythia-70m"
LENGTH = 8192
CONTEXTS = 4
WARM_UP = 0.05
SCORED_SHARE = 4
"""Of a long input's tokens, one in so many is scored, since the output layer is most of this model."""
UNTRAINED = ("stock", "yarn", "rerope")


def stand_ins(trainer, rng):
    (lesson,) = trainer.lessons.write(rng, MIXES["reaching"])
    return trainer.teacher.loss(lesson)


def gaps_alone(trainer, rng):
    """The same lessons and loss, with no token standing for others."""
    (lesson,) = trainer.lessons.write(rng, MIXES["reaching"])
    layout = lesson.layout._replace(stands_for=np.minimum(lesson.layout.stands_for, 1))
    return trainer.teacher.loss(lesson._replace(layout=layout))


def pose(trainer, rng):
    """Zhu et al., arXiv 2309.10400: the trained length in two chunks, with a skip in the text and in the positions."""
    size = trainer.subject.trained
    positions = np.arange(size)
    positions[rng.integers(1, size) :] += rng.integers(LENGTH - size + 1)
    return next_token_loss(trainer, passage(trainer, rng)[positions], positions, rng)


def long_text(trainer, rng):
    return next_token_loss(trainer, passage(trainer, rng), np.arange(LENGTH), rng)


class WholeLessonWriter(LessonWriter):
    """Leaves out no token, since each sampled stretch has room for all."""

    def _lay_out(self, *arguments):
        return LessonWriter._lay_out(replace(self, size=100 * LENGTH), *arguments)


def long_recall(trainer, rng):
    """Really long inputs with the lines and questions of `adapt`, where the answers weigh as much as the text."""
    lesson = WholeLessonWriter(**vars(trainer.lessons) | {"size": LENGTH}).recall(rng)
    assert len(lesson.tokens) == LENGTH
    return next_token_loss(trainer, lesson.tokens, lesson.layout.positions, rng, lesson.recalled)


WAYS = {"stand-ins": stand_ins, "gaps-alone": gaps_alone, "pose": pose, "long": long_text, "long-recall": long_recall}


def passage(trainer, rng):
    text = trainer.lessons.text
    return text[rng.integers(len(text) - LENGTH) :][:LENGTH]


def next_token_loss(trainer, tokens, positions, rng, answers=None):
    student = trainer.teacher.student
    tokens = torch.from_numpy(tokens).long()
    inputs = {"input_ids": tokens[None], "position_ids": torch.from_numpy(positions)[None]}
    with student.in_force(LENGTH), student.accelerated(len(tokens)):
        features = student.model.base_model(**inputs, attention_mask=torch.ones(1, len(tokens))).last_hidden_state[0]
    scored = [rng.choice(np.arange(1, len(tokens)), len(tokens) // SCORED_SHARE, replace=False)]
    if answers is not None:
        scored.append(answers)
    return sum(cross_entropy(student.project(features[slots - 1]), tokens[slots]) for slots in scored)


def train(trainer, way, seconds, scale, rng):
    """Return the number of steps, and their seconds. The last may end after the time is up."""
    trainer.student.begin(trainer.find_moments(), trainer.subject.options.seed)
    started = time.process_time()
    steps = 0
    done = 0.0
    while done < 1:
        way(trainer, rng).backward()
        trainer.student.take_gradients()
        steps += 1
        reached = (time.process_time() - started) / seconds
        trainer.student.step(scale * min(reached / WARM_UP, 1 - done))
        done = reached
    return [steps, round(done * seconds)]


def run(way, seconds, scale, seed):
    """Return the steps, their seconds, and the test's figures on short and long inputs."""
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder)
        job = AdaptationJob(MODEL, AdaptOptions(length=LENGTH, contexts=CONTEXTS, seed=seed), out, "cpu", False)
        subject = job.subject
        check = subject.check
        figures = [0, 0]
        if way in UNTRAINED:
            subject.stock = EXTENSIONS.choose(way).build(subject.trained, LENGTH)
        else:
            figures = train(job.trainer, WAYS[way], seconds, scale, np.random.default_rng(seed))
            job.save(out)
            check = SelfCheck(load_pretrained(folder, "cpu", "fp32", trust_code=False)[0])
        scores = [job.exam.score("adapted", check, *context) for context in job.exam.contexts()]
    for length in (subject.short, LENGTH):
        own = [score for score in scores if score.length == length]
        figures.append(f"{np.mean([score.loss for score in own]):.4f}")
        figures.append(f"{np.mean(list(chain(*(score.found for score in own)))):.4f}")
    return figures


def main(given):
    for seconds, way, scale in product(given.seconds, given.ways, given.scales):
        key = [way, str(seconds), f"{scale:g}", str(given.seed)]
        if key not in [row[:4] for row in csv.reader(SHEET.read_text("utf-8").splitlines())]:
            figures = run(way, seconds, scale, given.seed)
            with SHEET.open("a", encoding="utf-8", newline="") as file:
                csv.writer(file, lineterminator="\n").writerow(key + figures)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("ways", nargs="+", choices=[*WAYS, *UNTRAINED])
    parser.add_argument("--seconds", type=int, nargs="+", required=True, help="0 for an untrained way")
    parser.add_argument("--scales", type=float, nargs="+", default=[1.0])
    parser.add_argument("--seed", type=int, default=0)
    torch.set_num_threads(1)
    with without_denormals():
        main(parser.parse_args())
