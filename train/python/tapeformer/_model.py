"""Models: loading, using and exporting them."""

from __future__ import annotations

import contextlib
import json
import queue
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from . import _core
from ._batches import Answer, Batch
from ._display import display
from ._rows import Data, path_of, records_of
from ._settings import PathLike, Settings, flattened, parsed
from ._weights import Weights

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from ._weights import Array

    Input = PathLike | Sequence[PathLike] | ArrayLike

Rows = PathLike | Mapping[str, Any] | Iterable[str | Mapping[str, Any]]
Hooks = Mapping[str, Callable[[_core.Var], Any]]


def _batch(sequences: Any) -> list[object]:
    """One text or one list of ids becomes a batch of one."""
    if isinstance(sequences, str | Path):
        return [str(sequences)]
    if isinstance(sequences, bytes | Mapping) or not isinstance(sequences, Iterable):
        raise TypeError(f"a model reads a text, ids, or a list of either, and not a {type(sequences).__name__}")
    given = sequences.tolist() if hasattr(sequences, "tolist") else sequences
    rows = [str(row) if isinstance(row, Path) else row for row in given]
    return rows if rows and all(isinstance(row, Iterable) for row in rows) else [rows]


def _has_length(value: object) -> bool:
    """Whether it is a text, a list or an array, and not one number."""
    return isinstance(value, Sized) and getattr(value, "ndim", 1) > 0


def _texts(texts: str | Iterable[str]) -> list[str]:
    return [texts] if isinstance(texts, str) else list(texts)


class _Abandoned(Exception):
    """Nobody reads this stream any more."""


