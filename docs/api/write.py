"""Writes the API reference beside this file, from the package's docstrings and the public headers.

Run it after `./run interop`, which builds the package with the stub of its C++ part. A test checks that the pages
are current.
"""

import ast
import copy
import importlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

FOLDER = Path(__file__).resolve().parent
ROOT = FOLDER.parents[1]
PACKAGE = ROOT / "build/python/tapeformer"
HEADER_LIST = ROOT / "build/tests/public_headers.txt"

Definition = ast.FunctionDef | ast.ClassDef


def statements(module: str) -> list[ast.stmt]:
    """The top level of one of the package's modules."""
    return ast.parse(next(PACKAGE.glob(f"{module}.py*")).read_text()).body


def definitions(module: str, name: str) -> list[tuple[str, Definition]]:
    """Where `name` is defined, and how, following imports. An overloaded function has several."""
    found: list[tuple[str, Definition]] = []
    for statement in statements(module):
        if isinstance(statement, Definition) and statement.name == name:
            found.append((module, statement))
        elif isinstance(statement, ast.ImportFrom) and statement.level == 1 and statement.module:
            for alias in statement.names:
                if (alias.asname or alias.name) == name:
                    found += definitions(statement.module, alias.name)
    return found


def public_names(module: str) -> list[str]:
    for statement in statements(module):
        if isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) == "__all__":
            return list(ast.literal_eval(statement.value))
    raise ValueError(f"{module} has no __all__")


def decorators(function: ast.FunctionDef) -> set[str]:
    return {ast.unparse(decorator) for decorator in function.decorator_list}


def signature(name: str, function: ast.FunctionDef) -> str:
    """As a caller writes it: without `self`, and without the modules of the types."""
    arguments = copy.deepcopy(function.args)
    for group in (arguments.posonlyargs, arguments.args):
        group[:] = [argument for argument in group if argument.arg not in ("self", "cls")]
    is_attribute = any(decorator.endswith("property") for decorator in decorators(function))
    result = ast.unparse(function.returns) if function.returns else "None"
    text = f"{name}: {result}" if is_attribute else f"{name}({ast.unparse(arguments)})"
    if not is_attribute and result != "None":
        text += f" -> {result}"
    return re.sub(r"\b(_core|numpy\.typing|collections\.abc|builtins|os|pathlib)\.", "", text)


def prose(definition: Definition) -> str:
    """A docstring as Markdown. Its "Args:" become a list, and indented examples stay as they are."""
    text, _, arguments = (ast.get_docstring(definition) or "").partition("\nArgs:\n")
    arguments = re.sub(r"^    (\w+): ", r"- `\1`: ", arguments, flags=re.M)
    arguments = re.sub(r"^ {8}", "  ", arguments, flags=re.M)
    lines = f"{text}\n{arguments}".strip().split("\n")
    return "\n".join(line if line.startswith("    ") else escaped(line) for line in lines)


def escaped(line: str) -> str:
    """Outside backticks, *, < and _ are plain characters in a docstring."""
    parts = line.split("`")
    parts[::2] = [re.sub(r"([*<]|(?<!\w)_)", r"\\\1", part) for part in parts[::2]]
    return "`".join(parts)


def members(module: str, cls: ast.ClassDef) -> Iterator[ast.FunctionDef]:
    """The public methods of a class, and those of its bases that are not public themselves."""
    for statement in cls.body:
        if not isinstance(statement, ast.FunctionDef) or any(d.endswith(".setter") for d in decorators(statement)):
            continue
        is_documented_call = statement.name == "__call__" and ast.get_docstring(statement)
        if is_documented_call or not statement.name.startswith("_"):
            yield statement
    for base in map(ast.unparse, cls.bases):
        for origin, parent in definitions(module, base):
            if isinstance(parent, ast.ClassDef) and base not in public_names("__init__") + public_names("nn"):
                yield from members(origin, parent)


def shown(functions: list[ast.FunctionDef]) -> list[ast.FunctionDef]:
    """Overloads that only guide a type checker are left out."""
    return [function for function in functions if "overload" not in decorators(function)] or functions


def entry(name: str, functions: list[ast.FunctionDef], texts: list[str]) -> str:
    code = "\n".join(signature(name, function) for function in shown(functions))
    parts = [f"```python\n{code}\n```"] if code else []
    return "\n\n".join(parts + [text for text in dict.fromkeys(texts) if text]) + "\n"


def python_page() -> str:
    sys.path.insert(0, str(PACKAGE.parent))
    tapeformer = importlib.import_module("tapeformer")
    page = [
        "# Python API\n\n`docs/api/write.py` writes this page from the docstrings. "
        "[Python](../python.md) is the guide.\n"
    ]
    for module, prefix in (("__init__", "tapeformer"), ("nn", "nn"), ("ops", "ops")):
        page.append(f"## {prefix}\n")
        for name in public_names(module):
            found = definitions(module, name)
            if not found:  # a module, a constant, or an error, which the stub leaves out
                if isinstance(error := getattr(tapeformer, name, None), type):
                    page.append(f"### {prefix}.{name}\n\n{error.__doc__}\n")
                continue
            if not any(ast.get_docstring(definition) for _, definition in found):
                raise ValueError(f"{prefix}.{name} has no docstring")
            page.append(f"### {prefix}.{name}\n")
            origin, first = found[0]
            if isinstance(first, ast.FunctionDef):
                functions = [definition for _, definition in found if isinstance(definition, ast.FunctionDef)]
                page.append(entry(name, functions, [prose(function) for function in functions]))
                continue
            constructors = [s for s in first.body if isinstance(s, ast.FunctionDef) and s.name == "__init__"]
            page.append(entry(name, constructors, [prose(first), *map(prose, constructors)]))
            methods = list(members(origin, first))
            for method in dict.fromkeys(function.name for function in methods):
                overloads = [function for function in methods if function.name == method]
                page.append(entry(f"{name}.{method}", overloads, [prose(function) for function in overloads]))
    return "\n".join(page)


def declarations(header: str) -> str:
    """A header's comments and declarations, without what is private and without long function bodies."""
    header = re.sub(r"^(#.*|namespace tapeformer \{|\}  // namespace tapeformer)\n", "", header, flags=re.M)
    header = re.sub(r"^ *(class|struct) \w+;\n", "", header, flags=re.M)
    header = re.sub(r"\n*^( *) private:.*?\n(?=\1\};)", "\n", header, flags=re.M | re.S)
    header = re.sub(r"\n*^  // ---- For the commands.*?\n(?=\};)", "\n", header, flags=re.M | re.S)
    # clang-format closes a body at the indent where its declaration starts.
    body = r"^( *)((?![ /]|class |struct |enum |namespace )[^;{}\n]*\((?:[^;{}]|\{\})*?\)[\w ]*) \{\n.*?^\1\}$"
    header = re.sub(body, r"\1\2;", header, flags=re.M | re.S)
    return re.sub(r"\n{3,}", "\n\n", header).strip()


def cpp_page() -> str:
    page = [
        "# C++ API\n\n`docs/api/write.py` writes this page from the public headers. Every name is in the namespace "
        "`tapeformer`.\n[The library](../library.md) is the guide.\n"
    ]
    for header in map(Path, filter(None, HEADER_LIST.read_text().splitlines())):
        page.append(f"## {header.resolve().relative_to(ROOT)}\n\n```cpp\n{declarations(header.read_text())}\n```\n")
    return "\n".join(page)


def pages() -> dict[Path, str]:
    return {FOLDER / "python.md": python_page(), FOLDER / "cpp.md": cpp_page()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
