"""What a run survives, tried on the real program with real signals and file sizes."""

import json
import random
import re
import signal
import subprocess
import time

import pytest
from conftest import ROOT, run, tapeformer


def logged(folder):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [(line["step"], line["loss"], line.get("val_loss")) for line in lines]


def test_a_run_killed_100_times_ends_with_the_same_bits(text_file, tmp_path):
    train = ["train", "shakespeare", f"data.path={text_file}", "model={layers: 2, width: 32, dropout: 0.1}"]
    train += ["train={steps: 1000000, batch_size: 2, checkpoint_every: 1, eval_every: 7, eval_windows: 2}"]
    killed, alone = tmp_path / "killed", tmp_path / "alone"
    start = time.perf_counter()
    tapeformer(*train, "--out", alone, "--stop-after", 10)
    ten_steps = time.perf_counter() - start

    moments = random.Random(1)
    for _ in range(100):  # it saves at every step, so most of these fall in a save
        process = subprocess.Popen(
            [ROOT / "build/tapeformer", *train, "--out", killed, "--resume"], stderr=subprocess.PIPE
        )
        time.sleep(moments.uniform(0, ten_steps))
        process.kill()
        _, messages = process.communicate()
        assert process.returncode == -signal.SIGKILL, messages

    reached = max(10, logged(killed)[-1][0])
    tapeformer(*train, "--out", killed, "--resume", "--stop-after", reached + 25)
    alone = tmp_path / "never stopped"
    tapeformer(*train, "--out", alone, "--stop-after", reached + 25)
    assert reached > 10
    for name in ("last.ckpt", "best.ckpt"):
        assert (killed / name).read_bytes() == (alone / name).read_bytes()
    assert logged(killed) == logged(alone)


def test_a_save_syncs_its_file_and_then_its_folder_under_a_lock_that_nfs_allows(text_file, tmp_path):
    folder = tmp_path / "run"
    strace = ["strace", "-y", "-o", tmp_path / "calls", "-e", "trace=openat,flock,fsync,/rename"]
    train = ["train", "quickstart", f"data.path={text_file}", "train.steps=1", "--out", folder]
    run(*strace, ROOT / "build/tapeformer", *train)
    calls = (tmp_path / "calls").read_text().replace(str(folder), "RUN")
    assert re.search(r"O_(WRONLY|RDWR).* = (\d+<RUN/.*>)\nflock\(\2, LOCK_EX", calls)
    assert re.search(r'fsync\(\d+<RUN/last.ckpt.partial>.*\nrename.*"RUN/last.ckpt".*\n.*\nfsync\(\d+<RUN>\)', calls)


@pytest.mark.large
def test_a_checkpoint_over_2_gib_saves_and_loads(text_file, tmp_path):
    train = ["train", "shakespeare", f"data.path={text_file}", "model={width: 2048, context: 8}"]
    train += ["train={steps: 2, batch_size: 1, log_every: 1}", "data.validation_fraction=0.001", "diagnostics.every=0"]
    tapeformer(*train, "--out", tmp_path / "resumed", "--stop-after", 1)
    assert (tmp_path / "resumed/last.ckpt").stat().st_size > 2**31
    tapeformer(*train, "--out", tmp_path / "resumed", "--resume")
    tapeformer(*train, "--out", tmp_path / "whole")
    assert logged(tmp_path / "resumed")[-1] == logged(tmp_path / "whole")[-1]
