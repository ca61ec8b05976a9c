"""Training, sweeps, probes and reports."""

from __future__ import annotations

import csv
import json
import os
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from . import _core, _registry
from ._display import display, framed
from ._model import Hooks, Model, load
from ._rewards import Rewards, register_rewards
from ._rows import Data, path_of
from ._settings import PathLike, Settings, flattened, parsed
from ._signals import saving_on_signals

Callback = Callable[[dict[str, float]], object]


class Run:
    """A run folder. A notebook displays it as its report."""

    def __init__(self, folder: PathLike) -> None:
        self.folder = Path(folder).absolute()

    def _lines(self, name: str) -> list[dict[str, Any]]:
        file = self.folder / name
        return [json.loads(line) for line in file.read_bytes().split(b"\n")[:-1]] if file.exists() else []

    @property
    def summary(self) -> dict[str, Any]:
        """How it ended: `status`, `steps`, the `val_loss` of its `model`, its `loss_spike_score`, and more."""
        return dict(json.loads((self.folder / "summary.json").read_bytes()))

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """A dict for each logged step. Those of evaluated steps have `val_loss`."""
        return self._lines("metrics.jsonl")

    @property
    def samples(self) -> list[dict[str, Any]]:
        """What the model wrote at its evaluations: a dict of `step`, `prompt` and `text` for each sample."""
        return self._lines("samples.jsonl")

    @property
    def diagnostics(self) -> list[dict[str, Any]]:
        """The measures of each layer, at the steps that `diagnostics.every` asks for."""
        return self._lines("diagnostics.jsonl")

    @property
    def first_fault(self) -> dict[str, Any] | None:
        """If it stalled or diverged, the first measure to leave its range: `step`, `layer`, `measure`, `value` and
        `range`. `layer` is None for the head, and `value` is None if it was not finite.
        """
        fault = json.loads(_core.first_fault(self.folder))
        return fault and dict(fault)

    @property
    def config(self) -> dict[str, Any]:
        """Every setting, by its dotted key. Its paths are absolute."""
        return parsed(_core.resolved_config(self.folder / "config.yaml"))

    @cached_property
    def model(self) -> Model:
        """The model of its best checkpoint, as `load` gives it."""
        return load(self.folder)

    def __fspath__(self) -> str:
        return str(self.folder)

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r})"

    def _repr_html_(self) -> str:
        return framed((self.folder / "report.html").read_text("utf-8", "replace"))


class Sweep:
    """A sweep's folder. It prints as the table of its arms, and a notebook displays it as its report."""

    def __init__(self, folder: PathLike, table: str) -> None:
        self.folder = Path(folder).absolute()
        self._table = table

    @property
    def results(self) -> list[dict[str, Any]]:
        """The rows of results.csv: each run's place on the axes, its `val_loss`, `outcome` and `folder`."""

        def value(key: str, cell: str) -> object:
            for kind in (int, float):
                try:
                    return kind(cell)
                except ValueError:
                    pass
            return {"true": True, "false": False}.get(cell, cell or None) if key == "is_lower_bound" else cell or None

        with open(self.folder / "results.csv", encoding="utf-8", newline="") as file:
            return [{key: value(key, cell) for key, cell in row.items()} for row in csv.DictReader(file)]

    @property
    def runs(self) -> list[Run]:
        """In the order of `results`."""
        return [Run(self.folder / row["folder"]) for row in self.results]

    def __fspath__(self) -> str:
        return str(self.folder)

    def __repr__(self) -> str:
        return self._table

    def _repr_html_(self) -> str:
        return framed((self.folder / "report.html").read_text("utf-8", "replace"))


class Report:
    """A page of plots, which a notebook displays. It prints as its findings."""

    def __init__(self, page: _core.Page, out: PathLike | None) -> None:
        self._page = page
        if out is not None:
            self.save(out)

    def save(self, file: PathLike) -> None:
        """Writes it as one HTML file. It replaces only another report."""
        self._page.save(file)

    def __repr__(self) -> str:
        return str(self._page.text())

    def _repr_html_(self) -> str:
        return framed(self._page.html())


class Probe(Report):
    """A probe's page. Its `results` have a dict for each depth and placement, as `probe --json` prints them."""

    def __init__(self, page: _core.Page, out: PathLike | None, results: list[dict[str, Any]]) -> None:
        super().__init__(page, out)
        self.results = results


def _with_data(
    settings: Settings | None, data: Data | None, validation: Data | None, reward: Rewards | str | None = None
) -> list[tuple[str, object]]:
    pairs = flattened(settings)
    if reward is not None:
        if "objective.reward" in dict(pairs):
            raise _core.InputError("the settings have objective.reward, and reward is given too. Keep one")
        pairs += flattened({"objective.reward": reward if isinstance(reward, str) else register_rewards(reward)})
    for key, rows in (("data.path", data), ("data.validation_path", validation)):
        if rows is None:
            continue
        if key in dict(pairs):
            raise _core.InputError(f"the settings have {key}, and data is given too. Keep one")
        pairs += flattened({key: path_of(rows, dict(pairs))})
    return pairs


