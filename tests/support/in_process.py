"""Carries out a study's runs in the test's own process. A worker would take seconds to import torch."""

from threading import Event

import torch

from lengthgen.devices import without_denormals
from lengthgen.runs.training import Workplace, carry_out
from lengthgen.training.distributed import DistributedGroup


def run_in_this_process(work, devices, listener):
    """Stands in for `run_in_workers`, around the same `carry_out`. The tests in launch/ use real workers."""
    listener.begin(work.stacks, len(devices))
    outcomes, threads = {}, torch.get_num_threads()
    workplace = Workplace(devices[0], DistributedGroup(), Event(), listener.notice, listener.update)
    for stack in work.stacks:
        with without_denormals():
            statuses = carry_out([(work.folder.run(each.run), each.methods) for each in stack], workplace)
        for request, status in zip(stack, statuses, strict=True):
            outcomes[request.run] = status
            listener.finish(request.run, status)
    torch.set_num_threads(threads)
    return outcomes
