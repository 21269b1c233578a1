"""The command line. Commands import torch and numpy only when they run, so `--help` and `status` need neither."""

import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from cyclopts import App, CycloptsError, Parameter

from lengthgen.cli import adapting, catalogue, exports, forecasts, probes, runs, studies
from lengthgen.errors import InputError
from lengthgen.version import __version__

app = App(
    name="lengthgen",
    help="Trained short, does a Transformer work long, how reliably, and why?",
    version=__version__,
    help_format="plaintext",
    default_parameter=Parameter(negative=()),
    result_action="return_value",
    suppress_keyboard_interrupt=False,
)
_COMMANDS = {
    "demo": studies.demo,
    "run": studies.run,
    "discover": studies.discover,
    "status": studies.status,
    "report": studies.report,
    "eval": runs.evaluate,
    "solve": runs.solve,
    "generate": runs.generate,
    "certify": runs.certify,
    "diagnose": runs.diagnose,
    "construct": runs.construct,
    "forecast": forecasts.forecast,
    "probe": probes.probe,
    "adapt": adapting.adapt,
    "export": exports.export,
    "check": catalogue.check,
    "curves": catalogue.curves,
    "nope-bound": catalogue.nope_bound,
    "list": catalogue.list_kinds,
    "show": catalogue.show,
    "init": catalogue.init,
}
_RESUMABLE = ("run", "demo", "discover", "probe", "adapt")
for _order, (_name, _command) in enumerate(_COMMANDS.items()):
    app.command(_command, name=_name, sort_key=_order)  # type: ignore[call-overload]


def invoke(arguments: Sequence[str]) -> int:
    """Run one command, and return its exit code: 2 if the input was wrong, and 1 if a run or a check failed."""
    try:
        return app(arguments, exit_on_error=False, print_error=False) or 0
    except (InputError, CycloptsError) as error:
        print(f"lengthgen: {error}", file=sys.stderr)
        return 2
    except BrokenPipeError:
        # The reader has gone, as after `| head`. Python flushes standard output at exit, which would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except OSError as error:
        print(f"lengthgen: {error.filename or 'error'}: {error.strerror or error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        message = "lengthgen: stopped."
        if arguments and arguments[0] in _RESUMABLE:
            message += " Run the same command again to go on from here."
        print(message, file=sys.stderr)
        return 130


def main() -> NoReturn:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # `kill` stops a command as Ctrl-C does
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")  # else torch's threads crawl on a busy machine
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="replace")  # tables have signs that not every terminal can encode
    sys.exit(invoke(sys.argv[1:]))
