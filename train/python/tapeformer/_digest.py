"""A digest of a user's class or function, and of the functions and constants of theirs that it uses.

It is made from bytecode, so it needs no source file, and comments, docstrings and line numbers do not change it.
Installed libraries count only by name.
"""

import dis
import enum
import functools
import hashlib
import importlib
import importlib.util
import numbers
import os
import sys
import sysconfig
import types
from collections.abc import Iterator
from typing import Any

import numpy

_LIBRARIES = tuple({sysconfig.get_path(name) + os.sep for name in ("stdlib", "platstdlib", "purelib", "platlib")})
# These depend on how the source is laid out, or on where its imports stand.
_LAYOUT = {"NOP", "EXTENDED_ARG", "CACHE", "RESUME", "PUSH_NULL", "PRECALL", "NOT_TAKEN"}
_SYNONYMS = {"LOAD_METHOD": "LOAD_ATTR", "CALL_METHOD": "CALL_FUNCTION", "LOAD_DEREF": "LOAD_GLOBAL"}
_MUTATORS = {"append", "extend", "insert", "add", "update", "setdefault", "pop", "clear"}
_SUBSCRIPT_STORES = {"STORE_SUBSCR", "COPY", "DUP_TOP_TWO"}


class CodeDigest:
    """The digest of `code`. Calling it gives the present one, so a helper that was redefined since then counts.

    Lists, dicts, arrays and objects count with the contents that they had when it first met them. Otherwise a log of
    calls, or a counter, would look like a change of the code.
    """

    def __init__(self, code: Any) -> None:
        self._code = code
        self._package = str(getattr(code, "__module__", "")).partition(".")[0]
        self._first_contents: dict[int, tuple[object, Any]] = {}

    def __call__(self) -> str:
        self._words: set[str] = set()  # the attributes and the strings that the code mentions
        while True:
            known = len(self._words)
            self._seen: dict[int, tuple[int, object]] = {}  # it keeps each object, so that no id comes twice
            text = repr(self._describe(self._code))
            if len(self._words) == known:
                return hashlib.sha256(text.encode("utf-8", "backslashreplace")).hexdigest()[:16]

    def _is_theirs(self, module: str | None, file: str | None = None) -> bool:
        package = str(module).partition(".")[0]
        if package in ("tapeformer", "builtins") or package in sys.stdlib_module_names - {"__main__", self._package}:
            return False
        file = file or getattr(sys.modules.get(str(module)), "__file__", None) or ""
        return package == self._package or not (file.startswith(_LIBRARIES) or "site-packages" in file)

    def _contents(self, holder: object, now: Any) -> Any:
        return self._first_contents.setdefault(id(holder), (holder, now))[1]

    def _entries(self, entries: dict[Any, Any], only_mentioned: bool) -> list[object]:
        """An object such as a script's arguments may hold much else, so only what the code mentions counts."""
        keys = [key for key in entries if not only_mentioned or key in self._words]
        return [(self._describe(key), self._describe(entries[key])) for key in sorted(keys, key=repr)]

    def _describe(self, value: Any) -> object:
        if isinstance(value, str | bytes | numbers.Number | numpy.generic | range | enum.Enum | None):
            return repr(value)
        if isinstance(value, os.PathLike):
            return os.path.basename(value)
        if isinstance(value, tuple):
            return [self._describe(item) for item in value]
        if id(value) in self._seen:
            return self._seen[id(value)][0]
        self._seen[id(value)] = len(self._seen), value
        if isinstance(value, list):
            return self._describe(self._contents(value, tuple(value)))
        if isinstance(value, set | frozenset):
            return [self._describe(item) for item in sorted(self._contents(value, list(value)), key=repr)]
        if isinstance(value, dict):
            entries = self._contents(value, dict(value))
            return self._entries(entries, any(key in self._words for key in entries))
        if isinstance(value, numpy.ndarray):
            numbers_in_it = b"" if value.dtype.hasobject else value.tobytes()
            return self._contents(value, (value.shape, hashlib.sha256(numbers_in_it).hexdigest()))
        if isinstance(value, types.CodeType):
            return [(name, self._describe(argument)) for name, argument in _instructions(value)]
        if isinstance(value, types.ModuleType):
            theirs = hasattr(value, "__file__") and self._is_theirs(value.__name__)
            return self._entries(vars(value), True) if theirs else value.__name__
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, types.FunctionType) and self._is_theirs(
            value.__globals__.get("__name__"), value.__code__.co_filename
        ):
            return self._function(value)
        return self._object(value)

    def _object(self, value: Any) -> object:
        if isinstance(value, functools.partial):
            return self._describe((value.func, value.args, tuple(value.keywords.items())))
        if isinstance(value, types.MethodType):
            return self._describe((value.__func__, value.__self__))
        if isinstance(value, property | functools.cached_property):
            return self._describe(value.fget if isinstance(value, property) else value.func)
        members = getattr(value, "__dict__", {})
        if "__wrapped__" in members or isinstance(value, staticmethod | classmethod):  # as by ops.custom
            return self._describe(value.__wrapped__)
        if isinstance(value, types.FunctionType | types.BuiltinFunctionType | numpy.ufunc):
            return value.__name__
        name = str(getattr(value, "__name__", "")) if callable(value) else ""  # of a compiled function, such as an op
        if self._is_theirs(type(value).__module__) or type(value).__name__ in ("Namespace", "SimpleNamespace"):
            return name, self._describe(type(value)), self._entries(self._contents(value, dict(members)), True)
        return name, type(value).__name__

    def _class(self, cls: type) -> object:
        if not self._is_theirs(cls.__module__):
            return cls.__name__
        methods = {name: member for name, member in vars(cls).items() if hasattr(type(member), "__get__")}
        data = {name: member for name, member in vars(cls).items() if name not in methods}
        data = {
            name: member for name, member in self._contents(cls, data).items() if not name.startswith(("__", "_abc"))
        }
        return self._describe(cls.__bases__), self._entries(methods | data, False)

    def _function(self, function: types.FunctionType) -> object:
        code = function.__code__
        steps = list(_all_instructions(code))
        self._words.update(
            argument
            for name, argument in steps
            if isinstance(argument, str) and name.endswith(("ATTR", "CONST", "FROM"))
        )
        visible = dict(function.__globals__)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            try:
                visible[name] = cell.cell_contents
            except ValueError:  # it is not assigned yet
                visible.pop(name, None)
        loaded = {argument for name, argument in steps if name in ("LOAD_GLOBAL", "LOAD_NAME")} - {"__name__"}
        state = {name for name in _state_in(steps) if not isinstance(visible.get(name), types.ModuleType)}
        used = {name: visible[name] for name in loaded - state if name in visible}
        imported = tuple(self._imported(argument) for name, argument in steps if name == "IMPORT_NAME")
        defaults = (function.__defaults__, tuple((function.__kwdefaults__ or {}).items()))
        return self._describe((code, defaults, imported)), self._entries(used, False)

    def _imported(self, name: str) -> object:
        """A module of theirs that a function imports when it runs."""
        try:
            found = importlib.util.find_spec(name.partition(".")[0])
            return importlib.import_module(name) if found and self._is_theirs(name, found.origin) else None
        except (ImportError, ValueError):
            return None


