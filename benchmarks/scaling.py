"""Time and memory of `lengthgen run` on a 10 × larger corpus and study, and on a million pairs. Unix only.

Usage: python benchmarks/scaling.py
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import print_machine, print_table

from lengthgen.data.documents import SAMPLE, locate

TINY = ["model={layers=1,heads=2,width=16,feed_forward=16}", "train={steps=20,batch_size=8}", "eval.examples=8"]


def measure(study, text, *overrides):
    study.write_text(text)
    return cost("run", study, *TINY, *overrides, "--out", study.with_suffix(".out"))


def cost(*arguments):
    """Seconds, and the peak memory of the largest process."""
    command = [sys.executable, "-m", "lengthgen", *arguments]
    started = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, code, usage = os.wait4(process.pid, 0)
    assert code == 0
    return [f"{time.perf_counter() - started:.1f} s", f"{usage.ru_maxrss * 1024 / 1e6:,.0f} MB"]


def corpus(folder, copies):
    """Each copy of a document starts with its number, so that none is dropped as a duplicate."""
    (texts := folder / f"corpus-{copies}").mkdir()
    for file in locate(SAMPLE, Path()).glob("*.txt"):
        for copy in range(copies):
            (texts / f"{copy}-{file.name}").write_bytes(b"%d " % copy + file.read_bytes())
    size = sum(file.stat().st_size for file in texts.iterdir())
    text = f'seeds = 1\n[task]\nkind = "text"\npath = "{texts.name}"\n[methods.alibi]\nencoding = "alibi"'
    return [f"corpus of {size / 1e6:,.0f} MB", *measure(texts.with_suffix(".toml"), text)]


def pairs(folder, count, suffix):
    """Sums of two numbers with 1 to 30 digits."""
    rng, file = random.Random(0), folder / f"{suffix}-{count}.{suffix}"
    with file.open("w") as stream:
        stream.write("prompt,answer\n" * (suffix == "csv"))
        for _ in range(count):
            a, b = (rng.randrange(10 ** rng.randint(1, 30)) for _ in range(2))
            pair = {"prompt": f"{a}+{b}", "answer": str(a + b)}
            print(",".join(pair.values()) if suffix == "csv" else json.dumps(pair), file=stream)
    text = f'seeds = 1\n[task]\nkind = "pairs"\npath = "{file.name}"\ntrain_length = 40\n[methods.a]\nencoding = "rope"'
    name = f"{count:,} pairs in {file.stat().st_size / 1e6:,.0f} MB of {suffix}"
    yield [f"{name}, loaded by `show`", *cost("show", "pairs", f"path={file}")]
    yield [name, *measure(file.with_suffix(".toml"), text)]


def study(folder, methods, seeds):
    rates = [1e-3 * (1 + n) for n in range(methods)]
    text = (
        f'seeds = {seeds}\n[task]\nkind = "copy"\n[methods.a]\nencoding = "rope"\nsweep.train.learning_rate = {rates}'
    )
    return [f"{methods} methods × {seeds} seeds", *measure(folder / f"study-{methods}-{seeds}.toml", text)]


if __name__ == "__main__":
    print_machine()
    with tempfile.TemporaryDirectory() as scratch:
        rows = [corpus(Path(scratch), copies) for copies in (3, 30)]
        rows += [row for suffix in ("csv", "jsonl") for row in pairs(Path(scratch), 10**6, suffix)]
        rows += [study(Path(scratch), *size) for size in ((4, 5), (4, 50), (40, 5))]
    print_table(["", "time", "peak memory"], rows)
