"""Commands on one trained model."""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from lengthgen.cli.flags import Device, OneMethod, OnlyMethod, Run, Trust, read_eval
from lengthgen.errors import InputError
from lengthgen.metrics import describe_metric, in_report_order

if TYPE_CHECKING:
    from lengthgen.evaluation import DecoderPredictor
    from lengthgen.report.kit.tables import Table
    from lengthgen.runs.measuring import RunMeasurer
    from lengthgen.runs.stored import StoredRun
    from lengthgen.store.run_folder import RunFolder
    from lengthgen.store.run_records import LengthScores

_MOST_INPUT = 1 << 27
_MOST_DIAGNOSED = 1 << 14
"""The tokens of the longest test that `diagnose` takes unasked."""


def evaluate(
    run: Run,
    /,
    *,
    lengths: str,
    examples: int | None = None,
    find_break: bool = False,
    mistakes: Path | None = None,
    method: OnlyMethod = None,
    device: Device = "auto",
    trust_code: Trust = False,
) -> None:
    """Score a trained model at more lengths, and add them to its study's report.

    Args:
        lengths: Separated by commas: 100,200 or 4k,1e6.
        examples: For each length. By default as in the study; any other number stays out of its report.
        find_break: Stop at the first length that fails, and search below it for the last that passes.
        mistakes: Write every wrong example of these tests to this CSV file.
    """
    from lengthgen.cli.terminal import show_table
    from lengthgen.evaluation.exact_match import ExactMatchEvaluator, WrongExample
    from lengthgen.report.kit.tables import write_csv
    from lengthgen.store.outputs import Outputs
    from lengthgen.study import breaks
    from lengthgen.tasks import Size

    changes = read_eval(lengths=lengths, examples=examples)
    if mistakes:
        mistakes = mistakes.expanduser()
        Outputs(mistakes.parent).require_free(mistakes)
    wrong = []
    with _measuring(run, method, device, trust_code, changes, every_method=True) as measurers:
        for measurer in measurers:
            evaluator = measurer.evaluator
            if mistakes and not isinstance(evaluator, ExactMatchEvaluator):
                raise InputError("a language model's tests have no wrong examples", "--mistakes")
            if find_break:
                search = breaks.find_break(measurer)
                cells = search.tried
                show_table(_scores_table(measurer, cells))
                print(f"{measurer.stored.name}: {search.verdict(measurer.stored.record.unit)}")
            else:
                sizes = [Size(length) for length in evaluator.lengths]
                measurer.score(sizes)
                cells = [measurer.scores.cells[size] for size in sizes]
                show_table(_scores_table(measurer, cells))
            if mistakes and isinstance(evaluator, ExactMatchEvaluator):
                for cell in cells:
                    wrong += [(measurer.stored.name, *each) for each in evaluator.wrong_examples(measurer.model, cell)]
    if mistakes:
        write_csv(mistakes, ("method", *WrongExample._fields), wrong)
        print(f"Wrong examples: {len(wrong):,}, in {mistakes}")


def _scores_table(measurer: "RunMeasurer", cells: list["LengthScores"]) -> "Table":
    from lengthgen.report.choices import how_chosen
    from lengthgen.report.kit.tables import Table, number

    metrics = in_report_order(name for cell in cells for name in cell.metrics)
    rows = []
    for cell in cells:
        values = [number(cell.metrics.get(name), describe_metric(name).bounded) for name in metrics]
        count = f"out of range: {cell.out_of_range}" if cell.out_of_range else f"{cell.examples[metrics[0]]:,}"
        rows.append([f"{cell.length:,}", *values, count])
    note = " ".join(f"Scores are from {how}." for how in how_chosen(measurer.stored.record))
    return Table(measurer.stored.name, note, ["length", *metrics, "examples"], rows, ())


