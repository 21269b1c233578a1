"""`RunSpec`: every resolved value of a method, and the one answer to "is this the same training?"."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from lengthgen.errors import shorten

Table = dict[str, Any]
Imports = dict[str, dict[str, str]]
"""For each of the user's files that a study names, the digest of each other file that it imports or reads."""

TRAINING_KEYS = ("task", "ids", "encoding", "pattern", "weighting", "per_layer", "model", "train")
OPERATIONAL = {"checkpoint_every", "threads", "accumulate", "tensorboard", "compile", "stack"}
"""The `[train]` keys that change how a run is carried out, and its weights by rounding at most."""
_TRACKING = {"track_lengths", "track_every", "track_examples"}
"""The `[train]` keys that add to a run's log, and leave its weights as they are."""


@dataclass(frozen=True)
class RunSpec:
    """All that fixes how a method's runs are trained and tested, apart from their seeds.

    It is plain data, which is stored whole and read back as it is. `Method.from_spec` turns it into objects.
    """

    # The keys of a method in a study file, with no option left open.
    task: Table
    ids: Table
    encoding: list[Table]
    pattern: Table
    weighting: Table
    per_layer: list[Table]
    model: Table
    train: Table
    eval: Table

    data: Table
    """What the task found in the user's files. Its "digest" stands for their contents."""
    location_keys: list[str]
    """The task's options that only say where those files lie."""
    start_entry: str
    """The entry of the suite in which `train.start_from` looks for a method, if it names one."""
    code: dict[str, str]
    """The digest of each of the user's files that training uses."""
    imports: Imports

    levels: int
    """How many IDs each token has."""
    sizes: Table
    """The fields of `StudySizes`."""
    sized_for: Table
    """The fields of the `InputBounds` that tables and ranges of IDs were sized for."""

    tests: Table
    """The `[eval]` keys that fix the test examples and what is measured on them."""
    test_encoding: list[Table]
    """`encoding` with the changes of `eval.encoding`."""
    test_pattern: Table
    test_code: dict[str, str]
    """The digest of each of the user's files that only the tests use."""

    def training_keys(self) -> Table:
        return {key: getattr(self, key) for key in TRAINING_KEYS}

    def study_keys(self) -> Table:
        """The resolved keys, as a method's table in a study file would hold them."""
        return self.training_keys() | {"eval": self.eval}

    def parts(self) -> dict[str, Table]:
        """The tables of a mixture's tasks."""
        return self.task["parts"] if self.task["kind"] == "mixture" else {}

    def identity(self) -> Table:
        """All that the weights depend on, apart from the seeds. Methods with equal identities share their runs."""
        return self.training_keys() | {
            "task": without(self.task, set(self.location_keys)),
            "train": without(self.train, OPERATIONAL | _TRACKING),
            "data": self.data.get("digest"),
            "start_entry": self.start_entry,
            "code": self.code,
        }

    def difference(
        self, other: "RunSpec", describe_data: Callable[[Table, Table], str] = lambda *_: "other data"
    ) -> str | None:
        """Name what this training has and `other` has not, in words that follow "was trained with". None if nothing.

        `describe_data` gives those words for the `data` of the two.
        """
        # The causes come first, since other code or other data also changes the values that follow from it.
        for name in sorted(self.code | other.code):
            if name not in self.code:
                return f"no {name}"
            if name not in other.code:
                return name
            if self.code[name] != other.code[name]:
                return f"an earlier version of {name}"
            for file, known in self.imports.get(name, {}).items():
                if other.imports.get(name, {}).get(file, known) != known:
                    return f"another version of {file}, which {name} uses"
        if self.data and other.data and self.data["digest"] != other.data["digest"]:
            return describe_data(self.data, other.data)
        for key, own, others in differing_values(self.identity(), other.identity()):
            return f"{'.'.join(key)} = {shorten(repr(own), 200)}, not {shorten(repr(others), 200)}"
        return None

    def score_settings(self) -> Table:
        """All that the scores of given weights depend on. Scores are stored with it, so stale ones are never reused."""
        return {
            "tests": self.tests,
            "encoding": self.test_encoding,
            "pattern": self.test_pattern,
            "code": self.code | self.test_code,
            # If a file that training uses changes, the whole study is refused.
            "imports": without(self.imports, set(self.code)),
        }


def differing_values(first: Any, second: Any, key: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any, Any]]:
    """Yield each key at which two nested tables differ, with its two values. A missing key has the value None."""
    if isinstance(first, dict) and isinstance(second, dict):
        for name in first | second:
            yield from differing_values(first.get(name), second.get(name), (*key, name))
    elif _is_list_of_tables(first) and _is_list_of_tables(second) and len(first) == len(second):
        for pair in zip(first, second, strict=True):
            yield from differing_values(*pair, key)
    elif first != second:
        yield key, first, second


def _is_list_of_tables(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def without(table: Table, keys: set[str]) -> Table:
    return {key: value for key, value in table.items() if key not in keys}
