"""The jobs that the C++ code leaves to their makers' libraries, as train/io/libraries.h describes them.

Each library is imported at its first use, which keeps `import tapeformer` quick. A ValueError from here
becomes an InputError with the same message.
"""

from __future__ import annotations

import datetime
import functools
import json
from typing import TYPE_CHECKING, Any, NoReturn

from ._audio import audio_blocks as audio_blocks
from ._parquet import parquet_batches as parquet_batches

if TYPE_CHECKING:
    import jinja2


def download_model(name: str, patterns: list[str]) -> str:
    import huggingface_hub
    from huggingface_hub import errors

    try:
        return str(huggingface_hub.snapshot_download(name, allow_patterns=patterns))
    except errors.HFValidationError as error:
        raise ValueError("this is not the name of a model. Write hf:ORG/NAME") from error
    except errors.GatedRepoError as error:
        raise ValueError("this model is gated. Accept its terms on its page, and run: hf auth login") from error
    except errors.RepositoryNotFoundError as error:
        raise ValueError("there is no such model. Check the name or, if it is private, run: hf auth login") from error
    except Exception as error:  # its HTTP client's errors differ from version to version
        raise ValueError(f"it cannot be downloaded. Check the connection, or give a folder. {error}") from error


class Tokenizer:
    def __init__(self, document: str) -> None:
        import tokenizers

        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(document)
        except Exception as error:  # it raises no narrower class
            raise ValueError(f"that library cannot read it: {error}") from error
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        if isinstance(self._tokenizer.model, tokenizers.models.BPE):
            self._tokenizer.model.dropout = None  # it is not seeded, so a run would not repeat

    def encode(self, text: bytes) -> list[int]:
        try:
            # Unlike `encode`, this releases the GIL, so that our threads work side by side.
            ids: list[int] = self._tokenizer.encode_batch_fast([text.decode()], add_special_tokens=False)[0].ids
        except Exception as error:
            raise ValueError(f"the tokenizer cannot encode this text: {error}") from error
        return ids

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))


def power_spectra(frames: bytes, length: int) -> bytes:
    import numpy

    spectra = numpy.fft.rfft(numpy.frombuffer(frames, numpy.float32).reshape(-1, length).astype(numpy.float64))
    return bytes((spectra.real**2 + spectra.imag**2).astype(numpy.float32).tobytes())


@functools.lru_cache(maxsize=8)
def _compiled(source: str) -> jinja2.Template:
    import jinja2.ext
    import jinja2.sandbox

    class Generation(jinja2.ext.Extension):
        """{% generation %} marks the assistant's words, and renders as what it encloses."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
            next(parser.stream)
            return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        """Jinja's own filter sorts the keys and escapes HTML."""
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = tojson
    environment.globals["raise_exception"] = raise_exception
    environment.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    return environment.from_string(source)


def render_chat(template: str, messages_json: str, variables_json: str, add_generation_prompt: bool) -> str:
    try:
        variables = {"tools": None, "documents": None, **json.loads(variables_json)}
        variables.update(messages=json.loads(messages_json), add_generation_prompt=add_generation_prompt)
        return _compiled(template).render(variables)
    except Exception as error:  # a template is a program, and may fail in any way
        raise ValueError(f"the chat template failed: {error}") from error
