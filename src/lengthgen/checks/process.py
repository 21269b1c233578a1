"""Checks a method's own classes in another process, so that one that crashes or hangs cannot take the study with it.

Run as a module, this is that process.
"""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from threading import Timer

from lengthgen.checks.method import check_untrained
from lengthgen.errors import describe
from lengthgen.methods.method import Method
from lengthgen.processes import Child, Message, Parent
from lengthgen.store.files import digest
from lengthgen.store.run_spec import Imports, RunSpec
from lengthgen.version import __version__

PATIENCE_SECONDS = 120


@dataclass
class Verdict:
    """The outcome of checking one method. With neither `fault` nor `obstacle`, it has passed."""

    fault: str = ""
    obstacle: str = ""
    """Why there is no verdict. The run may then fail by itself, which does not hold up the other methods."""
    imports: Imports = field(default_factory=dict)
    """The files that the plug-ins used meanwhile."""


def check_key(spec: RunSpec) -> str:
    """A digest of all that a verdict depends on. The options of training are not part of that."""
    model = spec.identity() | {"train": None}
    return digest([__version__, model, spec.score_settings(), spec.imports, spec.eval["lengths"]])


class PluginChecker:
    """Starts the process when the first method needs it, and again if a method has ended it."""

    def __init__(self, origin: Path, corpora: Path) -> None:
        self._places = {"origin": str(origin), "corpora": str(corpora)}
        self._verdicts: dict[str, Verdict] = {}
        self._child: Child | None = None
        self._replies: Iterator[Message] = iter(())

    def check(self, spec: RunSpec) -> Verdict:
        key = check_key(spec)
        if key not in self._verdicts:
            self._verdicts[key] = self._ask({"spec": asdict(spec), **self._places})
        return self._verdicts[key]

    def close(self) -> None:
        if self._child is not None:
            self._child.close()
            self._child.kill()
            self._child = None

    def _ask(self, request: Message) -> Verdict:
        if self._child is None:
            self._child = Child("lengthgen.checks.process", quiet=True)
            self._replies = self._child.replies()
        alarm = Timer(PATIENCE_SECONDS, self._child.kill)
        alarm.start()
        try:
            self._child.send(request)
            reply = next(self._replies, None)
        finally:
            alarm.cancel()
        if reply is not None:
            return Verdict(**reply)
        self.close()
        return Verdict(obstacle=f"its process died, or took more than {PATIENCE_SECONDS} s")


def judge(request: Message) -> Verdict:
    """Build a method from its spec, and check it."""
    origin = Path(request["origin"])
    try:
        method = Method.from_spec(RunSpec(**request["spec"]), origin)
        fault = check_untrained(method, method.open_task(origin, Path(request["corpora"])))
    except Exception as error:  # a user's hook may raise anything
        return Verdict(obstacle=f"it raised {describe(error)}")
    return Verdict(fault, imports={name: plugin.files() for name, plugin in method.plugins().items()})


if __name__ == "__main__":
    parent = Parent()
    for request in parent.requests():
        parent.reply(asdict(judge(request)))
