"""The names of a method that a suite or a sweep has made, such as `rope on copy base=100`."""

from typing import NamedTuple


def name_on(written: str, entry: str) -> str:
    """A method's name on an entry of the suite, if there is one."""
    return f"{written} on {entry}" if entry else written


class MethodNames(NamedTuple):
    """The parts of a method's name."""

    full: str
    written: str
    """The name in the study file."""
    entry: str

    @property
    def within_entry(self) -> str:
        """The name that it would have in a study without a suite."""
        return self.written + self.full.removeprefix(name_on(self.written, self.entry))

    def picking(self) -> list[str]:
        """Every name that picks it: alone, with the rest of its sweep, on every entry, or with all on its entry."""
        names = self.full, self.written, self.within_entry, name_on(self.written, self.entry), self.entry
        return list(dict.fromkeys(filter(None, names)))
