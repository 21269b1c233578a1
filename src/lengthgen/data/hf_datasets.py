"""Reads the rows of Parquet files and of Hugging Face datasets."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from lengthgen.errors import InputError, describe, require_extra

HUB = "hf:"
_NAME = re.compile(r"(?P<name>[^:]+)(?:(?::(?P<config>[^:]+))?:(?P<split>[\w.]+))?")
_SUFFIXES = (".parquet", ".pq", ".arrow")
_ROWS_AT_ONCE = 256


def is_columnar(file: Path) -> bool:
    return file.suffix.lower() in _SUFFIXES


def saved_files(folder: Path) -> list[Path]:
    """The rows' files of a dataset that `save_to_disk` wrote. Later work on it leaves other Arrow files beside them."""
    return sorted(folder.glob("data-*-of-*.arrow")) if (folder / "state.json").is_file() else []


def fetched(path: str, origin: Path) -> Path:
    """Load `hf:NAME`, `hf:NAME:SPLIT` or `hf:NAME:CONFIG:SPLIT`, and return a folder with that split's files alone."""
    match = _NAME.fullmatch(path.removeprefix(HUB))
    if match is None:
        raise InputError(f'expected hf:NAME, hf:NAME:SPLIT or hf:NAME:CONFIG:SPLIT, not "{path}"')
    require_extra("datasets", "datasets", "a Hugging Face dataset")
    from datasets import load_dataset

    local = origin / Path(match["name"]).expanduser()
    split = match["split"] or "train"
    with _explained(path):
        dataset = load_dataset(str(local) if local.is_dir() else match["name"], match["config"], split=split)
        files = [Path(entry["filename"]) for entry in dataset.cache_files]
        folder = files[0].parent / f"lengthgen-{split}"  # the library keeps all splits in one folder
    folder.mkdir(exist_ok=True)
    for file in files:
        with suppress(FileExistsError):
            (folder / file.name).hardlink_to(file)
    return folder


def read_columns(file: Path, pick: Callable[[list[str]], list[str]]) -> Iterator[dict[str, Any]]:
    """Yield each row of a file. Only the columns are read that `pick` takes from their names."""
    require_extra("datasets", "datasets", f"reading {file.name}")
    from datasets import Dataset
    from pyarrow.parquet import ParquetFile

    with _explained(file):
        if file.suffix.lower() == ".arrow":
            table = Dataset.from_file(str(file)).data.table
            batches = table.select(pick(table.column_names)).to_batches(_ROWS_AT_ONCE)
        else:
            parquet = ParquetFile(file)
            batches = parquet.iter_batches(_ROWS_AT_ONCE, columns=pick(parquet.schema_arrow.names))
        for batch in batches:
            yield from batch.to_pylist()


@contextmanager
def _explained(source: object) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # the libraries have many kinds
        raise InputError(f"cannot read {source}: {describe(error)}") from error
