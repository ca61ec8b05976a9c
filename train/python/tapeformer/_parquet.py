"""Parquet files, through pyarrow, for train/data/parquet_rows.cpp. A ValueError from here becomes an InputError."""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any


def class_names(schema: Any) -> dict[str, list[str]]:
    """By column, the names behind its class ids, as the datasets library keeps them in an Arrow schema."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"].items()
    except (AttributeError, KeyError, TypeError, ValueError):
        return {}
    found = {}
    for column, feature in features:
        while feature and (isinstance(feature, list) or "feature" in feature):  # a list of ids, such as tags
            feature = feature[0] if isinstance(feature, list) else feature["feature"]
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and feature.get("names"):
            found[column] = feature["names"]
    return found


def _named(value: Any, names: list[str]) -> Any:
    if isinstance(value, list):
        return [_named(item, names) for item in value]
    if not isinstance(value, int) or value >= len(names):
        return value
    return names[value] if value >= 0 else None


def with_class_names(row: Mapping[str, Any], names: Mapping[str, list[str]]) -> dict[str, Any]:
    return {column: _named(value, names[column]) if column in names else value for column, value in row.items()}


def _as_json(value: Any) -> Any:
    """Old writers store text as bytes. JSON has no NaN, which pandas writes for a missing value."""
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value.decode() if isinstance(value, bytes) else value


def parquet_batches(path: Path, columns: list[str]) -> Iterator[str]:
    """Arrays of rows, as JSON. If no column is asked for, or one that it lacks: one row of all its own, each null."""
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise ValueError("reading it needs pyarrow: pip install pyarrow") from error

    try:
        # Given a name, pyarrow would also take it for a URL.
        with open(path, "rb") as file:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20)
            present, names = table.schema_arrow.names, class_names(table.schema_arrow)
            if not columns or not set(columns) <= set(present):
                yield json.dumps([dict.fromkeys(present)])
                return
            for batch in table.iter_batches(256, columns=list(dict.fromkeys(columns)), use_threads=False):
                rows = [with_class_names(row, names) for row in batch.to_pylist()]
                yield json.dumps(_as_json(rows), ensure_ascii=False, default=str)
    except UnicodeDecodeError as error:
        raise ValueError(f"the bytes in {' or '.join(columns)} are not UTF-8 text") from error
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"pyarrow cannot read it: {error}") from error
