"""A model's size, cost and exports."""

import json
from collections.abc import Mapping
from typing import Any

from . import _core
from ._display import display
from ._model import Model, _as_typed
from ._rows import Data
from ._runs import _with_data
from ._settings import PathLike, Settings, flattened


def info(
    source: Model | PathLike | Settings,
    settings: Settings | None = None,
    *,
    data: Data | None = None,
    parameters: bool = False,
    quiet: bool = False,
) -> dict[str, Any]:
    """What `tapeformer info --json` prints for a config, a Model, or anything that `load` takes.

    `export_formats` lists the formats that can hold the model. `export_obstacles` says what keeps it from each of the
    others, and `export_caveats` which readers of a format cannot run it. A config needs `data` or "model.vocab_size".
    With `parameters`, the result has each parameter's name and shape instead.
    """
    pairs = _with_data(settings, data, None)
    with display(quiet) as shown:
        if isinstance(source, Model):
            if pairs:
                raise _core.InputError("a loaded Model takes no settings or data. Give them to load")
            text = _core.model_info(source._model, [], parameters, shown)
        elif isinstance(source, Mapping):
            text = _core.config_info(None, flattened(source) + pairs, parameters, shown)
        elif _core.is_model(source):
            text = _core.model_info(source, [f"{key}={_as_typed(raw)}" for key, raw in pairs], parameters, shown)
        else:
            text = _core.config_info(source, pairs, parameters, shown)
    return dict(json.loads(text))
