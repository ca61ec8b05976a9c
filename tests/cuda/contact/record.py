"""Runs the rows of a part within their time limits, and writes down all that they give as it comes."""

import contextlib
import itertools
import json
import os
import shlex
import signal
import subprocess
import time
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kit import ROOT

PASSED, FAILED, OUT_OF_TIME, SKIPPED, UNFINISHED = "passed", "failed", "out of time", "skipped", "unfinished"


class Skip(Exception):
    """Why a part cannot run on this machine."""


@dataclass
class Row:
    """One command, and what came of it."""

    name: str
    command: list[str]
    status: str = OUT_OF_TIME
    exit_status: int | None = None
    seconds: float = 0
    lines: list[str] = field(default_factory=list)  # that it printed, apart from those of JSON
    results: list[dict[str, Any]] = field(default_factory=list)  # those

    @property
    def passed(self) -> bool:
        return self.status == PASSED

    def read(self, output: str) -> None:
        for line in output.splitlines():
            try:
                self.results.append({**json.loads(line)})
            except (ValueError, TypeError):
                self.lines.append(line)

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "lines": self.lines[-20:]}  # the log has them all


def say(text: str) -> None:
    """A terminal or a pipe that has gone must not end the run."""
    with contextlib.suppress(OSError):
        os.write(1, f"{text}\n".encode(errors="replace"))


def write_json(file: Path, value: object) -> None:
    partial = file.with_suffix(".partial")
    partial.write_text(json.dumps(value, indent=1) + "\n")
    partial.replace(file)


def unused_name(folder: Path, pattern: str) -> Path:
    """With the first number, in place of {}, that nothing in the folder has."""
    names = (folder / pattern.replace("{}", str(number)) for number in itertools.count(1))
    return next(name for name in names if not name.exists())


def exit_status_of(command: list[str], environment: Mapping[str, str], log: Path, seconds: float) -> int | None:
    """None if it ran out of time. It is then ended, with the processes that it started."""
    with log.open("ab") as output:
        process = subprocess.Popen(
            command, cwd=ROOT, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output,
            start_new_session=True,
        )  # fmt: skip
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        return None
    finally:
        if process.returncode is None:
            os.killpg(process.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):  # one that is stuck in the driver never ends
                process.wait(2)


class Part:
    """Has NAME.log, NAME.json, and a folder NAME for arrays."""

    def __init__(self, name: str, folder: Path, stamp: dict[str, Any], environment: Mapping[str, str]) -> None:
        self.name, self.stamp, self.environment = name, stamp, environment
        self.log, self.json, self.arrays = folder / f"{name}.log", folder / f"{name}.json", folder / name
        self.deadline = float("inf")  # on the clock of time.monotonic
        self.patience = 1.0  # multiplies each row's limit
        self.status = UNFINISHED
        self.rows: list[Row] = []
        self.findings: dict[str, Any] = {}
        self.already_passed: dict[str, Row] = {}  # rows of a first attempt, which are not run again

    def files(self) -> list[Path]:
        return [file for file in (self.log, self.json, *sorted(self.arrays.rglob("*.npy"))) if file.exists()]

    def move_to(self, folder: Path) -> None:
        for path in (self.log, self.json, self.arrays):
            if path.exists():
                folder.mkdir(exist_ok=True)
                path.rename(folder / path.name)

    def save(self) -> None:
        rows = [row.to_json() for row in self.rows]
        write_json(self.json, {"part": self.name, "status": self.status, **self.stamp, **self.findings, "rows": rows})

    def write(self, text: str) -> None:
        with self.log.open("a", encoding="utf-8", errors="replace") as log:
            print(text, file=log)

    def say(self, text: str) -> None:
        self.write(text)
        say(text)

    def say_table(self, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        self.say("".join(f"\n| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows)))

    def run(self, name: str, command: Sequence[str | Path], limit: float, **variables: str) -> Row:
        row = self.already_passed.get(name) or self.attempt(name, command, limit, **variables)
        self.rows.append(row)
        self.save()
        self.say(f"{name}: {row.status}, in {row.seconds:.1f} s")
        if not row.passed and row.lines:
            say("\n".join(f"    {line[:300]}" for line in row.lines[-4:]))
        return row

    def attempt(self, name: str, command: Sequence[str | Path], limit: float, **variables: str) -> Row:
        """As `run`, for a command whose failure is no failure of the part."""
        row = Row(name, list(map(str, command)))
        start = time.monotonic()
        seconds = min(limit * self.patience, self.deadline - start)
        self.write(f"\n$ {shlex.join(row.command)}")
        if seconds <= 0:
            return row
        first_byte = self.log.stat().st_size
        try:
            row.exit_status = exit_status_of(row.command, {**self.environment, **variables}, self.log, seconds)
        except OSError as error:
            self.write(str(error))
            row.exit_status = 127
        if row.exit_status is not None:
            row.status = PASSED if row.exit_status == 0 else FAILED
        row.seconds = round(time.monotonic() - start, 2)
        row.read(self.log.read_bytes()[first_byte:].decode(errors="replace"))
        return row


def write_zip(archive: Path, folder: Path, files: Iterable[Path], limit: int = 16 << 20) -> None:
    """Logs and JSON go in first, and then as many arrays as keep it under the limit. A huge log loses its end."""
    longest = 4 << 20
    partial = archive.with_suffix(".partial")
    left_out = []
    with zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED) as packed:
        room = limit - limit // 16  # the rest is for the names
        for file in sorted(files, key=lambda file: (file.suffix == ".npy", "-eager/" in str(file))):
            name = str(file.relative_to(folder))
            content = file.read_bytes()[: longest if file.suffix == ".log" else None]
            if len(content) > room:
                left_out.append(name)
                continue
            packed.writestr(name, content)
            room -= packed.getinfo(name).compress_size
        if left_out:
            packed.writestr("left-out.txt", "\n".join(left_out) + "\n")
    partial.replace(archive)
