"""What each block of a trained model does."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterable
from typing import Any

from . import _core
from ._display import display
from ._model import Model, _as_typed
from ._rows import Data, path_of
from ._runs import Report, Sweep
from ._settings import PathLike, Settings, flattened


class Layers(Report):
    """The page of `layers`. Its `results` are what `layers --json` prints."""

    def __init__(self, page: _core.Page, out: PathLike | None, results: dict[str, Any]) -> None:
        super().__init__(page, out)
        self.results = results


def layers(
    model: Model | Sweep | PathLike | Iterable[PathLike],
    data: Data | None = None,
    out: PathLike | None = None,
    *,
    target: PathLike | None = None,
    settings: Settings | None = None,
    tokens: int | None = None,
    map_tokens: int | None = None,
    map_blocks: int = 16,
    quiet: bool = False,
) -> Layers:
    """Measures how far each block turns the stream, and what skipping it or swapping it with the next costs.

    Args:
        model: A Model, anything that `load` takes, several of those paths, or a sweep.
        data: A file or rows. By default it is the validation split of each model's run.
        out: An HTML file.
        target: For pairs, the file that is aligned with `data`.
        settings: As for `load`.
        tokens: Scores a sample of about this many, in place of all the data.
        map_tokens: The sample for the maps of pairs of blocks. It is 2048 with `out`, and else 0, for no maps.
        map_blocks: The most blocks of a stack in those maps.
    """
    if data is None and target is not None:
        raise _core.InputError("target goes with data")
    pairs = flattened(settings)
    overrides = [f"{key}={_as_typed(raw)}" for key, raw in pairs]
    reading = dict(pairs)
    given: _core.Model | list[PathLike]
    if isinstance(model, Model):
        if overrides:
            raise _core.InputError("this model is loaded already. Give its settings to load")
        given, reading = model._model, {"data.text_field": model.config["data.text_field"]}
    elif isinstance(model, Sweep):
        given = [model.folder]
    else:
        given = [model] if isinstance(model, str | os.PathLike) else list(model)
    files = ([] if data is None else [path_of(data, reading)]) + ([] if target is None else [target])
    if out is not None:
        _core.Page.check_replaceable(out)
    if map_tokens is None:
        map_tokens = 0 if out is None else 2048
    with model._lock if isinstance(model, Model) else contextlib.nullcontext(), display(quiet) as shown:
        page, results = _core.layers(given, overrides, files, tokens, map_tokens, map_blocks, shown)
    return Layers(page, out, json.loads(results))
