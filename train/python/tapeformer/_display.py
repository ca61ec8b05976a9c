"""Where the engine's messages go: to standard error or, in a notebook, under a progress bar."""

import html
import re
import shutil
import sys
import time
from typing import Any


class Display:
    """Shows nothing."""

    def note(self, line: str) -> None:
        """A line that stays."""

    def status(self, line: str) -> None:
        """A line of progress, which the next replaces."""

    def __enter__(self) -> "Display":
        return self

    def __exit__(self, *_: object) -> None:
        pass


def _in_our_terms(line: str) -> str:
    return line.replace("Continue with --resume", "Continue with resume=True")


class _Terminal(Display):
    def __init__(self) -> None:
        self._drawn = False
        self._last = time.monotonic()

    def _write(self, text: str, drawn: bool) -> None:
        print("\r\x1b[K" * self._drawn + text, end="", file=sys.stderr, flush=True)
        self._drawn, self._last = drawn, time.monotonic()

    def note(self, line: str) -> None:
        self._write(_in_our_terms(line) + "\n", False)

    def status(self, line: str) -> None:
        if sys.stderr.isatty():
            self._write(line[: shutil.get_terminal_size().columns - 1], True)
        elif time.monotonic() - self._last > 10:
            self.note(line)

    def __exit__(self, *_: object) -> None:
        self._write("", False)


class _Notebook(Display):
    def __init__(self) -> None:
        self._handle: Any = None
        self._notes: list[str] = []
        self._bar = ""

    def _draw(self, status: str) -> None:
        lines = "\n".join([*self._notes, status]).strip()
        content = {"text/html": f"<pre>{html.escape(lines)}</pre>{self._bar}", "text/plain": lines}
        if self._handle is None:
            self._handle = sys.modules["IPython.display"].display(content, raw=True, display_id=True)
        else:
            self._handle.update(content, raw=True)

    def _advance(self, line: str) -> None:
        if count := re.match(r"[a-z \[]*(\d+)/(\d+)", line):
            self._bar = f'<progress value="{count[1]}" max="{count[2]}" style="width:100%"></progress>'

    def note(self, line: str) -> None:
        self._advance(line)
        self._notes.append(_in_our_terms(line))
        self._draw("")

    def status(self, line: str) -> None:
        self._advance(line)
        self._draw(line)

    def __exit__(self, *_: object) -> None:
        if self._handle is not None:
            self._draw("")


def display(quiet: bool = False) -> Display:
    if quiet or sys.stderr is None:
        return Display()
    shell = sys.modules["IPython"].get_ipython() if "IPython.display" in sys.modules else None
    return _Notebook() if hasattr(shell, "kernel") else _Terminal()


def framed(page: str) -> str:
    """A whole page, set in a notebook without mixing its styles with the notebook's."""
    return f'<iframe srcdoc="{html.escape(page)}" style="width:100%;height:80vh;border:0"></iframe>'
