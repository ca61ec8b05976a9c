"""The numbers and bools in the cells of CSV and TSV. Each remembers how it was typed, and str gives that."""

from __future__ import annotations

import json
from typing import Any


class _AsTyped:
    text: str

    def __str__(self) -> str:
        return self.text


class _Int(_AsTyped, int):
    pass


class _Float(_AsTyped, float):
    pass


def value_of_cell(text: str) -> bool | int | float:
    """For a cell in a column of numbers, or of bools."""
    if text in ("True", "False"):
        return text == "True"
    bare = text.strip().lower()
    value: _Int | _Float
    if bare in ("true", "false"):
        value = _Int(bare == "true")  # bool can have no subclass
    else:
        value = _Int(bare) if bare.lstrip("+-").isdigit() else _Float(bare)
    value.text = text
    return value


Cells = list[tuple[str, str, bool, bool]]  # each column's name and text, whether that is JSON, and whether a number


def row_of(cells: Cells) -> dict[str, Any]:
    return {
        name: json.loads(text) if is_json else value_of_cell(text) if is_number else text
        for name, text, is_json, is_number in cells
    }
