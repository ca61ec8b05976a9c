"""Time DistilGPT2 on 32 prompts of mixed lengths, in one call and one at a time, and compare their greedy answers."""

import argparse
import random
import statistics
import time
from pathlib import Path

import tapeformer


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run bench prompts", description=__doc__)
    parser.add_argument("--tokens", type=int, default=64, help="in each answer")
    parser.add_argument("--longest", type=int, default=32, help="the most words in a prompt")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    words = (Path(__file__).resolve().parents[2] / "LICENSE").read_text().split()
    draw = random.Random(1)
    prompts = [" ".join(words[start:][: draw.randint(2, args.longest)]) for start in range(0, 96, 3)]
    model = tapeformer.load("hf:distilbert/distilgpt2")
    model.generate(prompts[0], 1)
    rounds = []
    for _ in range(args.rounds):
        start = time.perf_counter()
        together = model.generate(prompts, args.tokens, temperature=0)
        middle = time.perf_counter()
        alone = [model.generate(prompt, args.tokens, temperature=0) for prompt in prompts]
        rounds.append((middle - start, time.perf_counter() - middle))
    batch, single = (statistics.median(column) for column in zip(*rounds, strict=True))
    same = sum(a == b for a, b in zip(together, alone, strict=True))
    print(f"{batch:.1f} s together, {single:.1f} s one at a time: {single / batch:.1f} times as fast")
    print(f"{same} of {len(prompts)} answers are the same")


if __name__ == "__main__":
    main()
