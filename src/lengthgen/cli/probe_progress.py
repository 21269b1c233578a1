"""Live progress of a probe: a bar on a terminal, and a line now and then elsewhere."""

import time

from lengthgen.cli.terminal import LINE_SECONDS, ProgressBars, duration


class ProbeProgress(ProgressBars):
    """Shows a probe's progress on standard error."""

    def begin(self, seconds: float, stored: int) -> None:
        outlook = f"this will take about {duration(seconds)}" if seconds else "nothing is left to do"
        self.notice(f"resuming with {stored:,} stored measurements; {outlook}" if stored else outlook)
        self._bar = self._bars.add_task("probe", total=1, note="")

    def update(self, text: str, share: float, seconds_left: float) -> None:
        note = f"{text} [{share:.0%}, about {duration(seconds_left)} left]"
        self._bars.start()
        self._bars.update(self._bar, completed=share, note=note)
        if not self._live and time.monotonic() - self._last_line > LINE_SECONDS:
            self._last_line = time.monotonic()
            self.notice(note)
