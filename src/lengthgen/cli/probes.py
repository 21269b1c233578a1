"""The command for pretrained models."""

from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from lengthgen.cli.flags import read_settings
from lengthgen.config.options import split_numbers
from lengthgen.errors import under

if TYPE_CHECKING:
    from lengthgen.store.probe_folder import ProbeFolder


def probe(
    model: str,
    /,
    *settings: str,
    text: str | None = None,
    field: str | None = None,
    lengths: str | None = None,
    methods: str | None = None,
    measure: str | None = None,
    documents: int | None = None,
    targets: str | None = None,
    trials: int | None = None,
    train_length: str | None = None,
    out: Path | None = None,
    device: str = "auto",
    dtype: str | None = None,
    trust_code: bool = False,
    dry_run: bool = False,
    questions: Path | None = None,
    quick: bool = False,
    template: Annotated[bool | None, Parameter(negative="--no-template")] = None,
    judge: str | None = None,
) -> None:
    """Measure the context that a Hugging Face model really uses, and which extension works. Run again, it resumes.

    In a folder that holds a probe, that probe's settings take the place of the defaults.

    Args:
        model: A name on the hub, or a folder.
        settings: METHOD.OPTION=VALUE, such as self-extend.window=256.
        text: A text file, a JSON Lines file or a folder. By default the sample corpus.
        field: The key that holds a document in JSON Lines. By default text.
        lengths: Separated by commas. By default from a quarter to 4 times the trained length.
        methods: Measure these in full. By default all are forecast, and the best two or three measured.
        measure: Any of loss, recall, retrieval (recall with the pass keys) and diagnostics, separated by commas. By
            default loss and recall.
        documents: Passages to report on, each from its own document if there are enough. By default 6.
        targets: Scored tokens per passage. By default an eighth of the trained length, at most 256.
        trials: Sets of questions for each length, by default 1. More narrow the interval of the effective length.
        train_length: The tokens that the model was trained on. By default what its config claims.
        out: The probe's folder. By default out/probe-MODEL.
        device: auto, cpu, cuda, cuda:N or mps.
        dtype: auto, fp32, bf16 or fp16. The default, auto, takes 16 bits on CUDA if they give the loss of fp32.
        trust_code: Run code that comes with the model.
        dry_run: Show the time that each part would take, and stop.
        questions: A JSON Lines or CSV file of your own, with a document, a question and an answer in each row.
        quick: Give a first verdict, up to twice the trained length, from two passages and three methods.
        template: Ask questions through the model's chat template. By default if it has one.
        judge: A model with a longer context, which picks LongPPL's key tokens. By default the model itself.
    """
    from lengthgen.cli.terminal import show_table
    from lengthgen.devices import find_devices, without_denormals
    from lengthgen.probe.options import ProbeOptions
    from lengthgen.probe.plan import ProbePlan
    from lengthgen.probe.runner import ProbeRunner
    from lengthgen.report.kit.progress import ShareProgress
    from lengthgen.report.kit.tables import duration
    from lengthgen.store.files import slug
    from lengthgen.store.probe_folder import ProbeFolder

    with under("--lengths"):
        lengths = lengths and ",".join(split_numbers(lengths))
    given = {
        "model": model,
        "text": text,
        "field": field,
        "lengths": lengths,
        "methods": methods,
        "measure": measure,
        "documents": documents,
        "targets": targets,
        "trials": trials,
        "train_length": train_length,
        "dtype": dtype,
        "trust_code": trust_code,
        "judge": judge,
        "template": template,
        "quick": quick,
    }
    # An option that is left out takes the folder's value.
    flags: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    for name in flags.keys() & {"lengths", "methods", "measure"}:
        flags[name] = [part.strip() for part in flags[name].split(",") if part.strip()]
    flags["questions"] = questions and str(questions)
    flags["settings"] = read_settings(settings)
    options = ProbeOptions.read(flags)
    folder = ProbeFolder((out or Path("out") / f"probe-{slug(Path(model).name.lower())}").expanduser())
    stored = folder.manifest() if folder.manifest_file.is_file() else None
    with without_denormals(), ShareProgress("probe") as display:
        runner = ProbeRunner(ProbePlan(options, find_devices(device)[0], stored), folder)
        with nullcontext() if dry_run else folder.claimed():
            runner.check_folder()
            for note in runner.plan.notes:
                display.notice(note)
            outlook = runner.estimate()
            left = f"this will take about {duration(outlook.total)}" if outlook.total else "nothing is left to do"
            display.notice(f"resuming with {outlook.stored:,} stored measurements; {left}" if outlook.stored else left)
            if dry_run:
                return show_table(outlook.table())
            runner.run(display.update)
    show_probe(folder)


def show_probe(folder: "ProbeFolder") -> None:
    """Write a probe's report, and print its verdict and its main tables."""
    from lengthgen.cli.terminal import show_table
    from lengthgen.probe.report import next_steps, tables, verdict
    from lengthgen.probe.report.page import publish_probe

    result = publish_probe(folder)
    for heading, text in verdict.sentences(result):
        print(f"{heading}: {text}")
    print()
    for lines in filter(None, [next_steps.commands(result), next_steps.python_code(result)]):
        print(lines, end="\n\n")
    shown = [*tables.effective_lengths(result), tables.losses(result), tables.key_losses(result)]
    shown += [*tables.pass_keys(result), tables.diagnoses(result), tables.costs(result), tables.forecasts(result)]
    for table in shown:
        show_table(table)
    print(f"Report: {folder.report}")
