"""Ollama with the Modelfiles of exports: the tutorial's own commands, chat templates and embedders."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tapeformer
from conftest import sentences

ROOT = Path(__file__).resolve().parents[2]
TINY = {"model": {"layers": 1, "width": 32, "heads": 2, "context": 128}, "train": {"steps": 30, "threads": 1}}
TURNS = [
    {"role": "system", "content": 'Say "fish" {{ .System }}'},
    {"role": "user", "content": "the cat"},
    {"role": "assistant", "content": "blue fish"},
    {"role": "user", "content": "her café"},
]


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_rows(rows):
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return "rows.jsonl"


def create(ollama, model):
    """Exports with the program, which has no Jinja, if it is given a folder."""
    if isinstance(model, str):
        command = [ROOT / "build/tapeformer", "export", model, "--format", "gguf", "--out", "it's a model.gguf"]
        subprocess.run(command, check=True)
    else:
        tapeformer.export(model, "gguf", "it's a model.gguf", quiet=True)
    return ollama.create(Path("it's a model.Modelfile").resolve())


def test_the_tutorial_goes_from_a_folder_to_ollama_run(ollama, tmp_path):
    page = (ROOT / "docs/pretraining.md").read_text(encoding="utf-8")
    blocks = re.findall(r"```sh\n(.*?)```", page[: page.index("## What to expect")], re.DOTALL)
    commands = "".join(blocks).replace("train.minutes=10", "train.minutes=0.3").splitlines()
    (tmp_path / "build").symlink_to(ROOT / "build")
    (tmp_path / "notes").mkdir()
    for number, page in enumerate(sorted((ROOT / "docs").glob("*.md"))):
        (tmp_path / f"notes/{number}.md").write_text(page.read_text(encoding="utf-8"), encoding="utf-8")
    for command in commands:
        done = subprocess.run(
            command, shell=True, env=ollama.environment, capture_output=True, text=True, stdin=subprocess.DEVNULL
        )
        assert done.returncode == 0, done.stderr
    assert command.startswith("ollama run")
    model = tapeformer.load("runs/notes", quiet=True)
    assert re.search(r"prompt eval count: +(\d+)", done.stderr)[1] == str(len(model.encode("The kernel")))
    ours = model.generate("The kernel", 40, temperature=0)
    print(f"ours: {ours!r}\nOllama's: {done.stdout!r}", file=sys.stderr)
    assert done.stdout.startswith(ours.rstrip())


def test_a_model_tuned_for_chat_is_prompted_as_in_training(ollama, book):
    tapeformer.train("llama-tiny", TINY | {"data.tokenizer": "bpe", "data.vocab_size": 300}, "base", data=book)
    rows = write_rows({"prompt": text[:20], "completion": "blue fish"} for text in sentences(400))
    settings = {"init_from": "base", "lora.rank": 0, "optimizer.lr": 0.01, "train.threads": 1}
    model = tapeformer.train("tasks/chat", settings, "chat", data=rows).model
    name = create(ollama, "chat")
    for turns in (TURNS, TURNS[1:], TURNS[1:2]):
        laid_out = "".join(
            f"### {turn['role']}\n{turn['content']}{'<|endoftext|>' * (turn['role'] == 'assistant')}\n"
            for turn in turns
        )
        assert ollama.ask("chat", name, messages=turns, _debug_render_only=True)["_debug_info"] == {
            "rendered_template": laid_out + "### assistant\n"
        }
    reply = ollama.ask("chat", name, 20, messages=turns)
    assert reply["prompt_eval_count"] == len(model.encode(laid_out + "### assistant\n"))
    assert reply["message"]["content"] == model.chat(turns, temperature=0) == "blue fish"
    assert "no place for" in ollama.ask("chat", name, messages=TURNS[::-1])["error"]


def test_a_model_of_pairs_answers_a_prompt(ollama):
    rows = write_rows({"source": text[:20], "target": "a fish"} for text in sentences(400))
    settings = TINY | {"objective.kind": "pairs", "train.steps": 100}
    model = tapeformer.train("quickstart-modern", settings, "run", data=rows).model
    reply = ollama.ask("generate", create(ollama, "run"), 20, prompt="the cat")
    assert (reply["prompt_eval_count"], reply["response"]) == (len("the cat") + 1, "a fish")
    assert model.translate(["the cat"]) == ["a fish"]


def test_a_published_chat_template_is_translated(ollama):
    import transformers

    published = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = tapeformer.load(f"hf:{published}", {"train.threads": 1}, quiet=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(published)
    name = create(ollama, model)
    for turns in (TURNS, [{"role": "user", "content": "What is the capital of France?"}]):
        laid_out = tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
        rendered = ollama.ask("chat", name, messages=turns, _debug_render_only=True)["_debug_info"]
        assert rendered == {"rendered_template": laid_out}
    reply = ollama.ask("chat", name, 12, messages=turns)
    assert reply["prompt_eval_count"] == len(model.encode(laid_out))
    assert reply["message"]["content"] == model.chat(turns, 12, temperature=0)


@pytest.mark.parametrize("start", ["hf:sentence-transformers/all-MiniLM-L6-v2", "bert"])
def test_an_embedder_gives_our_vectors(start, ollama, book):
    if start == "bert":
        tapeformer.train("bert", {"train.steps": 30, "train.threads": 1, "data.vocab_size": 300}, "bert", data=book)
    rows = write_rows({"anchor": text, "positive": text[::-1]} for text in sentences(100))
    settings = {"init_from": start, "train.steps": 2, "train.batch_size": 4, "train.threads": 1}
    model = tapeformer.train("tasks/embed", settings, "run", data=rows).model
    # The published one also crops a text where we do.
    texts = ["The cat sleeps, doesn't it?", "a dog ran 42 miles " * (2 if start == "bert" else 200)]
    theirs = ollama.ask("embed", create(ollama, "run"), input=texts)["embeddings"]
    ours = model.embed(texts)
    gaps = np.abs(ours / np.linalg.norm(ours, axis=1, keepdims=True) - theirs).max(axis=1)
    print(start, gaps, file=sys.stderr)
    assert gaps.max() < 2e-3