def solve(
    run: Run,
    problem: Annotated[str, Parameter(allow_leading_hyphen=True)],
    /,
    *more: str,
    method: OneMethod = None,
    device: Device = "cpu",
    trust_code: Trust = False,
) -> int:
    """Print a trained model's answer to a problem, by greedy decoding. Exit 1 if it is wrong or a guess.

    Args:
        problem: Such as 653+49; - reads standard input.
        more: The rest of a problem typed with spaces.
    """
    from lengthgen.cli.terminal import say
    from lengthgen.store.run_folder import RunFolder

    folder = RunFolder.open(run)
    text = _typed(" ".join([problem, *more]))

    from lengthgen.runs.loading import attempt

    def progress(done: int, total: int) -> None:
        print(f"\r\x1b[K{done:,} of {total:,} tokens\r", end="", file=sys.stderr, flush=True)

    stored, model = _loaded(folder, method, device, trust_code)
    answer, remark = attempt(stored, model, text, progress if sys.stderr.isatty() else None)
    if sys.stderr.isatty():
        print("\x1b[K", end="", file=sys.stderr, flush=True)
    print(answer)
    if remark:
        say(remark)
        return 1
    return 0


def generate(
    run: Run,
    prompt: Annotated[str, Parameter(allow_leading_hyphen=True)] = "",
    /,
    *,
    tokens: int = 200,
    temperature: float = 1.0,
    seed: int = 0,
    method: OneMethod = None,
    device: Device = "cpu",
    trust_code: Trust = False,
) -> None:
    """Print the text with which a trained language model continues a prompt.

    Args:
        prompt: The start of the text; - reads standard input.
        tokens: How many to write. They may go past the training length.
        temperature: 0 always takes the likeliest token.
        seed: Draws another text.
    """
    from lengthgen.runs import loading
    from lengthgen.runs.generating import GenerateOptions
    from lengthgen.store.run_folder import RunFolder

    options = GenerateOptions.read({"tokens": tokens, "temperature": temperature, "seed": seed})
    folder = RunFolder.open(run)
    stored, model = _loaded(folder, method, device, trust_code)
    print(loading.generate(stored, model, _typed(prompt), options))


def _typed(text: str) -> str:
    """An argument, or standard input if it is a hyphen."""
    from lengthgen.data.textfiles import decode

    if text != "-":
        return text
    data = sys.stdin.buffer.read(_MOST_INPUT + 1)
    if len(data) > _MOST_INPUT:
        raise InputError(f"the input is over the limit of {_MOST_INPUT:,} bytes")
    return decode(data, "the input")


def _loaded(
    folder: "RunFolder", method: str | None, device: str, trust_code: bool
) -> tuple["StoredRun", "DecoderPredictor"]:
    from lengthgen.cli.terminal import say
    from lengthgen.devices import find_devices
    from lengthgen.runs.stored import StoredRun

    stored = StoredRun(folder, method, trust_code)
    if folder.has_other_weights():
        say(f"{folder.weights} is not the file that this run's training made.")
    return stored, stored.predictor(find_devices(device)[0])


def certify(run: Run, /, *, method: OneMethod = None, trust_code: Trust = False) -> int:
    """Prove that a model is right at every length (exit 0), or show a counterexample (exit 1)."""
    with _measuring(run, method, "cpu", trust_code, {}) as (measurer,):
        found = measurer.certify()
    margins = f"The smallest logit margin is {found.smallest_margin:.3g}; {found.required_margin:.3g} is required."
    if found.certified:
        print(f"Certified. {found.claim}\nAll {found.contexts:,} contexts were checked. {margins}\nAssumptions:")
        print(*(f"- {text}" for text in found.assumptions), sep="\n")
        if measurer.stores:
            print(f"Certificate: {measurer.certificate_file}")
        return 0
    example = found.counterexample
    assert example is not None
    if found.failing_contexts:
        print(f"Not certified: {found.failing_contexts:,} of {found.contexts:,} contexts fail. {margins}")
    else:
        print("Not certified: every context passes and yet a test fails, so the encoding or the task declares falsely.")
    print(*(f"{name + ':':9} {text}" for name, text in vars(example).items()), sep="\n")
    if example.expected == example.decoded:
        print("That is right, but by too little to rule out rounding. Train for longer.")
    return 1