class Model(Weights):
    """A transformer with its weights and its tokenizer, from `load` or a run.

    Model(settings) is a new one that works from ids. Its settings need "model.vocab_size".

    Where a method takes `input`, that is a text, a list of ids, or a batch of either. The result keeps its batch
    axis. Shorter sequences are padded at their ends, and the values at those places mean nothing. A model of speech
    takes the paths of clips in place of texts.
    """

    def __init__(self, settings: Settings | _core.Model) -> None:
        if not isinstance(settings, _core.Model):
            settings = _core.Model.untrained(flattened(settings))
        self._model = settings
        self._lock = threading.RLock()  # a forward pass fills caches that threads must not share

    def _parameters(self) -> _core.Parameters:
        return self._model.parameters()

    @property
    def config(self) -> dict[str, Any]:
        """Every setting, by its dotted key."""
        return parsed(self._model.yaml())

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Inside `with model.in_use():`, your own ops and optimizer have the model's device, threads and precision.

        The model's methods always have those, and change nothing for any other model.
        """
        with contextlib.closing(self._model.use()):
            yield

    def __repr__(self) -> str:
        keys = ("family", "layers", "heads", "width", "context", "vocab_size")
        config = self.config
        return "Model(" + ", ".join(f"{key}={config['model.' + key]}" for key in keys) + ")"

    def encode(self, text: str) -> list[int]:
        """The ids that the model reads for a text, with any start and end tokens."""
        return self._model.encode(text)

    def decode(self, ids: ArrayLike) -> str:
        """The text of one list of ids."""
        return self._model.decode(ids)

    def _forward(
        self, input: Input, decoder_ids: ArrayLike | None, hooks: Hooks | None, sites: list[str]
    ) -> tuple[_core.Var, list[tuple[str, _core.Var]]]:
        second = None if decoder_ids is None else _batch(decoder_ids)
        with self._lock, display() as shown:
            return self._model.forward(_batch(input), second, hooks, sites, shown)

    def _on_batch(self, batch: Batch, of_targets: bool) -> _core.Var:
        with self._lock:
            return _core.run_on_batch(self._model, batch._batch, of_targets)

    def __call__(
        self, input: Input | Batch, *, decoder_ids: ArrayLike | None = None, hooks: Hooks | None = None
    ) -> _core.Var:
        """The logits as a Var, for a loss under a Tape or in an objective."""
        if not isinstance(input, Batch):
            return self._forward(input, decoder_ids, hooks, [])[0]
        if decoder_ids is not None or hooks is not None:
            raise _core.InputError("a Batch goes with no decoder_ids and no hooks. Pass its tokens in its place")
        return self._on_batch(input, False)

    def log_probs(self, batch: Batch) -> _core.Var:
        """[batch, length]: the log-probability of each of the batch's targets, and 0 where there is none.

        The logits are computed a chunk at a time, so a large vocabulary takes little memory.
        """
        if not isinstance(batch, Batch):
            raise TypeError(f"log_probs takes a tapeformer.Batch, and not a {type(batch).__name__}")
        return self._on_batch(batch, True)

    def sample(
        self,
        prompts: Batch,
        count: int = 1,
        tokens: int = 256,
        *,
        temperature: float = 1,
        top_k: int = 0,
        top_p: float = 1,
    ) -> list[Answer]:
        """For the model that an objective's `loss` is given: `count` answers to each prompt, one prompt after another.

        A prompt is a `question`, or an example whose last answer is to be written anew. The random numbers depend on
        the seed, the step and the prompt, so a run resumes exactly.
        """
        if not isinstance(prompts, Batch):
            raise TypeError(f"sample takes a tapeformer.Batch, and not a {type(prompts).__name__}")
        return self._sample(prompts, count, tokens, temperature, top_k, top_p)

    def _sample(self, prompts: Batch, *options: Any) -> list[Answer]:
        raise _core.InputError("`sample` is for the model that is given inside an objective's `loss`. Use `generate`")

    @property
    def initial(self) -> Model:
        """For the model that an objective's `loss` is given: that model as it was before step 1, as a constant."""
        raise _core.InputError("only the model that is given inside an objective's `loss` has an initial one")

    def logits(self, input: Input, *, decoder_ids: ArrayLike | None = None, hooks: Hooks | None = None) -> Array:
        """[batch, length, vocabulary]. A classifier gives [batch, labels], and a tagger [batch, length, labels].

        Args:
            decoder_ids: What the decoder of an encoder-decoder reads. By default that is its start token.
            hooks: A function for each site, such as "decoder.blocks.5.attention.heads", in which * stands for any
                text. It gets a Var, and returns None, or a Var or an array to go on with.
        """
        return self(input, decoder_ids=decoder_ids, hooks=hooks).numpy()

    def activations(
        self,
        input: Input,
        sites: str | Iterable[str],
        *,
        decoder_ids: ArrayLike | None = None,
        hooks: Hooks | None = None,
    ) -> dict[str, Array]:
        """The value at each of the sites, by its full name, after any hooks. In a name, * stands for any text."""
        return {name: var.numpy() for name, var in self._forward(input, decoder_ids, hooks, _texts(sites))[1]}

    def _write(self, write: Callable[[int, Any], object], prompts: list[Any], *sampling: Any) -> None:
        tokens, temperature, top_k, top_p, seed, hooks = sampling
        with self._lock, display() as shown:
            self._model.generate(prompts, tokens, temperature, top_k, top_p, seed, hooks, write, shown)

    @overload
    def generate(self, prompt: str = ..., tokens: int = ..., **options: Any) -> str: ...
    @overload
    def generate(self, prompt: list[int], tokens: int = ..., **options: Any) -> list[int]: ...
    @overload
    def generate(self, prompt: list[str], tokens: int = ..., **options: Any) -> list[str]: ...
    @overload
    def generate(self, prompt: list[list[int]], tokens: int = ..., **options: Any) -> list[list[int]]: ...
    def generate(  # type: ignore[misc]
        self,
        prompt: str | list[int] | list[str] | list[list[int]] = "",
        tokens: int = 500,
        *,
        temperature: float = 0.8,
        top_k: int = 0,
        top_p: float = 1,
        seed: int = 1,
        hooks: Hooks | None = None,
    ) -> str | list[int] | list[str] | list[list[int]]:
        """What follows the prompt, up to an end token or `tokens` tokens: text for a text, and ids for ids.

        A temperature of 0 is greedy. `top_k` and `top_p` keep only the likeliest tokens. The same seed gives the
        same sample, which is also that of `tapeformer sample`.

        A list of prompts gives a list, as in `model.generate(["Once", "The king"])`. They may have any lengths, and
        run in batches of bounded memory. Up to rounding, each gets the sample that it gets alone with this seed.
        """
        items: Any = prompt
        is_batch = not isinstance(prompt, str) and _has_length(prompt) and all(map(_has_length, items))
        prompts = list(items) if is_batch else [prompt]
        pieces: list[list[Any]] = [[] for _ in prompts]
        if prompts:
            sampling = tokens, temperature, top_k, top_p, seed, hooks
            self._write(lambda index, piece: pieces[index].append(piece), prompts, *sampling)
        results: Any = ["".join(own) if isinstance(one, str) else own for one, own in zip(prompts, pieces, strict=True)]
        return results if is_batch else results[0]  # type: ignore[no-any-return]

    def stream(
        self,
        prompt: str = "",
        tokens: int = 500,
        *,
        temperature: float = 0.8,
        top_k: int = 0,
        top_p: float = 1,
        seed: int = 1,
        hooks: Hooks | None = None,
    ) -> Iterator[str]:
        """Like `generate`, but yields each piece of text as it is written. Leaving the loop stops the writing."""
        pieces: queue.SimpleQueue[str | BaseException | None] = queue.SimpleQueue()
        left = threading.Event()

        def write(_: int, piece: str) -> None:
            if left.is_set() or not threading.main_thread().is_alive():
                raise _Abandoned
            pieces.put(piece)

        def work() -> None:
            try:
                self._write(write, [prompt], tokens, temperature, top_k, top_p, seed, hooks)
                pieces.put(None)
            except BaseException as error:
                pieces.put(error)

        threading.Thread(target=work).start()
        try:
            while (piece := pieces.get()) is not None:
                if isinstance(piece, BaseException):
                    raise piece
                if piece != "":
                    yield piece
        finally:
            left.set()

    def embed(self, texts: Rows) -> Array:
        """[texts, width]: a vector for each text, or each row that `predict` takes, as `tapeformer embed` gives it."""
        with self._lock, display() as shown:
            return self._model.embed(records_of(texts), shown)

    def fill(self, text: str, top: int = 5) -> list[list[tuple[str, float]]]:
        """For each [MASK] in the text, its likeliest fillings with their probabilities."""
        with self._lock, display() as shown:
            return self._model.fill(text, top, shown)

    def translate(self, texts: Rows, beams: int = 4) -> list[str]:
        """The answer to each text, or each row that `predict` takes, by beam search, from a model of pairs."""
        with self._lock, display() as shown:
            return self._model.translate(records_of(texts), beams, shown)

    def predict(self, rows: Rows, tokens: int = 256, *, keep: str | Sequence[str] = ()) -> list[dict[str, Any]]:
        """A dict for each row, as `tapeformer predict` prints it.

        A row is a text, or a dict like those of training. `rows` is one, or any sequence of them such as a data frame,
        or the `Path` of a file. The dict has `label` or `labels` with `scores`, or `score`, or `entities`, or
        `embedding`, or an `answer` of up to `tokens`. It has `truncated` if the row or its answer did not fit. It
        starts with the row's values of the columns in `keep`, such as an id.
        """
        results: list[dict[str, Any]] = []
        kept = [keep] if isinstance(keep, str) else list(keep)
        with self._lock, display() as shown:
            self._model.predict(records_of(rows), tokens, kept, lambda line: results.append(json.loads(line)), shown)
        return results

    def evaluate(
        self, data: Data | None = None, target: PathLike | None = None, *, task: Rows | None = None
    ) -> dict[str, float]:
        """The scores that `tapeformer eval` prints, on a file or on rows, or else on the run's validation split.

        `target` is the file that is aligned with `data`, for pairs.

        `task`, in place of `data`, is a zero-shot task for a decoder, as a path or as rows. Its rows have `context`
        and `continuation`; or `context`, `choices` and `gold`; or `sentence_good` and `sentence_bad`. They are scored
        as lm-evaluation-harness does. The result has `rows` and `accuracy`, with `perplexity` for continuations and
        `accuracy_normalised` for choices.
        """
        if data is None and target is not None:
            raise _core.InputError("target goes with data")
        if task is not None:
            if data is not None:
                raise _core.InputError("give either task or data")
            rows = records_of(Path(task) if isinstance(task, str) else task)
            with self._lock, display() as shown:
                return dict(json.loads(self._model.evaluate_task(rows, shown)))
        files = [] if data is None else [path_of(data, {"data.text_field": self.config["data.text_field"]})]
        with self._lock, display() as shown:
            return dict(json.loads(self._model.evaluate(files if target is None else [*files, target], shown)))

    def chat(
        self,
        messages: str | Sequence[Mapping[str, Any]],
        tokens: int = 500,
        *,
        temperature: float = 0.8,
        top_k: int = 0,
        top_p: float = 1,
        seed: int = 1,
    ) -> str:
        """The assistant's next turn, after one text from the user or a list of {"role": ..., "content": ...}."""
        with self._lock, display() as shown:
            return self._model.chat(json.dumps(messages), tokens, temperature, top_k, top_p, seed, shown)

    def transcribe(self, file: PathLike, *, language: str | None = None) -> str:
        """The words of an audio file of any length.

        `language` is a code such as "en". By default it is the one trained with, or else it is detected.
        """
        with self._lock, display() as shown:
            return str(json.loads(self._model.transcribe(file, language, False, shown)))

    def subtitles(self, file: PathLike, *, language: str | None = None) -> list[dict[str, Any]]:
        """Like `transcribe`, but gives each utterance's `text`, with its `start` and `end` in seconds."""
        with self._lock, display() as shown:
            return list(json.loads(self._model.transcribe(file, language, True, shown)))

    def save(self, file: PathLike) -> None:
        """Writes a checkpoint, which `load`, init_from and every command take.

        It replaces only another saved model, and never a run's checkpoint.
        """
        self._model.save(file)


