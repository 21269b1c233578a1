"""Enumerates every context that a correct response can reach under an ID window, from a task's state machine.

Under one layer, the output at a token is a function of its context: the token, the sinks, and the multiset
of other visible tokens with their ID offsets. All of these lie in a few neighbouring columns. So a search
over (header, last few columns, state) is finite, and once it reaches a fixed point it has met every run of
neighbouring columns that any example of any length has.
"""

from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np

from lengthgen.errors import InputError
from lengthgen.tasks import Column, Columns, Sequences, Size, Task
from lengthgen.tasks.symbolic import BOUNDARY

MOST_STEPS = 2_000_000
MOST_STATES = 100_000


class Context(NamedTuple):
    """All that one layer sees at a token, with the token that must come next."""

    token: str
    sinks: str
    """The sinks' tokens, sorted. They share one bias, so their order is invisible."""
    near: tuple[str, ...]
    """The sorted tokens at each ID from `behind` below the query's to `ahead` above, the query included."""
    expected: str


class Witness(NamedTuple):
    """A short example that holds a context at the prediction of response token `place`, counted from 0."""

    header: str
    columns: tuple[Column, ...]
    place: int


@dataclass(frozen=True)
class ContextWindow:
    """How far an `id-window` pattern sees below and above a query's ID, and its sinks."""

    behind: int
    ahead: int
    sinks: int


class _Path(NamedTuple):
    header: str
    columns: tuple[Column, ...]


class ColumnContexts:
    """The contexts of a model whose pattern is an ID window."""

    source = "state machine"

    def __init__(self, task: Task, machine: Columns, window: ContextWindow) -> None:
        self.task, self.machine, self.claim = task, machine, whole_claim(machine.inputs)
        self._window, self.window = window, vars(window)

    def witnesses(self) -> dict[str, dict[int, Context]]:
        problems: dict[str, dict[int, Context]] = {}
        for context, witness in enumerate_contexts(self.machine, self._window).items():
            problems.setdefault(self.machine.problem(witness.header, witness.columns), {})[witness.place] = context
        if not problems:
            raise InputError("the task's state machine has no path that ends")
        return problems

    def read(self, example: Sequences) -> list[Context]:
        return list(contexts_of(self.task, example, self._window))

    def example(self, problem: str) -> Sequences:
        return self.task.pose(problem)

    def checked_examples(self, rng: np.random.Generator) -> Iterator[Sequences]:
        return drawn_examples(self.task, rng, (1, 2, 3, 5, 150))


def whole_claim(inputs: str) -> str:
    return f"Greedy decoding writes exactly the right response and EOS for {inputs}, at every length."


def drawn_examples(task: Task, rng: np.random.Generator, lengths: Iterable[int]) -> Iterator[Sequences]:
    """Draw a few random and a few hard examples of each length."""
    for length, hard in product(lengths, (False, True)):
        if (batch := task.test_batch(rng, 8, Size(length), hard)) is not None:
            yield from (batch[row : row + 1] for row in range(len(batch)))


def enumerate_contexts(machine: Columns, window: ContextWindow) -> dict[Context, Witness]:
    """Find every context, with an example that holds it. The search is breadth first, so examples are short."""
    moves, endings = _explore(machine)
    back, forth = (window.ahead, window.behind) if machine.descending else (window.behind, window.ahead)
    lead = max(forth, 1)  # the expected token lies one column on, seen or not
    found: dict[Context, Witness] = {}
    queue = deque(_Path(header, (column,)) for header, column in machine.starts() if column.state in endings)
    if short := [path.header for path in queue if 1 + len(path.header) < window.sinks]:
        raise InputError(
            f"the pattern has {window.sinks} sinks, but only the first {1 + len(short[0])} of this task's "
            "tokens stand apart from its columns"
        )

    def record(path: _Path, place: int) -> None:
        context = _context_at(path, place, back, forth, window.sinks, machine.descending)
        if context not in found:
            found[context] = Witness(path.header, path.columns + endings[path.columns[-1].state], place)

    seen, steps = set(), 0
    while queue:
        path = queue.popleft()
        state, count = path.columns[-1].state, len(path.columns)
        if not endings[state]:
            for place in range(max(count - lead, 0), count):
                record(path, place)
        for column in moves[state]:
            if (steps := steps + 1) > MOST_STEPS:
                raise InputError(f"this window has too many contexts: the search passed {MOST_STEPS:,} steps")
            longer = _Path(path.header, (*path.columns, column))
            if count >= lead:
                record(longer, count - lead)
            # Later contexts hold no column before these, and whether the start is in view shows in their number.
            recent = tuple(column[:2] for column in longer.columns[-(back + lead) :])
            node = (path.header, recent, min(count + 1, back + lead + 1), column.state)
            if node not in seen:
                seen.add(node)
                queue.append(longer)
    return found


