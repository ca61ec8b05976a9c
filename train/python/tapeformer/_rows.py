"""Python rows as data. They are written once to a file in the cache, named by its content, which a run then reads
like any other. So it resumes, sweeps and is evaluated in the same way."""

import hashlib
import json
import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ._parquet import class_names, with_class_names
from ._settings import PathLike

Data = PathLike | Iterable[str | Mapping[str, Any]]


def plain(value: Any) -> object:
    for method in ("tolist", "isoformat"):
        if hasattr(value, method):
            return getattr(value, method)()
    raise TypeError(f"it holds a {type(value).__name__}, which is not text, a number, a list or a dict")


def rows_of(data: Any) -> Iterable[object]:
    if hasattr(data, "to_pylist"):  # an Arrow table
        names = class_names(getattr(data, "schema", None))
        data = [with_class_names(row, names) for row in data.to_pylist()] if names else data.to_pylist()
    elif hasattr(getattr(data, "features", None), "arrow_schema"):  # a data set of the datasets library
        names = class_names(data.features.arrow_schema)
        data = (with_class_names(row, names) for row in data)
    elif hasattr(data, "to_dicts"):  # a frame of Polars
        data = data.to_dicts()
    elif hasattr(data, "iterrows"):  # a data frame, which would give its columns' names
        if data.columns.has_duplicates:
            raise ValueError(f"the frame has two columns named {data.columns[data.columns.duplicated()][0]!r}")
        data = data.astype(object).where(data.notna(), None).to_dict("records")
    elif hasattr(data, "notna"):  # one of its columns
        data = data.astype(object).where(data.notna(), None)
    if isinstance(data, Mapping | bytes | set | frozenset) or not isinstance(data, Iterable):
        hint = f". Pick one of {list(data)[:5]}, or give a list of dicts" if isinstance(data, Mapping) else ""
        raise TypeError(f"data is a path, or a sequence of texts or of dicts, and not a {type(data).__name__}{hint}")
    return data


def records_of(rows: Any) -> PathLike | bytes:
    """What a model is asked about: the path of a file, or else a JSON array. One text or dict is one row."""
    if isinstance(rows, os.PathLike):
        return rows
    return json.dumps([rows] if isinstance(rows, str | Mapping) else list(rows_of(rows)), default=plain).encode()


def _line(index: int, row: object, text_field: str) -> bytes:
    try:
        if not isinstance(row, str | Mapping | None):
            raise TypeError(f"it is a {type(row).__name__}, and not a text or a dict. Several files go in data.path")
        record = dict(row) if isinstance(row, Mapping) else {text_field: row}
        record = {key: None if isinstance(value, float) and value != value else value for key, value in record.items()}
        return json.dumps(record, ensure_ascii=False, allow_nan=False, default=plain).encode() + b"\n"
    except (TypeError, ValueError) as error:
        raise (TypeError if isinstance(error, TypeError) else ValueError)(f"row {index} of the data: {error}") from None


def path_of(data: Data, settings: Mapping[str, Any]) -> PathLike:
    """`settings` are flattened."""
    if isinstance(data, str | os.PathLike):
        return data
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tapeformer"
    folder = Path(os.fsdecode(settings.get("data.cache_folder") or cache))
    folder.mkdir(parents=True, exist_ok=True)
    fields = settings.get("data.text_field") or "text"
    text_field = os.fsdecode(fields[0] if isinstance(fields, list) else fields)
    digest = hashlib.sha256()
    with tempfile.TemporaryDirectory(dir=folder) as staging:
        with open(Path(staging, "rows"), "wb") as file:
            for index, row in enumerate(rows_of(data)):
                line = _line(index, row, text_field)
                digest.update(line)
                file.write(line)
        path = folder / f"rows-{digest.hexdigest()[:20]}.jsonl"
        if not path.exists():  # replacing it would make its tokens look stale
            os.replace(file.name, path)
    return path
