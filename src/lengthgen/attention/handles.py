"""Lets a compiled graph, which can carry only tensors and numbers, name a Python object."""

import secrets
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from lengthgen.errors import InputError

_OBJECTS: WeakValueDictionary[int, Any] = WeakValueDictionary()
_NUMBERS = count(secrets.randbits(62))
"""From a random start, so that a handle that another process has saved names nothing."""


def new_handle(target: object) -> Tensor:
    """Make a tensor that names `target` while that lives. A plain number would need one graph for each object."""
    number = next(_NUMBERS)
    _OBJECTS[number] = target
    with torch.inference_mode(False):  # a backward pass may have to keep it
        return torch.tensor(number, device="cpu")


def resolve(handle: Tensor | None) -> Any:
    """Return the object that a handle names, or None for no handle."""
    if handle is None:
        return None
    target = _OBJECTS.get(int(handle))
    if target is None:
        raise InputError("a compiled call of attention needs its encoding and its pattern until its backward pass")
    return target
