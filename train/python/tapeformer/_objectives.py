"""Objectives written in Python."""

from __future__ import annotations

import functools
import json
import math
import numbers
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias, TypeVar, cast

from . import _core, _registry
from ._batches import Answer, Batch, Example, core_examples, example_of, id_array
from ._cells import Cells, row_of
from ._core import Var
from ._model import Model
from ._objective_checks import check_class, check_instance, own_members

if TYPE_CHECKING:
    from ._batches import IdArray

Losses: TypeAlias = Var | tuple[Var, Mapping[str, Any]]
_Sums = dict[str, tuple[float, float]]


def _field(value: object) -> tuple[str, bool]:
    """Its text, and whether that is JSON."""
    return (str(value), False) if isinstance(value, str | numbers.Real) else (json.dumps(value), True)


class Chunk:
    """A few hundred of a batch's targets, in order. An objective's `token_loss` gets these."""

    def __init__(self, chunk: _core.Chunk) -> None:
        self._chunk = chunk

    @functools.cached_property
    def targets(self) -> IdArray:
        """int32 [targets]."""
        return id_array(self._chunk.targets(), -1)

    def value(self, name: str) -> Var:
        """[targets]: for each target, the number of this name in its example's `values`."""
        return self._chunk.value(name)

    def logits(self, other: Model) -> Var:
        """Another model's logits at the same places, [targets, vocabulary], as a constant.

        Each id must be the same token in both models.
        """
        if not isinstance(other, Model):
            raise TypeError(f"Chunk.logits takes a Model, from tapeformer.load, and not a {type(other).__name__}")
        with other._lock:
            return self._chunk.logits(other._model)


class Objective:
    """The base class of an objective of your own. `tapeformer.objective` registers it.

    Define `loss` or `token_loss`, or only `example` to keep the base's loss. Either returns its losses, or a pair of
    them and a dict of metrics: Vars or arrays of the same shape, whose means are logged as NAME and val_NAME.
    Only the run's model learns, so an objective may hold no weights of its own.

    Attributes:
        columns: With these, the data is rows that have them, and `example` lays each out.
        main_metric: The metric whose highest value chooses best.ckpt. By default it is the base's, if that makes
            the examples and has one. Otherwise the lowest validation loss chooses.
        baseline_loss: What `loss` gives for knowing nothing. Without it, a run's outcome is "unjudged".
    """

    columns: Sequence[str] = ()
    main_metric: str | None = None
    baseline_loss: float | None = None

    def __init__(self, config: Any) -> None:
        """Runs once in each process that trains, before the data is read. It may raise InputError.

        `config` has the keys under `objective` as attributes: yours, and built-in ones such as `z_loss`.
        """

    def example(self, row: dict[str, Any]) -> Example | Sequence[Example] | None:
        """Called once for each row. Returns an Example, a tuple of them that stay together, or None to skip it.

        In CSV and TSV, a column that has only numbers, or only true and false, comes as numbers. `str`, `answer` and
        `encode` still give such a cell as it was typed.
        """
        raise NotImplementedError

    def loss(self, model: Model, /, *batches: Any) -> Losses:
        """The loss of each row, [batch]. There is a Batch for each of a row's examples.

        A step descends the mean over all its rows, and that mean is also val_loss. Where the base makes the examples,
        its metrics are logged too. On the base "classify", model(batch) is [batch, labels], and a row's class is
        batch.targets[:, 0], or its score batch.values["score"].
        """
        raise NotImplementedError

    def token_loss(self, logits: Var, chunk: Chunk) -> Losses:
        """From logits of [targets, vocabulary] to the loss of each target, [targets].

        A step descends the mean over all its targets. That is val_objective, and val_loss stays the cross-entropy.
        """
        raise NotImplementedError

    def answer(self, prompt: str | Sequence[Mapping[str, Any]], text: str | Sequence[Mapping[str, Any]]) -> Example:
        """A prompt, which may be messages, and its answer, laid out as the base "chat" or "pairs" does.

        Only the answer and its end token are scored.
        """
        return example_of(_core.objective_answer(*_field(prompt), *_field(text)))

    def question(self, prompt: str | Sequence[Mapping[str, Any]]) -> Example:
        """Only a prompt, which may be messages, with no target. `Model.sample` answers it in `loss`."""
        return example_of(_core.objective_question(*_field(prompt)))

    def stop(self, reason: str, steps_in_a_row: int = 1) -> None:
        """In a loss: ends the run after this step, once it has been called in so many steps in a row.

        The run is scored and saved, and gives the reason. If every step called it, the run counts as abandoned.
        An evaluation's calls do nothing.
        """
        _core.objective_stop(reason, steps_in_a_row)

    def encode(self, text: str) -> list[int]:
        """The ids of a text, with no start or end token."""
        if not isinstance(text, str | numbers.Real):
            raise TypeError(f"encode takes a text, and not a {type(text).__name__}")
        return _core.objective_encode(str(text))


