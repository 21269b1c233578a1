"""Enumerates every context that a correct response can reach under an ID window, from a task's state machine.

Under one layer, the output at a token is a function of its context: the token, the sinks, and the multiset
of other visible tokens with their ID offsets. All of these lie in a few neighbouring columns. So a search
over (header, last few columns, state) is finite, and once it reaches a fixed point it has met every run of
neighbouring columns that any example of any length has.
"""

from collections import deque
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from lengthgen.errors import InputError
from lengthgen.patterns import IdWindowPattern
from lengthgen.tasks import Column, Columns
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


class _Path(NamedTuple):
    """The start of an example."""

    header: str
    columns: tuple[Column, ...]


def enumerate_contexts(machine: Columns, window: IdWindowPattern.Config) -> dict[Context, tuple[str, int]]:
    """Find every context, with a problem that holds it and its place in the response.

    The search is breadth first, so the problems are short.
    """
    moves = _moves(machine)
    endings = _shortest_endings(machine, moves)
    queue = deque(_Path(header, (column,)) for header, column in machine.starts() if column.state in endings)
    _check_sinks(queue, window.sinks)
    back, forth = (window.ahead, window.behind) if machine.descending else (window.behind, window.ahead)
    lead = max(forth, 1)  # the expected token lies one column on, seen or not
    found: dict[Context, tuple[str, int]] = {}

    def record(path: _Path, place: int) -> None:
        context = _context_at(path, place, window, machine.descending)
        if context not in found:
            found[context] = machine.problem(path.header, path.columns + endings[path.columns[-1].state]), place

    seen = set()
    steps = 0
    while queue:
        path = queue.popleft()
        state = path.columns[-1].state
        count = len(path.columns)
        if not endings[state]:  # the example may end here, and then its last contexts are complete too
            for place in range(max(count - lead, 0), count):
                record(path, place)
        for column in moves[state]:
            if column.state not in endings:
                continue
            steps += 1
            if steps > MOST_STEPS:
                raise InputError(f"this window has too many contexts: the search passed {MOST_STEPS:,} steps")
            longer = _Path(path.header, (*path.columns, column))
            if count >= lead:
                record(longer, count - lead)
            # Later contexts hold no column before these, and whether the start is in view shows in their number.
            recent = tuple((each.given, each.written) for each in longer.columns[-(back + lead) :])
            node = (path.header, recent, min(count + 1, back + lead + 1), column.state)
            if node not in seen:
                seen.add(node)
                queue.append(longer)
    return found


def _check_sinks(starts: Iterable[_Path], sinks: int) -> None:
    """Refuse sinks that reach past BOS and the header, since the search forgets an example's first columns."""
    short = [1 + len(path.header) for path in starts if 1 + len(path.header) < sinks]
    if short:
        raise InputError(
            f"the pattern has {sinks} sinks, but only the first {short[0]} of this task's "
            "tokens stand apart from its columns"
        )


def _moves(machine: Columns) -> dict[Hashable, list[Column]]:
    """The columns that can follow each state that an example can reach."""
    moves: dict[Hashable, list[Column]] = {}
    pending = [column.state for _, column in machine.starts()]
    while pending:
        state = pending.pop()
        if state in moves:
            continue
        if len(moves) >= MOST_STATES:
            raise InputError(f"the task's columns have over {MOST_STATES:,} states; a certificate needs few")
        # Tokens that share an ID are a multiset to the model, so one order stands for all.
        distinct = {(multiset(column.given), column.written, column.state): column for column in machine.after(state)}
        moves[state] = list(distinct.values())
        pending += [column.state for column in moves[state]]
    return moves


def _shortest_endings(machine: Columns, moves: dict[Hashable, list[Column]]) -> dict[Hashable, tuple[Column, ...]]:
    """The fewest columns that end an example from each state. A state from which none can end is left out."""
    sources: dict[Hashable, list[tuple[Hashable, Column]]] = {state: [] for state in moves}
    for state, columns in moves.items():
        for column in columns:
            sources[column.state].append((state, column))
    endings: dict[Hashable, tuple[Column, ...]] = {state: () for state in moves if machine.ends(state)}
    queue = deque(endings)
    while queue:
        later = queue.popleft()
        for state, column in sources[later]:
            if state not in endings:
                endings[state] = (column, *endings[later])
                queue.append(state)
    return endings


def _context_at(path: _Path, place: int, window: IdWindowPattern.Config, descending: bool) -> Context:
    """The context of the token written in column `place`. The path ends here, or runs past the window."""
    columns = path.columns
    head = BOUNDARY + path.header
    id_zero = len(columns) if descending else -1  # it lies just outside the columns
    near = []
    for step in range(-window.behind, window.ahead + 1):
        at = place - step if descending else place + step
        if at == id_zero:
            tokens = head[window.sinks :]
        elif not 0 <= at < len(columns):
            tokens = ""
        elif at <= place:
            tokens = columns[at].given + columns[at].written
        else:
            tokens = columns[at].given
        near.append(multiset(tokens))
    expected = columns[place + 1].written if place + 1 < len(columns) else BOUNDARY
    return Context(columns[place].written, multiset(head[: window.sinks]), tuple(near), expected)


def multiset(tokens: Iterable[str]) -> str:
    return "".join(sorted(tokens))
