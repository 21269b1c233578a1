"""The command for pretrained models."""

from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from lengthgen.config.numerals import split_numbers
from lengthgen.errors import under

if TYPE_CHECKING:
    from lengthgen.store.probe_folder import ProbeFolder


def probe(
    model: str,
    /,
    *settings: str,
    text: str = "sample",
    field: str = "text",
    lengths: str | None = None,
    methods: str | None = None,
    measure: str = "loss,retrieval,diagnostics",
    documents: int = 6,
    targets: str | None = None,
    trials: int = 1,
    train_length: str | None = None,
    out: Path | None = None,
    device: str = "auto",
    dtype: str = "auto",
    trust_code: bool = False,
    dry_run: bool = False,
    questions: Path | None = None,
    quick: bool = False,
    template: Annotated[bool, Parameter(negative="--no-template")] = True,
    judge: str | None = None,
) -> None:
    """Measure the context that a Hugging Face model really uses, and which extension works. Run again, it resumes.

    Args:
        model: A name on the hub, or a folder.
        settings: METHOD.OPTION=VALUE, such as self-extend.window=256.
        text: A text file, a JSON Lines file or a folder. By default the sample corpus.
        field: The key that holds a document in JSON Lines.
        lengths: Separated by commas. By default from a quarter to 4 times the trained length.
        methods: Measure these in full. By default all are screened, and the best three measured.
        measure: Any of loss, retrieval and diagnostics, separated by commas.
        documents: Passages to report on, each from its own document if there are enough.
        targets: Scored tokens a passage. By default an eighth of the trained length, at most 256.
        trials: Sets of questions for each length. More narrow the interval of the effective length.
        train_length: The tokens that the model was trained on. By default what its config claims.
        out: The probe's folder. By default out/probe-MODEL.
        device: auto, cpu, cuda, cuda:N or mps.
        dtype: auto, fp32, bf16 or fp16. auto is bf16 on CUDA, and fp32 elsewhere.
        trust_code: Run code that comes with the model.
        dry_run: Show the time that it would take, and stop.
        questions: A JSON Lines or CSV file of your own, with a document, a question and an answer in each row.
        quick: Give a first verdict, up to twice the trained length, from two passages and three methods.
        template: Ask questions through the model's chat template, if it has one.
        judge: A model with a longer context, which picks LongPPL's key tokens. By default the model itself.
    """
    from lengthgen.cli.probe_progress import ProbeProgress
    from lengthgen.config.options import merge, read_override
    from lengthgen.devices import find_devices, without_denormals
    from lengthgen.probe.plan import ProbeOptions, ProbePlan
    from lengthgen.probe.runner import ProbeRunner
    from lengthgen.store.files import slug
    from lengthgen.store.probe_folder import ProbeFolder

    with under("--lengths"):
        lengths = lengths and ",".join(split_numbers(lengths))
    listed = {"lengths": lengths, "methods": methods, "measure": measure}
    options = ProbeOptions.read(
        {key: value and [part.strip() for part in value.split(",") if part.strip()] for key, value in listed.items()}
        | {"model": model, "text": text, "field": field, "documents": documents, "targets": targets, "trials": trials}
        | {"train_length": train_length, "dtype": dtype, "trust_code": trust_code}
        | {"questions": questions and questions.expanduser(), "quick": quick, "template": template, "judge": judge}
        | {"settings": reduce(merge, map(read_override, settings), {})}
    )
    folder = ProbeFolder((out or Path("out") / f"probe-{slug(Path(model).name.lower())}").expanduser())
    with without_denormals(), ProbeProgress() as display:
        runner = ProbeRunner(ProbePlan(options, find_devices(device)[0]), folder, display)
        if dry_run:
            return runner.prepare()
        with folder.claimed():
            runner.prepare()
            runner.run()
    show_probe(folder)


def show_probe(folder: "ProbeFolder") -> None:
    from lengthgen.cli.terminal import show_table
    from lengthgen.probe import tables, verdict
    from lengthgen.probe.page import publish_probe

    probe = publish_probe(folder)
    print(*(f"{heading}: {text}" for heading, text in verdict.sentences(probe)), sep="\n", end="\n\n")
    if usage := verdict.usage(probe):
        print(usage, end="\n\n")
    retrievals = [tables.retrieval(probe, task) for task in tables.TASKS]
    shown = [*tables.effective_lengths(probe), tables.losses(probe), tables.key_losses(probe), *retrievals]
    for table in (*shown, tables.diagnoses(probe), tables.costs(probe)):
        show_table(table)
    print(f"Report: {folder.report}")
