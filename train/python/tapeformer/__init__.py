"""Train and study small transformers, fast, on a CPU.

run = tapeformer.train("quickstart", {"data.path": "book.txt"})
print(run.model.generate("Once upon a time"))
"""

from pathlib import Path as _Path

from . import _core, nn, ops
from ._batches import Answer, Batch, Example
from ._blocks import block
from ._core import Error, InputError, Tape, Var
from ._info import info
from ._layers import Layers, layers
from ._model import Model, export, load
from ._objectives import Chunk, Objective, objective
from ._preview import preview
from ._rewards import reward
from ._runs import Probe, Report, Run, Sweep, probe, report, sweep, train
from ._weights import Optimizer

__all__ = [
    "Answer",
    "Batch",
    "Chunk",
    "Error",
    "Example",
    "InputError",
    "Layers",
    "Model",
    "Objective",
    "Optimizer",
    "Probe",
    "Report",
    "Run",
    "Sweep",
    "Tape",
    "Var",
    "__version__",
    "block",
    "export",
    "info",
    "layers",
    "load",
    "nn",
    "objective",
    "ops",
    "preview",
    "probe",
    "report",
    "reward",
    "sweep",
    "train",
]

__version__: str = _core.version
_core.add_config_folder(_Path(__file__).parent / "configs")
