"""Runs llama.cpp's server on a GGUF file, for the benchmark of `adapt` and the test of `export`."""

import json
import socket
import subprocess
import time
from contextlib import closing, contextmanager, suppress
from functools import partial
from http.client import HTTPConnection


@contextmanager
def served(file, flags, seconds=60):
    """Start `llama-server` from the PATH, and yield a function that posts a body to its /completion.

    The start, and each request, may take up to `seconds`.
    """
    deadline = time.monotonic() + seconds
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    place = ["--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(["llama-server", "--model", file, *place, *flags]) as server:
        try:
            while not _is_ready(port, seconds):
                assert server.poll() is None, "llama-server has ended"
                assert time.monotonic() < deadline, "llama-server is not ready in time"
                time.sleep(0.2)
            yield partial(_complete, port, seconds)
        finally:
            server.kill()


def _ask(port, seconds, path, body=None):
    with closing(HTTPConnection("127.0.0.1", port, timeout=seconds)) as connection:
        connection.request("POST" if body else "GET", path, body and json.dumps(body))
        response = connection.getresponse()
        return response.status, json.load(response)


def _is_ready(port, seconds):
    with suppress(ConnectionError):
        return _ask(port, seconds, "/health")[0] == 200
    return False


def _complete(port, seconds, body):
    status, reply = _ask(port, seconds, "/completion", body)
    assert status == 200, reply
    return reply
