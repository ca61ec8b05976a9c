"""The measurements of ./run gpu. It uses the installed package."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from scaling import print_scaling

OURS = [sys.executable, "-m", "tapeformer"]
THEIRS = [sys.executable, str(Path(__file__).with_name("torch_step.py"))]


def result_of(*command: str) -> dict[str, Any]:
    return dict(json.loads(subprocess.check_output(command).splitlines()[-1]))


def our_step(workload: str, *settings: str) -> float:
    return float(result_of(*OURS, "bench", f"bench/{workload}", "--json", "--seconds", "1", *settings)["step_ms"])


def loss(text: str) -> None:
    losses = {}
    for device in ("cuda", "cpu"):
        with tempfile.TemporaryDirectory() as folder:
            settings = [f"data.path={text}", f"train.device={device}", "train.eval_every=0", "--out", folder]
            subprocess.run([*OURS, "train", "shakespeare", *settings], check=True, stdout=subprocess.DEVNULL)
            losses[device] = json.loads(Path(folder, "summary.json").read_text())["val_loss"]
    print(losses)
    if abs(losses["cuda"] - losses["cpu"]) > 0.03:
        sys.exit("the losses are more than 0.03 apart")


def speed() -> None:
    """Compiling takes most of the time, so the eager mode of every workload goes first."""
    print("| Workload | Step, ms | PyTorch's mode | Its step, ms | Times as fast |", "|---" * 5 + "|", sep="\n")
    for mode in ([], ["--compile", "--cuda-graphs"]):
        for workload, batch in {"tiny": 12, "small": 64, "gpt2": 64, "deep": 8}.items():
            ours = our_step(workload, "train.device=cuda", f"train.batch_size={batch}")
            options = ["--device", "cuda", "--precision", "bf16", "--batch", str(batch), "--seconds", "1", *mode]
            theirs = result_of(*THEIRS, workload, *options)["step_ms"]
            name = "compiled, CUDA graphs" if mode else "eager"
            print(f"| {workload} | {ours:.2f} | {name} | {theirs:.2f} | {theirs / ours:.2f} |", flush=True)


def cores() -> None:
    print_scaling(OURS, ["tiny", "small"], rounds=1)


if __name__ == "__main__":
    if sys.argv[1] == "loss":
        loss(sys.argv[2])
    else:
        {"speed": speed, "cores": cores}[sys.argv[1]]()
