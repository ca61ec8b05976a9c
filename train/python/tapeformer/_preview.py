"""What a run would train on."""

import json
from collections.abc import Mapping
from typing import Any

from . import _core
from ._display import display
from ._rows import Data
from ._runs import _with_data
from ._settings import PathLike, Settings, flattened


def preview(
    config: PathLike | Settings | None = None,
    settings: Settings | None = None,
    *,
    data: Data | None = None,
    validation: Data | None = None,
    rows: int = 3,
    quiet: bool = False,
) -> dict[str, Any]:
    """What `train` would train on with these arguments, as `tapeformer preview --json` prints it.

    `columns` maps each column to its role, or to None. `rows` and `validation_rows` are counts, and `labels` counts
    each class. `examples` has up to `rows` texts as the model will see them, with what is scored between ⟦ and ⟧.
    `tokens`, `validation_tokens` and `passes` say how much data there is, and how often the run would read it. Under
    `data.weights`, `sources` has the same for each source, with its `name` and `share`.
    """
    file, own = (None, flattened(config)) if isinstance(config, Mapping) else (config, [])
    with display(quiet) as shown:
        return dict(json.loads(_core.preview(file, own + _with_data(settings, data, validation), rows, shown)))