def train(
    config: PathLike | Settings | None = None,
    settings: Settings | None = None,
    out: PathLike | None = None,
    *,
    data: Data | None = None,
    validation: Data | None = None,
    reward: Rewards | str | None = None,
    resume: bool = False,
    stop_after: int | None = None,
    callbacks: Iterable[Callback] | Callback = (),
    hooks: Hooks | None = None,
    quiet: bool = False,
) -> Run:
    """Trains a model, as `tapeformer train` does.

    Ctrl-C, SIGTERM, SIGHUP and an error in a hook, a block or a callback all save the run before they take effect.

    Args:
        config: A YAML file, the name of a shipped config such as "quickstart", or a dict of settings.
        settings: Overrides, such as {"model.layers": 6}. Dicts may also nest.
        out: The run folder. By default it is a new one under runs/.
        data: In place of data.path: a path, or rows, each of which is a text or a dict.
        validation: The same, in place of data.validation_path.
        reward: In place of objective.reward: a function, as `tapeformer.reward` describes it. Or a list of them,
            or of (function, weight) pairs, whose scores are added.
        resume: Continues the run in `out`.
        stop_after: Saves and stops at this step, on the same schedule.
        callbacks: Each gets every step's metrics as a dict. Returning False saves and stops the run.
        hooks: Set in every step and evaluation; see `Model.logits`.
        quiet: Shows no messages and no progress.
    """
    file, first = (None, flattened(config)) if isinstance(config, Mapping) else (config, [])
    functions = [callbacks] if callable(callbacks) else list(callbacks)

    def on_step(metrics: dict[str, float]) -> bool:
        answers = [function(metrics) for function in functions]
        return all(answer is None or bool(answer) for answer in answers)

    pairs = first + _with_data(settings, data, validation, reward)
    _registry.declare_versions()
    with saving_on_signals(), display(quiet) as shown:
        return Run(_core.train(file, pairs, out, resume, stop_after, on_step if functions else None, hooks, shown))


def sweep(
    plan: PathLike | Settings,
    settings: Settings | None = None,
    out: PathLike | None = None,
    *,
    data: Data | None = None,
    validation: Data | None = None,
    reward: Rewards | str | None = None,
    quiet: bool = False,
) -> Sweep:
    """Trains a grid of configs, one on each core, as `tapeformer sweep` does. Calling it again continues it.

    Args:
        plan: A sweep file, or a dict with the same keys: `base`, `set`, `arms`, `grid` and `parameters`.
        settings: Overrides for every run. {"grid.seed": [1, 2]} sets an axis.
        out: The sweep's folder. By default it is runs/ and the file's name, or runs/sweep.
        reward: As for `train`.
    """
    file, own = (None, flattened(plan)) if isinstance(plan, Mapping) else (plan, [])
    folder = Path("runs", Path(file or "sweep").stem) if out is None else out
    pairs = _with_data(settings, data, validation, reward)
    with saving_on_signals(), _registry.worker_command(own + pairs) as worker, display(quiet) as shown:
        return Sweep(folder, _core.sweep(file, own, pairs, folder, worker, shown))


def probe(
    config: PathLike | Settings | None = None,
    settings: Settings | None = None,
    out: PathLike | None = None,
    *,
    depths: Iterable[int] = (2, 8, 32),
    placements: Iterable[str] = ("pre", "post"),
    widths: Iterable[int] | None = None,
    seeds: int = 8,
    quiet: bool = False,
) -> Probe:
    """Measures signal and gradient in untrained stacks, as `tapeformer probe` does. `out` is an HTML file.

    With `widths`, it runs the coordinate check instead.
    """
    file, first = (None, flattened(config)) if isinstance(config, Mapping) else (config, [])
    names = [placements] if isinstance(placements, str) else list(placements)
    with display(quiet) as shown:
        given = first + flattened(settings)
        if widths is None:
            page, results = _core.probe(file, given, list(map(str, depths)), names, seeds, shown)
        else:
            page, results = _core.check_coordinates(file, given, list(map(str, widths)), seeds, shown)
    return Probe(page, out, json.loads(results))


def report(
    runs: PathLike | Iterable[PathLike], out: PathLike | None = None, *, table: PathLike | None = None
) -> Report:
    """Compares runs or sweeps, or their folders, on one page.

    Args:
        out: An HTML file.
        table: A .csv, .md or .tex file, for each setting's mean, deviation and count of seeds.
    """
    return Report(_core.report([runs] if isinstance(runs, str | os.PathLike) else list(runs), out, table), None)