class _Keys:
    """The keys under `objective`. It notes which are read, so that the run can refuse one that has no effect."""

    def __init__(self, values: dict[str, Any]) -> None:
        self._values, self._read = values, set[str]()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in self._values:
            raise AttributeError(
                f"objective.{name} is not a key. Declare it in keys=, as are: {', '.join(self._values)}"
            )
        self._read.add(name)
        return self._values[name]


class _Limited:
    """Stands for the engine's model in a _RunModel, and refuses what that cannot do in the middle of a step."""

    def __init__(self, model: _core.RunModel) -> None:
        self.yaml, self.encode, self.decode = model.yaml, model.encode, model.decode

    def __getattr__(self, name: str) -> NoReturn:
        raise _core.InputError(
            "inside a loss, the run's model has model(batch), log_probs, sample, initial, encode, decode and config. "
            "It reads a tapeformer.Batch, and no texts or ids"
        )


class _RunModel(Model):
    """The model that `loss` is given."""

    def __init__(self, model: _core.RunModel) -> None:
        self._lent, self._lock = model, threading.RLock()
        self._model = cast(_core.Model, _Limited(model))

    def _on_batch(self, batch: Batch, of_targets: bool) -> Var:
        return _core.run_on_batch(self._lent, batch._batch, of_targets)

    def _sample(self, prompts: Batch, *options: Any) -> list[Answer]:
        made = self._lent.sample(prompts._batch, *options)
        return [Answer(example_of(each.example), each.ids, each.text, each.ended) for each in made]

    @property
    def initial(self) -> Model:
        return _RunModel(self._lent.initial())


def _defines(cls: type[Objective], method: str) -> bool:
    return getattr(cls, method) is not getattr(Objective, method)


