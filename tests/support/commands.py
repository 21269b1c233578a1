"""Runs the command line, and writes tiny studies for it."""

import io
import sys
import time
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple

from lengthgen.cli import invoke

ROOT = Path(__file__).parents[2]


EXAMPLES = ROOT / "examples"


TINY = """
seeds = 2
[model]
layers = 1
heads = 2
width = 16
feed_forward = 16
[train]
steps = 12
batch_size = 8
checkpoint_every = 5
[eval]
examples = 6
"""


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


def command(*arguments, stdin=b""):
    """The command line, in this process."""
    out, err, original = io.StringIO(), io.StringIO(), sys.stdin
    sys.stdin = io.TextIOWrapper(io.BytesIO(stdin))
    try:
        with redirect_stdout(out), redirect_stderr(err):
            code = invoke([str(argument) for argument in arguments])
    finally:
        sys.stdin = original
    return Outcome(code, out.getvalue(), err.getvalue())


def write_study(folder, text, base=TINY, name="study.toml"):
    (folder / name).write_text(base + text, encoding="utf-8")
    return folder / name


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock"}
