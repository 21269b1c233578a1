"""Runs llama.cpp's server on a GGUF file, for the benchmark of `adapt` and the test of `export`."""

import json
import socket
import subprocess
import time
from contextlib import closing, contextmanager, suppress
from functools import partial
from http.client import HTTPConnection


@contextmanager
def served(file, flags=()):
    """Start `llama-server` from the PATH, and yield a function that posts a body to its /completion."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    place = ["--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(["llama-server", "--model", file, *place, *flags]) as server:
        try:
            while not _is_ready(port):
                assert server.poll() is None, "llama-server has ended"
                time.sleep(0.2)
            yield partial(_complete, port)
        finally:
            server.kill()


def _ask(port, path, body=None):
    with closing(HTTPConnection("127.0.0.1", port, timeout=3600)) as connection:
        connection.request("POST" if body else "GET", path, body and json.dumps(body))
        response = connection.getresponse()
        return response.status, json.load(response)


def _is_ready(port):
    with suppress(ConnectionError):
        return _ask(port, "/health")[0] == 200
    return False


def _complete(port, body):
    status, reply = _ask(port, "/completion", body)
    assert status == 200, reply
    return reply
