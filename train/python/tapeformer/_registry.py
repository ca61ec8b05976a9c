"""What blocks, objectives and rewards in Python share: their keys, their digests and their way to a sweep's workers."""

import contextlib
import functools
import os
import pickle
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from . import _core

# By (the kind of thing, name): what gives its code's digest, and what registers it in another process.
_registered: dict[tuple[str, str], tuple[Callable[[], str], Callable[[], object]]] = {}
_declare: dict[tuple[str, str], Callable[[str], None]] = {}  # what tells the engine that digest


def own_keys(keys: Mapping[str, Any] | None) -> list[tuple[str, Any, bool]]:
    """From {name: a default or a bare type}: each key's name, a value of its type, and whether it is required."""
    if not isinstance(keys, Mapping | None):
        raise TypeError(f"keys is a dict of defaults, such as {{'rank': 8}}, and not a {type(keys).__name__}")
    declared = []
    for name, default in (keys or {}).items():
        required = isinstance(default, type)
        kind = default if required else type(default)
        known = next((own for own in (bool, int, float, str, Path) if issubclass(kind, own)), None)
        if known is None or not isinstance(name, str):
            raise TypeError(f"the key {name!r} must be a bool, an int, a float, a str or a Path, not {kind.__name__}")
        declared.append((name, known() if required else known(default), required))
    return declared


def register(
    owner: str, name: str, code: object, again: Callable[[], object], declare: Callable[[str], None] | None = None
) -> None:
    """Remembers a block, an objective or a reward. `again` is pickled, and registers it in a sweep's worker."""
    from ._digest import CodeDigest

    digest = CodeDigest(code)
    _declare[owner, name] = declare or functools.partial(_core.declare_version, owner == "block", name)
    _declare[owner, name](digest())  # it notes what the code's lists and dicts hold before it runs
    _registered[owner, name] = digest, again


def declare_versions() -> dict[tuple[str, str], str]:
    """Tells the engine the digest of each one's code as it is now."""
    versions = {key: digest() for key, (digest, _) in _registered.items()}
    for key, version in versions.items():
        _declare[key](version)
    return versions


@contextlib.contextmanager
def worker_command(settings: object) -> Iterator[list[str]]:
    """The command of a worker that has all that is registered here. That travels in an open file with no name.

    One that cannot be pickled is an error only if `settings` name it, since the sweep may have no use for it.
    """
    from .__main__ import own_command

    if not _registered:
        yield [*own_command(), "cell"]
        return
    import cloudpickle

    sendable = {}
    for (owner, name), (_, again) in _registered.items():
        try:
            cloudpickle.dumps(again)
            sendable[owner, name] = again
        except (TypeError, pickle.PicklingError) as error:
            if repr(name.encode()) in repr(settings):
                raise _core.InputError(f"the {owner} '{name}' cannot go to a sweep's workers: {error}") from error
    with tempfile.TemporaryFile() as file:
        cloudpickle.dump((sendable, declare_versions()), file)
        file.flush()
        os.set_inheritable(file.fileno(), True)
        yield [*own_command(f"from tapeformer._registry import receive; receive({file.fileno()}); "), "cell"]


def receive(descriptor: int) -> None:
    registrations, versions = pickle.loads(os.pread(descriptor, os.fstat(descriptor).st_size, 0))
    for key, again in registrations.items():
        again()
        _registered[key] = functools.partial(str, versions[key]), again  # the digest of the sweep's own process holds
