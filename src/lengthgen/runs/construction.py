"""Writes the hand-built adder as a run, which then loads like a trained one."""

from pathlib import Path

from lengthgen.devices import seeded
from lengthgen.errors import InputError
from lengthgen.methods.description import describe_method
from lengthgen.methods.method import Method
from lengthgen.runs.stored import installed_versions
from lengthgen.store.run_folder import RunFolder
from lengthgen.store.run_records import RunStatus
from lengthgen.store.study_records import RunConfig
from lengthgen.tasks import Size
from lengthgen.theory.adder import WIDTHS, id_bits, model_options, set_adder_weights
from lengthgen.training.checkpoints import write_tensors


def construct(width: int, out: Path) -> int:
    """Write the run, and return the most digits that it adds."""
    if width not in WIDTHS:
        raise InputError(f"must be from {WIDTHS[0]} to {WIDTHS[-1]}, not {width}", "--width")
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise InputError(f"{out} is not empty. Choose another --out.")
    digits = 2 ** id_bits(width) - 2
    table = {
        "task": {"kind": "addition", "mirror_ids": True, "train_length": digits},
        "ids": "coupled",
        "encoding": "learned",
        "model": model_options(width),
        "eval": {"lengths": [digits]},
    }
    method = Method.read(table, Path())
    task = method.task.build()
    bounds = task.footprint(Size(digits))
    method = method.settle(bounds, bounds).with_tests(method.evaluator(task))
    with seeded(0):
        decoder = method.build(task.vocabulary)
    set_adder_weights(decoder, task.codes)  # type: ignore[attr-defined]
    run = RunFolder(out)
    methods = {"constructed": describe_method(method, task)}
    run.write_config(RunConfig(0, 0, threads=1, versions=installed_versions(), origin=".", methods=methods))
    write_tensors(run.weights, decoder.state_dict())
    run.record_outcome(seconds=0)
    run.write_status(RunStatus("done"))
    return digits
