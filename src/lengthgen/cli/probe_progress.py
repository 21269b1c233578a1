"""Live progress of a probe: a bar on a terminal, and a line now and then elsewhere."""

import time

from lengthgen.cli.terminal import LINE_SECONDS, ProgressBars, duration
from lengthgen.probe.runner import ProbeListener


class ProbeProgress(ProgressBars, ProbeListener):
    """Shows a probe's progress on standard error."""

    def begin(self, seconds: float, stored: int) -> None:
        resuming = f"resuming with {stored:,} stored measurements; " * bool(stored)
        self.notice(resuming + (f"this will take about {duration(seconds)}" if seconds else "nothing is left to do"))
        self._bar = self._bars.add_task("probe", total=1, note="")

    def update(self, text: str, share: float, seconds_left: float) -> None:
        note = f"{text} [{share:.0%}, about {duration(seconds_left)} left]"
        self._bars.start()
        self._bars.update(self._bar, completed=share, note=note)
        if not self._live and time.monotonic() - self._last_line > LINE_SECONDS:
            self._last_line = time.monotonic()
            self.notice(note)
