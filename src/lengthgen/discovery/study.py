"""Goes from a file of pairs to a folder with its rule and a study that trains on the rule, and runs the study."""

import json
import math
from pathlib import Path

from lengthgen.data.documents import locate
from lengthgen.data.pair_files import Fields, read_pairs
from lengthgen.discovery import explanation
from lengthgen.discovery.evidence import gather
from lengthgen.discovery.finding import find_rule
from lengthgen.discovery.fitting import Fit
from lengthgen.discovery.oracle import Function, find_function
from lengthgen.errors import DamagedError, InputError, under
from lengthgen.store.files import write_bytes
from lengthgen.store.folders import StudyFolder
from lengthgen.store.outputs import Outputs
from lengthgen.study import stages
from lengthgen.study.file import Overrides, read_study
from lengthgen.study.summary import Results
from lengthgen.tasks.rule import Rule, RuleFile
from lengthgen.tasks.rule_task import stencil_of

RULE = "rule.json"
TEXT = "rule.txt"
STUDY = "study.toml"
_NAMED_EXCEPTIONS = 20
_STEPS = {100: 600, 2000: 1500, 40_000: 3000, math.inf: 10_000}
"""The training steps for a table with fewer contexts than each key."""


def discover(
    pairs: str | Path,
    overrides: Overrides = (),
    *,
    out: str | Path,
    oracle: str | Function | None = None,
    prompt_field: str = "prompt",
    answer_field: str = "answer",
    jobs: int | None = None,
    device: str = "auto",
) -> Results:
    """Find which characters decide each character of the answers in a file, and train a model that reads those.

    The first of the `notices` is the rule in words. If there is none, an `InputError` says why.

    Args:
        pairs: A JSON Lines or CSV file, as the `pairs` task reads it.
        overrides: Changes to the study, such as `["seeds=5"]`.
        out: The study's folder.
        oracle: A function from a prompt to its answer, or "file.py:function". It is asked for the examples that the
            pairs lack, and for tests of length 1,000.
        prompt_field: The column or key of the prompt.
        answer_field: The column or key of the answer.
        jobs: Runs at once. By default one per core or GPU.
        device: "auto", "cpu", "cuda", "cuda:N" or "mps".
    """
    out = Path(out).expanduser()
    notices = prepare(Path(pairs), out, Fields(prompt_field, answer_field), oracle, overrides)
    results = stages.run(out / STUDY, overrides, out=out, jobs=jobs, device=device)
    results.notices[:0] = notices
    return results


def prepare(file: Path, out: Path, fields: Fields, oracle: str | Function | None, overrides: Overrides) -> list[str]:
    """Find the rule, and write it and its study to a folder. Nothing is written unless there is a rule.

    Return the rule in words, followed by any notices on the file.
    """
    read_study({"task": "rule", "methods": {"discovered": {}}}, overrides)  # their form is checked before the search
    with under("oracle"):
        function = find_function(oracle) if isinstance(oracle, str) else oracle
    folder = StudyFolder(out)
    notices: list[str] = []
    with folder.claimed():
        folder.refuse_if_foreign()
        taken = [name for name in (STUDY, TEXT) if (out / name).exists()]
        if taken and not (out / RULE).exists():
            raise InputError(f"{out} already holds a {taken[0]}. Choose another --out.")
        pairs = gather(read_pairs(locate(str(file), Path()), fields, notices))
        found = find_rule(pairs, function)
        stored = _rule_file(found, has_oracle=function is not None)
        _require_same(folder, stored)
        stored.write(out / RULE)
        Outputs(out).write(out / TEXT, (_describe(found, stored.notes, brief=False) + "\n").encode())
        if not (out / STUDY).exists():  # it is the user's to edit
            write_bytes(out / STUDY, _study_text(stored.rule, min(stored.tests)).encode())
    return [_describe(found, stored.notes, brief=True), *notices]


def _rule_file(found: Fit, has_oracle: bool) -> RuleFile:
    """Put a rule together with its tests, its notes and its doubts."""
    tests = {}
    for length, cases in found.evidence.tests.items():
        # No model could be scored on an answer that the rule's form cannot hold.
        writable = [case for case in cases if case.is_writable(found.rule.alignment.form)]
        if writable:
            tests[length] = writable
    if not tests:
        raise InputError("too few pairs: none is left for a test")
    found.evidence.tests = tests
    pairs = {length: [(case.pair.prompt, case.pair.answer) for case in cases] for length, cases in tests.items()}
    return RuleFile(found.rule, pairs, explanation.notes(found), found.doubts(has_oracle))


def _require_same(folder: StudyFolder, wanted: RuleFile) -> None:
    """Refuse to replace the rule of a study, or a file that is not ours. A damaged rule is written again."""
    try:
        stored = RuleFile.read(folder.path / RULE)
        same = (stored.rule, stored.tests) == (wanted.rule, wanted.tests)
    except FileNotFoundError:
        same = not folder.manifest_file.exists()
    except DamagedError:
        same = (folder.path / TEXT).exists()
    if not same:
        raise InputError(
            f"{folder.path} holds another study, or the rule of other pairs or of another oracle. Nothing was changed; "
            "choose another --out."
        )


def _describe(found: Fit, notes: list[str], brief: bool) -> str:
    """The rule in words. If `brief`, only the first pairs that break it are named, each by a few of its lines."""
    sentences = [f"{note[0].upper()}{note[1:]}." for note in notes]
    # The worked example takes the place of the second note, which lists the taps.
    paragraphs = [f"Found a rule. {sentences[0]}", explanation.worked_example(found), "\n".join(sentences[2:])]
    exceptions = sorted(found.exceptions, key=lambda pair: pair.lines)
    if brief:
        named = [explanation.located(pair) for pair in exceptions[:_NAMED_EXCEPTIONS]]
    else:
        named = [explanation.located(pair, most_lines=None) for pair in exceptions]
    if len(named) < len(exceptions):
        named.append(f"and {len(exceptions) - len(named):,} more, which {TEXT} lists")
    if named:
        paragraphs.append("\n  ".join(["These pairs break the rule:", *named]))
    return "\n\n".join(paragraphs)


def _study_text(rule: Rule, train_length: int) -> str:
    """Write a study whose model and steps grow with the rule's table."""
    steps = next(steps for below, steps in _STEPS.items() if len(rule.table) < below)
    characters = len(set(rule.shown))
    return f"""\
# Trains one layer to follow the rule in {RULE}, which {TEXT} explains.
name = "discovered"
seeds = 2
caption = "The fields, the IDs and the stencil were found in the pairs. The model learned the rule's table"

[task]
kind = "rule"
path = "{RULE}"
train_length = {train_length}

[model]
layers = 1
heads = 8
width = {64 if characters <= 40 else 128}
feed_forward = 256

[train]
steps = {steps}
batch_size = 256
learning_rate = 8e-3
betas = [0.9, 0.98]
final_rate = 0.01

[eval]
examples = 500
certify = true

[methods.discovered]
ids = "coupled"
encoding = {{ kind = "offset-table", gain = 1, focus = 10 }}  # each head starts on a tap of its own
pattern = {{ kind = "stencil", offsets = {json.dumps(stencil_of(rule.alignment.taps))} }}
"""
