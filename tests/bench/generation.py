"""Greedy tokens per second in f32: this program, transformers' generate, and llama.cpp, in turn.

Each speed comes from the difference between a long run and a one-token run, so loading is left out.
"""

import json
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import transformers
from huggingface_hub import snapshot_download

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = ROOT / "build/tapeformer"


def run(*command: object) -> str:
    return subprocess.run([str(word) for word in command], capture_output=True, check=True, text=True).stdout


def speed(generate: Callable[[int], object], tokens: int, repeats: int) -> float:
    def seconds(count: int) -> float:
        start = time.perf_counter()
        generate(count)
        return time.perf_counter() - start

    return (tokens - 1) / statistics.median(seconds(tokens) - seconds(1) for _ in range(repeats))


def compare(name: str, folder: Path, scratch: Path, tokens: int, repeats: int) -> None:
    model = transformers.GPT2LMHeadModel.from_pretrained(folder)
    ids = torch.tensor([transformers.AutoTokenizer.from_pretrained(folder).encode("a")])
    gguf = scratch / "model.gguf"
    run(PROGRAM, "export", folder, "--format", "gguf", "--out", gguf)

    def ours(count: int) -> str:
        return run(PROGRAM, "sample", folder, "--prompt", "a", "--temperature", 0, "--tokens", count)

    def theirs(count: int) -> object:
        return model.generate(ids, do_sample=False, min_new_tokens=count, max_new_tokens=count)

    def llama() -> float:
        threads = len(os.sched_getaffinity(0))
        return float(
            json.loads(run("llama-bench", "-m", gguf, "-p", 0, "-n", tokens, "-r", 2, "-t", threads, "-o", "json"))[0][
                "avg_ts"
            ]
        )

    rounds = [(speed(ours, tokens, repeats), speed(theirs, tokens, repeats), llama()) for _ in range(3)]
    medians = " | ".join(f"{statistics.median(column):,.0f}" for column in zip(*rounds, strict=True))
    print(f"| {name} | {medians} | {statistics.median(own / other for own, other, _ in rounds):.2f} |")


def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print("| Model | tapeformer | transformers | llama.cpp | Times transformers' |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        (scratch / "text.txt").write_text("".join(map(chr, range(58, 123))) * 20)
        tiny = [ROOT / "configs/bench/tiny.yaml", f"data.path={scratch / 'text.txt'}", "train.steps=1"]
        run(PROGRAM, "train", *tiny, "--out", scratch / "run")
        run(PROGRAM, "export", scratch / "run", "--format", "hf", "--out", scratch / "tiny")
        compare("tiny", scratch / "tiny", scratch, tokens=63, repeats=9)
        gpt2 = snapshot_download(
            "openai-community/gpt2", allow_patterns=["config.json", "model.safetensors", "tokenizer*.json"]
        )
        compare("GPT-2 small", Path(gpt2), scratch, tokens=250, repeats=1)


if __name__ == "__main__":
    main()
