"""Settings between Python's values and the engine's text."""

import numbers
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

PathLike = str | os.PathLike[str]
Settings = Mapping[str, Any]


def _raw(key: str, value: object) -> object:
    if hasattr(value, "tolist"):  # NumPy's arrays and scalars
        value = value.tolist()
    if value is None:
        return None
    if isinstance(value, bool):
        return b"true" if value else b"false"
    if isinstance(value, numbers.Real):
        return str(value).encode()
    if isinstance(value, str | os.PathLike):
        return os.fsencode(value)
    if isinstance(value, list | tuple | range):
        return [_raw(key, item) for item in value]
    raise TypeError(f"{key}: a setting is a number, a text, a path, a bool, None or a list, not {type(value).__name__}")


def flattened(settings: Settings | None, prefix: str = "") -> list[tuple[str, object]]:
    """{"model": {"layers": 2}} and {"model.layers": 2} both give [("model.layers", b"2")]."""
    if not isinstance(settings, Mapping | None):
        raise TypeError(f"settings are a dict, such as {{'model.layers': 2}}, and not {type(settings).__name__}")
    pairs: list[tuple[str, object]] = []
    for name, value in (settings or {}).items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping):
            pairs += flattened(value, key + ".") or [(key, None)]
        else:
            pairs.append((key, _raw(key, value)))
    return pairs


def parsed(text: str) -> dict[str, Any]:
    """A config's YAML as a dict with dotted keys."""
    import yaml

    def entries(node: dict[str, Any], prefix: str) -> Iterable[tuple[str, Any]]:
        for name, value in node.items():
            yield from entries(value, f"{prefix}{name}.") if isinstance(value, dict) else [(prefix + name, value)]

    text = re.sub(r"^( *)(\w+):", r'\1"\2":', text, flags=re.MULTILINE)  # or a key named "on" would be True
    return dict(entries(yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)), ""))
