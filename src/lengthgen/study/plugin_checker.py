"""Checks users' encodings in a process of its own, so that one that crashes or hangs cannot take the study with it.

Run as a module, this is that process. It reads requests and writes verdicts, one JSON a line.
"""

import json
import os
import subprocess
import sys
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from threading import Timer
from typing import Any

from lengthgen.errors import describe
from lengthgen.evaluation import EvalConfig
from lengthgen.runs.checking import check_untrained
from lengthgen.runs.method import Method
from lengthgen.runs.spec import TrainingSpec
from lengthgen.store.records import dump_record, load_record
from lengthgen.store.study_records import Imports, MethodRecord

PATIENCE_SECONDS = 120


@dataclass
class Verdict:
    """The outcome of checking one method. With neither `fault` nor `obstacle`, it has passed."""

    fault: str = ""
    obstacle: str = ""
    """Why there is no verdict. The run may then fail by itself, which does not hold up the other methods."""
    imports: Imports = field(default_factory=dict)
    """The files that the plug-ins used meanwhile."""


class PluginChecker:
    """Starts the process when the first method needs it, and again if one has ended it."""

    def __init__(self, origin: Path, corpora: Path) -> None:
        self._places = {"origin": str(origin), "corpora": str(corpora)}
        self._process: subprocess.Popen[str] | None = None

    def check(self, record: MethodRecord) -> Verdict:
        return self._ask({"record": dump_record(record), **self._places})

    def close(self) -> None:
        if (process := self._process) is not None:
            self._process = None
            process.kill()
            with suppress(BrokenPipeError):
                process.communicate()

    def _ask(self, request: dict[str, Any]) -> Verdict:
        process = self._process = self._process or subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            errors="replace",
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        )
        assert process.stdin is not None and process.stdout is not None
        (alarm := Timer(PATIENCE_SECONDS, process.kill)).start()
        try:
            with suppress(BrokenPipeError):
                print(json.dumps(request), file=process.stdin, flush=True)
            for line in process.stdout:
                with suppress(ValueError, TypeError):  # something printed while Python started
                    return Verdict(**json.loads(line))
        finally:
            alarm.cancel()
        self.close()
        return Verdict(obstacle=f"its process died, or took more than {PATIENCE_SECONDS} s")


def judge(request: dict[str, Any]) -> Verdict:
    """Build a method from its record, and check it."""
    origin, record = Path(request["origin"]), load_record(MethodRecord, request["record"], Path())
    try:
        training = TrainingSpec.restore(record.setup, origin, {})
        method = Method.read("", training, EvalConfig.read(record.eval), origin)
        fault = check_untrained(method, training.open_task(origin, Path(request["corpora"])))
    except Exception as error:  # a user's hook may raise anything
        return Verdict(obstacle=f"it raised {describe(error)}")
    if fault:
        return Verdict(fault=fault)
    return Verdict(imports={name: plugin.files() for name, plugin in method.plugins().items()})


def main() -> None:
    # Users' code may print or read, so the pipes move out of its way.
    replies, requests = os.fdopen(os.dup(1), "w"), os.fdopen(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    for line in requests:
        print(json.dumps(asdict(judge(json.loads(line)))), file=replies, flush=True)


if __name__ == "__main__":
    main()