def diagnose(
    run: Run,
    /,
    *,
    lengths: str | None = None,
    examples: int | None = None,
    skip_first: bool = False,
    method: OnlyMethod = None,
    device: Device = "auto",
    trust_code: Trust = False,
) -> None:
    """Show why a model breaks: its receptive field, attention resolution and attention maps.

    Args:
        lengths: Separated by commas. By default the study's, from the training length up to 16k tokens.
        examples: For the receptive field. By default 64, and fewer on long inputs.
        skip_first: Leave key 0, often a sink, out of the mean scores and the resolution.
    """
    from lengthgen.cli.terminal import say, show_table
    from lengthgen.report import diagnoses
    from lengthgen.report.page import write_page
    from lengthgen.report.results import run_result
    from lengthgen.runs.measuring import diagnosed_sizes
    from lengthgen.tasks import Size

    records = {}
    scores = {}
    count = read_eval(examples=examples).get("examples")
    with _measuring(run, method, device, trust_code, read_eval(lengths=lengths), every_method=True) as measurers:
        for measurer in measurers:
            stored = measurer.stored
            sizes = [Size(length) for length in measurer.evaluator.lengths]
            if lengths is None:
                trained, *longer = diagnosed_sizes(stored.record)
                sizes = [trained, *(size for size in longer if stored.task.footprint(size).tokens <= _MOST_DIAGNOSED)]
            measurer.score([Size(stored.task.config.train_length)])  # the page's verdict rests on it
            measurer.diagnose(sizes, count or stored.method.eval.diagnostic_examples, skip_first)
            for size in sizes:
                reason = measurer.scores.cells[size].out_of_range
                if reason:
                    say(f"{stored.name} at {size}: {reason}")
            records[stored.name] = replace(stored.record, spec=measurer.spec, sizes=list(sizes))
            scores[stored.name] = measurer.scores
        folder = measurers[0].stored.folder
        result = run_result(folder, records, scores)
        if measurers[0].stores:
            write_page(result, folder.path / "diagnosis.html")
    show_table(diagnoses.every_diagnosis(result.methods, one_run=True))
    show_table(diagnoses.readings(result.methods))
    if measurers[0].stores:
        print(f"Figures: {folder.path / 'diagnosis.html'}")


def construct(*, out: Path, width: int = 33) -> None:
    """Write the hand-built one-layer adder of the position coupling paper as a run.

    Args:
        out: A new folder for the run.
        width: From 21 to 50. It adds up to 2^((width - 17) // 2) - 2 digits.
    """
    from lengthgen.runs import construction

    print(f"{out} adds numbers of up to {construction.construct(width, out.expanduser()):,} digits.")


@contextmanager
def _measuring(
    run: Path, method: str | None, device: str, trust_code: bool, changes: dict[str, Any], every_method: bool = False
) -> Iterator[list["RunMeasurer"]]:
    """Hold the run while it is measured, then bring its study's report up to date.

    A run that is read-only, or whose weights are not those that it trained, is measured and left as it is.
    """
    from lengthgen.cli.terminal import say
    from lengthgen.devices import find_devices
    from lengthgen.runs.measuring import RunMeasurer
    from lengthgen.runs.stored import StoredRun
    from lengthgen.store.run_folder import RunFolder

    folder = RunFolder.open(run)
    names = list(folder.config().methods) if method is None and every_method else [method]
    device = find_devices(device)[0]
    measurers = []
    for name in names:
        stored = StoredRun(folder, name, trust_code)
        measurers.append(RunMeasurer(stored, stored.evaluator(device, **changes), device, say))
    with ExitStack() as held:
        why = _hold(folder, held)
        if why is not None:
            say(f"{why}, so these results are not stored.")
        for measurer in measurers:
            measurer.stores = why is None
        yield measurers
        if why is None:
            measurers[0].stored.record_imports()
    if why is None:
        _refresh(folder, [measurer.spec == measurer.stored.record.spec for measurer in measurers])


def _hold(run: "RunFolder", held: ExitStack) -> str | None:
    """Take the run's lock, or say why no result can be stored in it."""
    if run.has_other_weights():
        return f"{run.weights} is not the file that this run's training made"
    try:
        if os.access(run.path, os.W_OK):
            held.enter_context(run.locked())
            return None
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
            raise
    return f"{run.path} is read-only"


def _refresh(run: "RunFolder", comparable: list[bool]) -> None:
    """Write the report of the run's study again, if any of the new scores are `comparable` with its others."""
    from lengthgen.cli.terminal import say
    from lengthgen.report.publish import publish_study
    from lengthgen.store.folders import StudyFolder

    study = StudyFolder.around(run)
    if study is None:
        return
    if any(comparable):
        publish_study(study)
    if not all(comparable):
        say(
            "These scores use other examples than the study's, so they are kept in the run and stay out of the "
            "report. To score every run this way, run the study again with new [eval] keys."
        )