class _Runner:
    """One instance of an objective, as the engine calls it. It checks what the instance returns."""

    def __init__(self, name: str, cls: type[Objective], values: dict[str, Any]) -> None:
        self.name, self.keys = name, _Keys(values)
        self.instance = cls(self.keys)
        self.members, self.calls = own_members(cls, Objective), 0
        check_instance(name, self.instance, self.members, has_run=False)
        self.main_metric, self.baseline_loss = self.instance.main_metric, self.instance.baseline_loss
        self.examples_in_a_row: int | None = None
        if tuple(self.instance.columns) != tuple(cls.columns):
            raise _core.InputError(f"set the columns of the objective '{name}' in its class, and not in __init__")
        if not isinstance(self.main_metric, str | None):
            raise TypeError(f"the main_metric of the objective '{name}' must be the name of a metric")
        if self.baseline_loss is None:
            return
        if not _defines(cls, "loss"):
            raise _core.InputError(
                f"the objective '{name}' has no `loss`, so its baseline_loss is the base's. Remove yours"
            )
        if not isinstance(self.baseline_loss, numbers.Real) or not 0 < self.baseline_loss < math.inf:
            raise _core.InputError(f"the baseline_loss of the objective '{name}' must be a number above 0, or None")

    def keys_read(self) -> list[str]:
        return list(self.keys._read)

    def example(self, cells: Cells) -> list[_core.Example]:
        made = self.instance.example(row_of(cells))
        if made is None:
            return []
        examples = core_examples(made if isinstance(made, tuple | list) else [made])  # type: ignore[list-item]
        if len(examples) != 1 and not (examples and _defines(type(self.instance), "loss")):
            raise _core.InputError(
                f"`example` gave {len(examples)} examples for a row, and only `loss` takes more than one"
            )
        if self.examples_in_a_row not in (None, len(examples)):
            raise _core.InputError(
                f"`example` gave {self.examples_in_a_row} examples for one row and {len(examples)} for another. "
                "Give each row as many, since `loss` takes a batch for each"
            )
        self.examples_in_a_row = len(examples)
        return examples

    def loss(self, model: _core.RunModel, batches: list[_core.Batch]) -> tuple[Var, _Sums]:
        result = self.instance.loss(_RunModel(model), *map(Batch, batches))
        return self._checked(result, "loss", "row", batches[0].rows())

    def token_loss(self, logits: Var, chunk: _core.Chunk) -> tuple[Var, _Sums]:
        return self._checked(self.instance.token_loss(logits, Chunk(chunk)), "token_loss", "target", logits.shape[0])

    def _checked(self, result: Any, method: str, unit: str, count: int) -> tuple[Var, _Sums]:
        self.calls += 1
        if self.calls.bit_count() == 1:  # ever more rarely, for weights that the loss itself has made
            check_instance(self.name, self.instance, self.members, has_run=True)
        losses, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
        if not isinstance(losses, Var) or tuple(losses.shape) != (count,) or not isinstance(metrics, Mapping):
            found = f"a Var of {list(losses.shape)}" if isinstance(losses, Var) else f"a {type(losses).__name__}"
            raise _core.InputError(
                f"`{method}` of the objective '{self.name}' must return a Var of [{count}], with one loss for each "
                f"{unit}, or a pair of that and a dict of metrics. It gave {found}"
            )
        sums = {}
        for name, given in metrics.items():
            import numpy

            values = numpy.asarray(given, numpy.float64)
            if values.shape != (count,):
                raise _core.InputError(
                    f"the metric '{name}' must be [{count}], like its loss, and not {list(values.shape)}"
                )
            sums[str(name)] = (float(values.sum()), float(count))
        return losses, sums


_Class = TypeVar("_Class", bound=type[Objective])


def objective(name: str, *, base: str, keys: Mapping[str, Any] | None = None) -> Callable[[_Class], _Class]:
    """Lets the setting {"objective.kind": name} stand for an Objective of your own, in this process and its sweeps.

        @tapeformer.objective("focal", base="next_token", keys={"gamma": 2.0})
        class Focal(tapeformer.Objective):
            def __init__(self, config):
                self.gamma = config.gamma

            def token_loss(self, logits, chunk):  # [targets, vocabulary] to [targets]
                loss = ops.cross_entropy(logits, chunk.targets)
                return loss * (1 - numpy.exp(-loss.numpy())) ** self.gamma

    Args:
        name: In lower case, with digits and _ if you like.
        base: A built-in objective. It gives the head, the special tokens, the prompts and all that the class does not
            define. A program that lacks your class loads, uses and exports your models as the base's.
        keys: Each becomes the config key objective.NAME, with this default: a bool, int, float, str or Path. One of
            those types itself means that the key is required.
    """
    if not isinstance(name, str) or not isinstance(base, str):
        raise TypeError('an objective needs two names, as in @tapeformer.objective("mine", base="chat")')
    declared = _registry.own_keys(keys)

    def register(cls: _Class) -> _Class:
        if not (isinstance(cls, type) and issubclass(cls, Objective)):
            raise TypeError(f"the objective '{name}' must be a subclass of tapeformer.Objective")
        check_class(name, own_members(cls, Objective))
        has_loss, has_token_loss = _defines(cls, "loss"), _defines(cls, "token_loss")
        if has_loss and has_token_loss:
            raise _core.InputError(f"the objective '{name}' defines both `loss` and `token_loss`. Keep one")
        if isinstance(cls.columns, str) or not all(isinstance(column, str) for column in cls.columns):
            raise TypeError(f"the columns of the objective '{name}' must be a tuple of names, such as (\"text\",)")
        if bool(cls.columns) != _defines(cls, "example"):
            raise _core.InputError(f"the objective '{name}' needs both `columns` and `example`, or neither")
        start = functools.partial(_Runner, name, cls)
        _core.register_objective(name, base, declared, list(cls.columns), start, has_loss, has_token_loss)
        _registry.register("objective", name, cls, lambda: objective(name, base=base, keys=keys)(cls))
        return cls

    return register