def _instructions(code: types.CodeType) -> Iterator[tuple[str, Any]]:
    kept = [step for step in dis.get_instructions(code) if step.opname not in _LAYOUT]
    for step, following in zip(kept, [*kept[1:], None], strict=True):
        name = step.opname.replace("_BORROW", "").replace("_CHECK", "")
        if following and following.opname == "STORE_NAME" and str(following.argval).startswith("__"):
            continue  # an inner class's name, docstring or line number
        if step.opcode in dis.hasjrel or step.opcode in dis.hasjabs:
            yield name, sum(other.offset < step.argval for other in kept)
        elif name.count("_FAST") == 2:  # two steps in one, if they are on one line
            yield from zip((name[: name.index("FAST") + 4], name[name.index("FAST") + 5 :]), step.argval, strict=True)
        else:
            argument = code.co_consts[step.arg or 0] if step.opcode in dis.hasconst else step.argval
            yield _SYNONYMS.get(name, name), argument


def _all_instructions(code: types.CodeType) -> Iterator[tuple[str, Any]]:
    """With those of its lambdas, comprehensions and inner functions."""
    for name, argument in _instructions(code):
        yield name, argument
        if isinstance(argument, types.CodeType):
            yield from _all_instructions(argument)


def _state_in(steps: list[tuple[str, Any]]) -> set[str]:
    """The outer names that the code itself changes, as in `calls += 1`, `seen.append(x)` or `memo[key] = x`."""
    state = {argument for name, argument in steps if name in ("STORE_GLOBAL", "STORE_DEREF")}
    for (name, argument), (second, method), (third, _) in zip(steps, steps[1:], steps[2:], strict=False):
        stores_an_item = second in ("LOAD_CONST", "LOAD_FAST", "LOAD_SMALL_INT") and third in _SUBSCRIPT_STORES
        if name == "LOAD_GLOBAL" and (stores_an_item or (second == "LOAD_ATTR" and method in _MUTATORS)):
            state.add(argument)
    return state