def _explore(machine: Columns) -> tuple[dict[Hashable, list[Column]], dict[Hashable, tuple[Column, ...]]]:
    """The moves between states from which an example can end, and the shortest way to end from each."""
    moves: dict[Hashable, list[Column]] = {}
    pending = [column.state for _, column in machine.starts()]
    while pending:
        if (state := pending.pop()) in moves:
            continue
        if len(moves) >= MOST_STATES:
            raise InputError(f"the task's columns have over {MOST_STATES:,} states; a certificate needs few")
        # Tokens that share an ID are a multiset to the model, so one order stands for all.
        distinct = {("".join(sorted(column.given)), *column[1:]): column for column in machine.after(state)}
        moves[state] = list(distinct.values())
        pending += [column.state for column in moves[state]]

    sources: dict[Hashable, list[tuple[Hashable, Column]]] = {state: [] for state in moves}
    for state, columns in moves.items():
        for column in columns:
            sources[column.state].append((state, column))
    endings: dict[Hashable, tuple[Column, ...]] = {state: () for state in moves if machine.ends(state)}
    queue = deque(endings)
    while queue:
        for state, column in sources[later := queue.popleft()]:
            if state not in endings:
                endings[state] = (column, *endings[later])
                queue.append(state)
    return {state: [c for c in columns if c.state in endings] for state, columns in moves.items()}, endings


def _context_at(path: _Path, place: int, back: int, forth: int, sinks: int, descending: bool) -> Context:
    """The context of the token written in column `place`. The path ends here, or runs past the window."""
    columns, head = path.columns, BOUNDARY + path.header
    near = []
    for at in range(place - back, place + forth + 1):
        if 0 <= at < len(columns):
            tokens = columns[at].given + (columns[at].written if at <= place else "")
        else:  # ID 0 lies just outside the columns, and holds the part of the head that is no sink
            tokens = head[sinks:] if at == (len(columns) if descending else -1) else ""
        near.append("".join(sorted(tokens)))
    expected = columns[place + 1].written if place + 1 < len(columns) else BOUNDARY
    return Context(
        columns[place].written,
        "".join(sorted(head[:sinks])),
        tuple(near[:: -1 if descending else 1]),
        expected,
    )


def contexts_of(task: Task, example: Sequences, window: ContextWindow) -> Iterator[Context]:
    """The context of each prediction in a real one-row example, read off its tokens and IDs."""
    assert example.places is not None
    names, ids = task.spell(example.tokens[0]), example.places[0, :, 0].tolist()
    sinks, start = "".join(sorted(names[: window.sinks])), int(np.argmax(example.target[0])) - 1
    by_id: dict[int, str] = {}
    for slot in range(len(names) - 1):
        if slot >= window.sinks:
            by_id[ids[slot]] = "".join(sorted(by_id.get(ids[slot], "") + names[slot]))
        if slot >= start:
            near = tuple(by_id.get(ids[slot] + step, "") for step in range(-window.behind, window.ahead + 1))
            yield Context(names[slot], sinks, near, names[slot + 1])
