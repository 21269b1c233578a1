"""Measures the time and the peak of memory that one measurement takes."""

import mmap
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import Event, Thread

import torch

from lengthgen.devices import name_of
from lengthgen.store.probe_records import Cost

_STATM = Path("/proc/self/statm")
_SAMPLE_SECONDS = 0.02


def hardware(device: torch.device) -> str:
    """Name what a time depends on: the processor, and the number of threads."""
    name = torch.cpu.get_capabilities().get("cpu_name") if device.type == "cpu" else None
    return f"{name or name_of(device)}, {torch.get_num_threads()} CPU threads"


@contextmanager
def measure_cost(device: torch.device) -> Iterator[Cost]:
    """Measure the time and the peak of memory of a block, and fill them into the `Cost` that it is given."""
    cost = Cost(None, 0.0, hardware(device))
    done = Event()

    def sample() -> None:
        while device.type == "cpu" and _STATM.exists():
            cost.memory = max(cost.memory or 0, int(_STATM.read_text().split()[1]) * mmap.PAGESIZE)
            if done.wait(_SAMPLE_SECONDS):
                return

    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    sampler, started = Thread(target=sample, daemon=True), time.perf_counter()
    sampler.start()
    try:
        yield cost
    finally:
        cost.seconds = time.perf_counter() - started
        done.set()
        sampler.join()
    if device.type == "cuda":
        cost.memory = torch.cuda.max_memory_allocated(device)
