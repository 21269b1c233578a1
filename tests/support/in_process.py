"""Carries out a study's runs in the test's own process. A worker would take seconds to import torch."""

from threading import Event

import torch

from lengthgen.devices import without_denormals
from lengthgen.execution.job import RunJob
from lengthgen.training.distributed import DistributedGroup


def run_in_this_process(folder, requests, slots, listener):
    """Stands in for `run_in_workers`, around the same `RunJob`. The tests in execution/ use real workers."""
    listener.begin({request.run: request.steps for request in requests}, min(len(slots), len(requests)))
    outcomes, threads = {}, torch.get_num_threads()
    for request in requests:
        job = RunJob(folder.run(request.run), request.methods, slots[0], listener, Event(), DistributedGroup())
        with without_denormals():
            outcomes[request.run] = job.execute()
        listener.finish(request.run, outcomes[request.run])
    torch.set_num_threads(threads)
    return outcomes
