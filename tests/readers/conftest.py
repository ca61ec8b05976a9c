"""What `./run readers` shares. It prints the table of docs/export.md, as it has just found it."""

import os
import random

import pytest
from ollama_server import Ollama

os.environ.update(HF_DATASETS_OFFLINE="1", TOKENIZERS_PARALLELISM="false")

SUBJECTS = ["the cat", "a naïve dog", "“the bird”", "her café", "кот", "猫", "🙂", "Ada's fish"]
DEEDS = ["sleeps under the tree", "ran 42 miles", "sang — in 1995 — a song", "paid $3.50", "can't swim"]
FOUND = {}  # by row and then by reader


def sentences(count, seed=1):
    choose = random.Random(seed)
    for _ in range(count):
        subject = choose.choice(SUBJECTS)
        # The subject comes again far on, so that a model has a use for its longest windows.
        yield f"{subject} {choose.choice(DEEDS)}, and {choose.choice(DEEDS)}; so says {subject}."


@pytest.fixture(scope="session")
def book(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "book.txt"
    path.write_text("\n".join(sentences(2000)) + "\n", encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def ollama(tmp_path_factory):
    server = Ollama(tmp_path_factory.mktemp("ollama"))
    yield server
    server.stop()


def pytest_terminal_summary(terminalreporter):
    readers = list(dict.fromkeys(reader for row in FOUND.values() for reader in row))
    if readers:
        terminalreporter.write_line("| Model | " + " | ".join(readers) + " |")
    for name, row in FOUND.items():
        terminalreporter.write_line(f"| `{name}` | " + " | ".join(row.get(reader, "") for reader in readers) + " |")
