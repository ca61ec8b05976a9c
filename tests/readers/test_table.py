"""Tries each cell of the table of readers in docs/export.md, which must say what happens."""

import traceback
from pathlib import Path

import pytest
import tapeformer
from conftest import FOUND
from trials import TRIALS, Subject

NOT_TRIED = "–"


def documented():
    """By model and reader. A model is a shipped config, and any overrides."""
    page = (Path(__file__).resolve().parents[2] / "docs/export.md").read_text(encoding="utf-8")
    lines = page[page.index("| Config | llama.cpp |") :].split("\n\n")[0].splitlines()
    header, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    return {row[0].strip("`"): dict(zip(header[1:], row[1:], strict=True)) for row in rows}


TABLE = documented()


@pytest.fixture(scope="module", params=TABLE)
def row(request, tmp_path_factory, book):
    config, *overrides = request.param.split()
    settings = {"train.steps": 60, "train.eval_every": 0, "train.threads": 1, "train.precision": "f32"}
    settings |= dict(override.split("=") for override in overrides)
    settings["data.path"] = [book, book] if config == "translate" else book
    folder = tmp_path_factory.mktemp("model")
    tapeformer.train(config, settings, folder / "run", quiet=True)
    return request.param, Subject(folder, book.read_text(encoding="utf-8")[:600])


@pytest.mark.parametrize("reader", TRIALS)
def test_the_table_says_what_the_reader_does(row, reader, ollama):
    name, subject = row
    found = NOT_TRIED
    if TABLE[name][reader] != NOT_TRIED:
        try:
            found = TRIALS[reader](subject, ollama)
        except Exception:
            traceback.print_exc()
            found = "No"
    FOUND.setdefault(name, {})[reader] = found
    assert found == TABLE[name][reader]
