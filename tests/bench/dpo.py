"""Time a DPO step on SmolLM2-135M-Instruct with LoRA, in turn with TRL's. Each side has a process of its own.

It needs `pip install trl`. DATA holds e2e/train.jsonl. A row's own answer is the chosen one, and another row's is the
rejected one. Both sides take the same 8 pairs in each step, so that they pad alike, with adapters of rank 16 on every
linear layer of the blocks. TRL's gradient checkpointing is off, which is its faster way, unless you ask for it.
"""

import argparse
import contextlib
import json
import os
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAIRS, RANK, RATE = 8, 16, 5e-5
UNTIMED_STEPS = 1

Rows = list[dict[str, Any]]


class Enough(Exception):
    """The last timed step has ended."""


def preferences(data: Path) -> Rows:
    chats = [json.loads(line)["messages"] for line in (data / "e2e/train.jsonl").read_text().splitlines()]
    drawn = random.Random(1).sample(chats, 2 * PAIRS + 2)
    return [
        {"prompt": own[:1], "chosen": own[1:], "rejected": other[1:]}
        for own, other in zip(drawn[::2], drawn[1::2], strict=True)
    ]


def our_steps(rows: Rows, args: argparse.Namespace, out: Path, after_step: Callable[..., None]) -> None:
    import tapeformer

    settings = {"init_from": f"hf:{MODEL}", "lora.rank": RANK, "optimizer.lr": RATE, "data.cache_folder": out / "cache"}
    train = {"steps": 100, "batch_size": PAIRS, "eval_at_start": False, "eval_every": 0, "precision": args.ours}
    tapeformer.train(
        "tasks/dpo",
        settings | {"train": train},
        out / "run",
        data=rows[:PAIRS],
        validation=rows[PAIRS:],
        callbacks=after_step,
        quiet=True,
    )


def their_steps(rows: Rows, args: argparse.Namespace, out: Path, after_step: Callable[..., None]) -> None:
    import datasets  # type: ignore[import-not-found]
    import peft
    import torch
    import transformers
    import trl  # type: ignore[import-not-found]

    torch.set_num_threads(len(os.sched_getaffinity(0)))
    settings = trl.DPOConfig(
        str(out),
        max_steps=100,
        per_device_train_batch_size=args.micro_batch,
        gradient_accumulation_steps=PAIRS // args.micro_batch,
        learning_rate=RATE,
        use_cpu=True,
        bf16=args.precision == "bf16",
        gradient_checkpointing=args.checkpointing,
        disable_tqdm=True,
        logging_strategy="no",
    )
    callback = transformers.TrainerCallback()
    callback.on_step_end = lambda *_, **__: after_step()
    trl.DPOTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
        args=settings,
        train_dataset=datasets.Dataset.from_list(rows[:PAIRS]),
        peft_config=peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear"),
        callbacks=[callback],
    ).train()


def measure_here(args: argparse.Namespace) -> None:
    ends: list[float] = []

    def after_step(*_: object) -> None:
        ends.append(time.process_time() if args.processor_time else time.perf_counter())
        if len(ends) < UNTIMED_STEPS + args.steps:
            return
        milliseconds = 1000 * (ends[-1] - ends[UNTIMED_STEPS - 1]) / args.steps
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
        print(json.dumps({"ms_per_step": milliseconds, "peak_mib": peak}), flush=True)
        raise Enough

    with tempfile.TemporaryDirectory() as out, contextlib.suppress(Enough):
        (our_steps if args.side == "ours" else their_steps)(preferences(args.data), args, Path(out), after_step)


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run bench dpo", description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=2, help="to time in each round, after the first")
    parser.add_argument("--precision", choices=["f32", "bf16"], default="f32", help="TRL's")
    parser.add_argument("--micro-batch", type=int, choices=[1, 2, 4, 8], default=2, help="the pairs in one of TRL's")
    parser.add_argument("--ours", default="auto", help="our train.precision")
    parser.add_argument("--checkpointing", action="store_true", help="leave TRL's gradient checkpointing on")
    parser.add_argument(
        "--processor-time", action="store_true", help="in place of the clock; for one core, with taskset"
    )
    parser.add_argument("--side", choices=["ours", "theirs"], help="measure only that side, once")
    args = parser.parse_args()
    if args.side:
        return measure_here(args)

    def measure(side: str) -> dict[str, float]:
        line = subprocess.check_output([sys.executable, *sys.argv, "--side", side], text=True).splitlines()[-1]
        print(side, line, file=sys.stderr)
        return dict(json.loads(line))

    rounds = [[measure(side) for side in ("ours", "theirs")] for _ in range(args.rounds)]
    ours, theirs, our_peak, their_peak = (
        statistics.median(each[side][key] for each in rounds) for key in ("ms_per_step", "peak_mib") for side in (0, 1)
    )
    print("| Step, ms | TRL, ms | Times as fast | MiB | TRL, MiB |\n" + "|---" * 5 + "|")
    print(f"| {ours:.0f} | {theirs:.0f} | {theirs / ours:.2f} | {our_peak:.0f} | {their_peak:.0f} |")


if __name__ == "__main__":
    main()
