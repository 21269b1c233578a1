"""Starts the command line in a process of its own, forked from a server that has imported torch already."""

import multiprocessing
import os
import sys

from matplotlib.figure import Figure

from lengthgen.checks.process import PluginChecker, Verdict
from lengthgen.cli import main
from lengthgen.launch import local
from tests.support.in_process import run_in_this_process

_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(["lengthgen.cli", "lengthgen.study.stages", "lengthgen.report.page", "torch._dynamo"])


class Command:
    """A running command. With `workers=False` it trains in its own process. `prepare` is called there first."""

    def __init__(self, arguments, log, *, workers=True, prepare=None, **environment):
        self._log = log
        log.write_text("")
        self._process = _SERVER.Process(
            target=_main, args=(list(map(str, arguments)), log, workers, prepare, environment), daemon=True
        )
        self._process.start()
        self.pid, self.kill, self.terminate = self._process.pid, self._process.kill, self._process.terminate

    @property
    def output(self):
        """All that it has printed so far."""
        return self._log.read_text()

    def wait(self):
        """Its exit code, which is minus the number of a signal that ended it."""
        self._process.join(120)
        assert self._process.exitcode is not None
        return self._process.exitcode


def _main(arguments, log, workers, prepare, environment):
    os.environ.update(environment)
    with log.open("ab") as output:
        for stream in (1, 2):
            os.dup2(output.fileno(), stream)
    Figure.savefig = lambda *_, **__: None
    PluginChecker._ask = lambda *_: Verdict()  # the plug-ins that slow these processes would slow their check too
    if not workers:
        local.run_in_workers = run_in_this_process
    if prepare is not None:
        prepare()
    sys.argv = ["lengthgen", *arguments]
    main()
