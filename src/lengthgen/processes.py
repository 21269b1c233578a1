"""Starts a module in a process of its own, and talks to it in lines of JSON.

The child is a fresh interpreter, so a caller's script needs no `__main__` guard and is never run twice. It has a
session of its own, so that Ctrl-C reaches only the parent, which decides what becomes of the child.
"""

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

Message = dict[str, Any]


def python_command(module: str) -> list[str]:
    """The command that runs a module of ours. -P keeps files in the working folder from standing in for modules."""
    return [sys.executable, "-P", "-m", module]


def python_environment() -> dict[str, str]:
    """An environment in which a child imports what this process does."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}


class Child:
    """The parent's end: a process that runs a module, which opens a `Parent`."""

    def __init__(self, module: str, defaults: Mapping[str, str] | None = None, quiet: bool = False) -> None:
        """`defaults` are variables that the user's own outrank. A `quiet` child's output is thrown away."""
        self.process = subprocess.Popen(
            python_command(module),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL if quiet else None,
            text=True,
            errors="replace",
            env={**(defaults or {}), **python_environment()},
            start_new_session=True,
        )

    def send(self, request: Message) -> None:
        with suppress(BrokenPipeError):  # the end of `replies` tells of the child's death
            print(json.dumps(request), file=self.process.stdin, flush=True)

    def replies(self) -> Iterator[Message]:
        """Yield each reply, until the child ends."""
        assert self.process.stdout is not None
        with self.process.stdout as lines:
            for line in lines:
                if line.startswith("{"):  # anything else was printed while Python started
                    yield json.loads(line)

    def close(self) -> None:
        """Tell the child that no request will follow."""
        assert self.process.stdin is not None
        with suppress(BrokenPipeError):
            self.process.stdin.close()

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()


class Parent:
    """The child's end. Users' code may print or read, so the pipes move away from standard input and output."""

    def __init__(self) -> None:
        self._requests = os.fdopen(os.dup(0))
        self._replies = os.fdopen(os.dup(1), "w")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)

    def requests(self) -> Iterator[Message]:
        """Yield each request, until the parent closes the pipe or dies."""
        return map(json.loads, self._requests)

    def reply(self, message: Message) -> None:
        with suppress(BrokenPipeError):  # the end of `requests` tells of the parent's death
            print(json.dumps(message), file=self._replies, flush=True)
