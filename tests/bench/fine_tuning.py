"""Time fine-tuning steps and transcription, in turn with PyTorch. Each side has a process of its own.

DATA holds banking77/train.csv and test.csv, e2e/train.jsonl and validation.jsonl, and fsdd/train/ with its
metadata.csv. `transcribe` reads DATA/sentences/jfk.wav.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
WHISPER = "openai/whisper-tiny"
STEPS = {"classify": 60, "lora": 8, "speech": 5, "transcribe": 8}
UNTIMED_STEPS = 2


def our_steps(workload: str, data: Path, after_step: Callable[..., None]) -> None:
    import tapeformer

    if workload == "transcribe":
        model = tapeformer.load(f"hf:{WHISPER}", quiet=True)
        for _ in range(STEPS[workload]):
            after_step(model.transcribe(data / "sentences/jfk.wav", language="en"))
        return
    task, name, path = {
        "classify": ("classify", "sentence-transformers/all-MiniLM-L6-v2", "banking77/train.csv"),
        "lora": ("chat", "HuggingFaceTB/SmolLM2-135M-Instruct", "e2e/train.jsonl"),
        "speech": ("transcribe", WHISPER, "fsdd/train"),
    }[workload]
    settings: dict[str, Any] = {"init_from": f"hf:{name}", "data.path": data / path, "data.validation_fraction": 0.003}
    settings["train"] = {"steps": STEPS[workload], "eval_at_start": False, "eval_every": 0, "log_every": 1}
    if workload == "speech":
        settings["train"] |= {"freeze": ["encoder.positions"], "batch_size": 4}
    with tempfile.TemporaryDirectory() as out:
        tapeformer.train(f"tasks/{task}", settings, Path(out, "run"), callbacks=[after_step], quiet=True)


def their_speech_steps(workload: str, data: Path, after_step: Callable[..., None]) -> None:
    import soundfile
    import torch
    import transformers

    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(WHISPER)
    processor = transformers.AutoProcessor.from_pretrained(WHISPER)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-5, fused=True)
    labels = torch.tensor([[50259, 50359, 50363, 4018, 50257]] * 4)  # as long as a digit's
    for _ in range(STEPS[workload]):
        clips = [soundfile.read(data / "sentences/jfk.wav")[0]] * (1 if workload == "transcribe" else 4)
        features = processor(clips, sampling_rate=16000, return_tensors="pt").input_features
        if workload == "transcribe":
            after_step(processor.batch_decode(model.generate(features, language="en")))
            continue
        model.train()(features, labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        after_step(optimizer.zero_grad())


def measure_here(side: str, workload: str, data: Path) -> None:
    ends: list[float] = []
    steps = our_steps if side == "ours" else their_speech_steps
    steps(workload, data, lambda *_: ends.append(time.perf_counter()))
    timed = ends[UNTIMED_STEPS - 1 : STEPS[workload] - 1]  # the last step also evaluates
    milliseconds = 1000 * (timed[-1] - timed[0]) / (len(timed) - 1)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    print(json.dumps({"ms_per_step": milliseconds, "peak_mib": peak}))


def measure(side: str, workload: str, args: argparse.Namespace) -> dict[str, float]:
    command = [__file__, args.data, workload, "--side", side]
    if side == "theirs" and workload in ("classify", "lora"):
        command = [HERE / "torch_finetune.py", workload, args.data, "--steps", STEPS[workload], "--eval-rows", 1]
        command += ["--threads", len(os.sched_getaffinity(0)), "--precision", args.precision]
    return dict(json.loads(subprocess.check_output([sys.executable, *map(str, command)])))


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run bench tuning", description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("workloads", nargs="*", default=list(STEPS), help=f"any of {', '.join(STEPS)}; all if none")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--precision", choices=["f32", "bf16"], default="f32", help="PyTorch's, for text")
    parser.add_argument("--side", choices=["ours", "theirs"], help="measure only that side, once")
    args = parser.parse_args()
    if args.side:
        return measure_here(args.side, args.workloads[0], args.data)
    print("| Workload | Step, ms | PyTorch, ms | Times as fast | MiB | PyTorch, MiB |\n" + "|---" * 6 + "|")
    for workload in args.workloads:
        rounds = [[measure(side, workload, args) for side in ("ours", "theirs")] for _ in range(args.rounds)]
        ours, theirs, our_peak, their_peak = (
            statistics.median(each[side][key] for each in rounds)
            for key in ("ms_per_step", "peak_mib")
            for side in (0, 1)
        )
        print(f"| {workload} | {ours:.0f} | {theirs:.0f} | {theirs / ours:.2f} | {our_peak:.0f} | {their_peak:.0f} |")


if __name__ == "__main__":
    main()
