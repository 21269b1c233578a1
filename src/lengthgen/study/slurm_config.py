"""The `[slurm]` section."""

import re
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field

from lengthgen.config.spec import Count, Natural, Spec, as_list
from lengthgen.errors import InputError, shorten


def _read_minutes(value: Any) -> Any:
    """Read a time limit as minutes, from one of Slurm's own forms or from a number with a unit."""
    if not isinstance(value, str):
        return value.hour * 60 + value.minute + bool(value.second) if hasattr(value, "hour") else value
    text = value.strip().lower()
    if match := re.fullmatch(r"(\d{1,6}) ?(m|min|h|d|)", text):
        return int(match[1]) * {"h": 60, "d": 1440}.get(match[2], 1)
    if match := re.fullmatch(r"(?:(\d{1,4})-(\d\d?)(?::(\d\d?)(?::(\d\d?))?)?)|(?:(\d{1,4}):)?(\d{1,4}):(\d\d?)", text):
        numbers = [int(part or 0) for part in match.groups()]
        days, hours, minutes, seconds = numbers[:4] if match[1] else [0, *numbers[4:]]
        return (days * 24 + hours) * 60 + minutes + -(-seconds // 60)
    raise InputError(f'should be minutes, or a time such as "12h" or "1-12:00:00", not {shorten(repr(value))}')


GPU_OPTIONS = ("gres", "gpus_per_node", "gpus_per_task", "gpus")
"""The options of sbatch that ask for GPUs."""
_OWN_KEYS = {"time": "time", "nodes": "nodes", "cpus_per_task": "cpus"}
"""The options of sbatch that a study must know of, each with its key in the section."""
Word = Annotated[str, Field(pattern=r"^[^\r\n]+$")]


class SlurmConfig(Spec):
    """The options of Slurm jobs."""

    partition: Word | None = None
    """By default the cluster's own."""
    time: Annotated[Count, BeforeValidator(_read_minutes)] = 240
    """A job's limit: minutes, "12h", or as Slurm writes it. A run that reaches it saves and is requeued."""
    gpus: Natural = 0
    """GPUs a node. Each gets a process, and a run's processes train it together."""
    nodes: Count = 1
    """Nodes a run."""
    cpus: Count = 1
    """Cores a process."""
    memory: Word | None = None
    """Memory a node, as Slurm writes it: "32G". By default the cluster's own."""
    account: Word | None = None
    """The account to charge."""
    at_once: Count = 256
    """The most runs of an array that go at once."""
    requeues: Natural = 50
    """How often a run may reach the time limit."""
    setup: Annotated[list[str], BeforeValidator(as_list)] = []
    """Shell lines to run first, such as "module load cuda"."""
    options: dict[Annotated[str, Field(pattern=r"^[a-z][a-z_-]*$")], Word | int | bool] = {}
    """Further options of sbatch, such as { qos = "long" }. One that is false is left out."""

    @classmethod
    def read(cls, options: Any) -> Self:
        """Read the section, and bring its keys into line with the `options` that say the same."""
        given = super().read(options).options
        flags = {name.replace("-", "_"): value for name, value in given.items()}
        if len(flags) < len(given):
            raise InputError("one option is given twice, with dashes and with underscores", "options")
        if "array" in flags:
            raise InputError("the array has one job for each run; to limit it, set slurm.at_once", "options.array")
        own = {key: flags.pop(name) for name, key in _OWN_KEYS.items() if name in flags}
        config = super().read(options | own | {"options": flags})
        if (gpus := config.gpus_in_options()) and config.gpus not in (0, gpus):
            raise InputError(f"is {config.gpus}, but slurm.options asks for {gpus} a node", "gpus")
        return config.model_copy(update={"gpus": gpus or config.gpus})

    def gpus_in_options(self) -> int:
        """The GPUs a node that `options` ask for."""
        for name in (name for name in GPU_OPTIONS if self.options.get(name, False) is not False):
            requests = [text.split(":") for text in str(self.options[name]).split(",")]
            if name == "gres":
                requests = [fields for fields in requests if fields[0].removeprefix("gres/") == "gpu"]
            if count := sum(int(fields[-1]) if fields[-1].isdecimal() else 1 for fields in requests):
                if name == "gpus" and count % self.nodes:
                    raise InputError(f"{count} GPUs cannot be shared evenly by {self.nodes} nodes", "options.gpus")
                return {"gpus": count // self.nodes, "gpus_per_task": max(self.gpus, 1)}.get(name, count)
        return 0

    @property
    def processes(self) -> int:
        return self.nodes * max(self.gpus, 1)
