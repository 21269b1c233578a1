"""A process that carries out stacks of runs, one after another."""

import gc
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from queue import SimpleQueue
from threading import Event, Thread

from lengthgen.processes import Message, Parent
from lengthgen.store.run_folder import RunFolder

GRACE_SECONDS = 8
"""How long a run that is told to stop has to save."""
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR2") if hasattr(signal, name)]
"""The signals that make a run save and stop. A scheduler warns of its time limit by SIGUSR2."""
WORKER_ENVIRONMENT = {
    # glibc hands freed tensors back to the system and faults them in again at every step, unless told not to.
    "MALLOC_MMAP_THRESHOLD_": str(1 << 25),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 29),
    # OpenMP's threads spin while they wait, which on a busy machine takes the core from the one they wait for.
    "GOMP_SPINCOUNT": "10000",
}


def main() -> None:
    parent = Parent()
    requests: SimpleQueue[Message | None] = SimpleQueue()
    stop = Event()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the launcher decides
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: stop.set())
    Thread(target=_listen, args=(parent, requests, stop), daemon=True).start()
    _serve(iter(requests.get, None), parent, stop)
    os._exit(0)  # taking torch down in order would take a second


def _listen(parent: Parent, requests: SimpleQueue[Message | None], stop: Event) -> None:
    """Queue each request. When the launcher stops or dies, end the process, so that no worker outlives it."""
    for request in parent.requests():
        requests.put(request)
    stop.set()
    requests.put(None)
    time.sleep(GRACE_SECONDS)
    os._exit(1)


def _serve(requests: Iterator[Message], parent: Parent, stop: Event) -> None:
    """Carry out each request, which is a stack of runs. Its output goes to the first run's output.log."""
    # These take seconds to import, and signals must be heeded before then.
    gc.disable()  # importing makes a million lasting objects, which the collector would only walk again and again
    import torch

    from lengthgen.devices import without_denormals
    from lengthgen.runs.training import Workplace, carry_out
    from lengthgen.training.distributed import DistributedGroup

    gc.freeze()
    gc.enable()

    with without_denormals():
        for request in requests:
            stack = [(RunFolder(Path(path)), methods) for path, methods in request["runs"].items()]
            _send_output_to(stack[0][0].path / "output.log")
            device = request["device"]
            if device.startswith("cuda"):
                torch.cuda.set_device(device)
            group = DistributedGroup.join(device) if request["together"] else DistributedGroup()
            statuses = carry_out(stack, Workplace(device, group, stop, lambda text: parent.reply({"notice": text})))
            with suppress(OSError):
                sys.stdout.flush()
            parent.reply({"statuses": [asdict(status) for status in statuses]})


def _send_output_to(file: Path) -> None:
    with file.open("ab") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)


if __name__ == "__main__":
    main()
