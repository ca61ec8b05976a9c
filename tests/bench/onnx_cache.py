"""The time in which ONNX Runtime writes 256 greedy tokens from GPT-2, with the cache and without, in turn.

It runs on one thread, and counts the processor's time, so other work on the machine matters little.
"""

import argparse
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from huggingface_hub import snapshot_download

PROGRAM = Path(__file__).resolve().parents[2] / "build/tapeformer"
PROMPT = [464, 3139, 286, 4881, 318]  # "The capital of France is"


def session_for(model: str, file: Path, *options: str) -> Any:
    subprocess.run([PROGRAM, "export", model, "--format", "onnx", "--out", file, *options], check=True)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(file, settings)


def without_cache(session: Any, tokens: int) -> list[int]:
    text = list(PROMPT)
    for _ in range(tokens):
        text.append(int(session.run(None, {"input_ids": np.array([text])})[0][0, -1].argmax()))
    return text


def with_cache(session: Any, tokens: int) -> list[int]:
    ports = [port for port in session.get_inputs() if port.name.startswith("past_key_values.")]
    past = {port.name: np.zeros((1, port.shape[1], 0, port.shape[3]), np.float32) for port in ports}
    text, done = list(PROMPT), 0
    for _ in range(tokens):
        new = {
            "input_ids": [text[done:]],
            "attention_mask": [[1] * len(text)],
            "position_ids": [range(done, len(text))],
        }
        logits, *present = session.run(None, past | {name: np.array(value) for name, value in new.items()})
        past, done = dict(zip(past, present, strict=True)), len(text)
        text.append(int(logits[0, -1].argmax()))
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    model = snapshot_download("openai-community/gpt2", allow_patterns=["*.json", "model.safetensors"])
    with tempfile.TemporaryDirectory() as scratch:
        plain = session_for(model, Path(scratch, "plain.onnx"))
        cached = session_for(model, Path(scratch, "cached.onnx"), "--kv-cache")
    ratios = []
    for _ in range(arguments.rounds):
        start = time.process_time()
        expected = without_cache(plain, arguments.tokens)
        middle = time.process_time()
        if with_cache(cached, arguments.tokens) != expected:
            raise SystemExit("the two graphs wrote different texts")
        slow, fast = middle - start, time.process_time() - middle
        ratios.append(slow / fast)
        print(f"{slow:.1f} s without the cache, {fast:.1f} s with it", flush=True)
    print(f"with the cache it is {statistics.median(ratios):.1f} times as fast, and writes the same text")


if __name__ == "__main__":
    main()