def _as_typed(raw: object) -> str:
    """A flattened setting, as the command line takes it."""
    if isinstance(raw, list):
        return json.dumps([_as_typed(item) for item in raw], ensure_ascii=False)
    return raw.decode() if isinstance(raw, bytes) else "null"


def load(path: PathLike, settings: Settings | None = None, *, quiet: bool = False) -> Model:
    """Loads a run folder, a checkpoint, a Hugging Face folder or "hf:ORG/NAME".

    The settings may be "train.device", "train.threads", "train.precision", "train.ranked_queries", "init_ignore", and
    those that say how data is read, such as "data.text_field". It computes in f32 unless they say otherwise.
    """
    overrides = [f"{key}={_as_typed(raw)}" for key, raw in flattened(settings)]
    with display(quiet) as shown:
        return Model(_core.Model.load(path, overrides, shown))


def export(
    model: Model | PathLike,
    format: str,
    out: PathLike,
    *,
    dtype: str | None = None,
    kv_cache: bool = False,
    quiet: bool = False,
) -> Path:
    """Writes a Model, or anything that `load` takes, as `tapeformer export` does, and returns `out`.

    Args:
        format: "hf" for a transformers folder, "gguf" for llama.cpp, "onnx", "peft" for a run's LoRA adapter, or
            "whisper" for whisper.cpp.
        dtype: "f32", "f16", "bf16" or, for GGUF, "q8_0".
        kv_cache: For "onnx": a graph that takes and gives a key-value cache, to generate with.
    """
    with display(quiet) as shown:
        _core.export(model._model if isinstance(model, Model) else model, format, out, dtype, kv_cache, shown)
    return Path(out)
