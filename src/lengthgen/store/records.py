"""Converts between JSON and the dataclasses that describe what is stored.

A record's field names are the stored keys. To rename one, or to add one with no default, is to change the format.
"""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python

from lengthgen.errors import DamagedError

T = TypeVar("T")
_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


def dump_record(value: Any) -> Any:
    """Turn a record, or a list or dict of records, into plain data for JSON."""
    return to_jsonable_python(value, inf_nan_mode="constants")


def dump_briefly(record: Any) -> dict[str, Any]:
    """Dump a record without the fields that have their defaults, for a file that people read."""
    return dump_record(_adapter(type(record)).dump_python(record, exclude_defaults=True))


def load_record(kind: type[T], data: Any, file: Path) -> T:
    """Turn the JSON of `file` into a record, or raise a `DamagedError` that names the key at fault."""
    try:
        return _adapter(kind).validate_python(data)
    except ValidationError as error:
        fault = error.errors()[0]
        key = ".".join(map(str, fault["loc"]))
        parts = [f"{file} is damaged", key, fault["msg"].lower()]
        raise DamagedError(": ".join(filter(None, parts))) from None
