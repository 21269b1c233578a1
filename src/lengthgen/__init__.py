"""Transformer length generalization: trained short, does a model work long, how reliably, and why?

The names in `__all__` are the public interface. Submodules are internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lengthgen.version import __version__ as __version__

if TYPE_CHECKING:
    from lengthgen.attention import Cache, Encoding, Pattern, Weighting
    from lengthgen.config.spec import Spec
    from lengthgen.discovery.study import discover
    from lengthgen.encodings import encoding
    from lengthgen.errors import InputError
    from lengthgen.functional import attend
    from lengthgen.ids import IdScheme
    from lengthgen.model.custom import Block, Model
    from lengthgen.patterns import pattern
    from lengthgen.pretrained.extension import extend
    from lengthgen.report.summary import read
    from lengthgen.runs.loading import load
    from lengthgen.tasks import Column, Columns, Example, Task
    from lengthgen.theory.curves import score_curve
    from lengthgen.weightings import weighting
    from lengthgen.workflow import run

__all__ = [
    "Block",
    "Cache",
    "Column",
    "Columns",
    "Encoding",
    "Example",
    "IdScheme",
    "InputError",
    "Model",
    "Pattern",
    "Spec",
    "Task",
    "Weighting",
    "attend",
    "discover",
    "encoding",
    "extend",
    "load",
    "pattern",
    "read",
    "run",
    "score_curve",
    "weighting",
]

# Imported on first use, so that the command line starts without torch.
_HOMES = {
    "Block": "model.custom",
    "Cache": "attention",
    "Column": "tasks",
    "Columns": "tasks",
    "Encoding": "attention",
    "Example": "tasks",
    "IdScheme": "ids",
    "InputError": "errors",
    "Model": "model.custom",
    "Pattern": "attention",
    "Spec": "config.spec",
    "Task": "tasks",
    "Weighting": "attention",
    "attend": "functional",
    "discover": "discovery.study",
    "encoding": "encodings",
    "extend": "pretrained.extension",
    "load": "runs.loading",
    "pattern": "patterns",
    "read": "report.summary",
    "run": "workflow",
    "score_curve": "theory.curves",
    "weighting": "weightings",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'lengthgen' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"lengthgen.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
