"""Runs and exports, stopped by each signal and by a closed pipe, at seeded random moments."""

import json
import os
import random
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
from conftest import ROOT, tapeformer

PROGRAM = ROOT / "build/tapeformer"
WAYS = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGXCPU, "pipe"]
LONGEST_STOP = 120  # seconds: it tells a stop from a hang, and measures no speed


def wait_until(condition, process):
    while not condition() and process.poll() is None:
        time.sleep(0.0005)


def catches_signals(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.split("SigCgt:")[1].split()[0], 16) >> (signal.SIGXCPU - 1) & 1


def stop(process, way):
    """Returns the exit status that a stop of this kind has."""
    if way == "pipe":
        process.stderr.close()
    else:
        process.send_signal(way)
    process.wait(LONGEST_STOP)
    return 128 + (signal.SIGPIPE if way == "pipe" else way)


def logged(folder):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [{key: value for key, value in line.items() if key != "tokens_per_s"} for line in lines]


def last_line(folder):
    file = folder / "metrics.jsonl"
    return (file.read_text().splitlines() or [""])[-1] if file.exists() else ""


def test_every_way_of_stopping_at_every_stage_resumes_to_the_same_bits(text_file, tmp_path):
    (tmp_path / "big.txt").write_text(text_file.read_text(encoding="utf-8") * 90, encoding="utf-8")
    train = ["train", "shakespeare", f"data.path={tmp_path / 'big.txt'}", "data.validation_fraction=0.005"]
    train += ["model={layers: 1, width: 64, dropout: 0.1}", "data.tokenizer=bpe", "data.vocab_size=400"]
    train += ["train={steps: 180, batch_size: 4, micro_batch_size: 2, eval_every: 3, eval_windows: 40, log_every: 1}"]
    train += ["train.threads=1", "optimizer.lr=0.03"]
    folder, cache, alone = tmp_path / "stopped", tmp_path / "cache", tmp_path / "alone"
    tapeformer(*train, f"data.cache_folder={cache}", "--out", alone)

    def is_evaluating():
        line = last_line(folder)
        return line.endswith("}") and "val_loss" not in line and json.loads(line)["step"] % 3 == 0

    def assert_as_if_never_stopped():
        for name in ("last.ckpt", "best.ckpt"):
            assert (folder / name).read_bytes() == (alone / name).read_bytes()
        assert logged(folder) == logged(alone)

    stages = {
        "tokenizing": lambda: time.monotonic() > moment or last_line(folder) != before,
        "stepping": lambda: last_line(folder) != before,
        "evaluating": lambda: last_line(folder) != before and is_evaluating(),
        "saving": lambda: any(folder.glob("*.ckpt.partial")),
    }
    moments = random.Random(1)
    stopped = dict.fromkeys([*stages, *WAYS], 0)
    for stage, is_reached in stages.items():
        for way in moments.sample(WAYS, len(WAYS)):
            if stage == "tokenizing":
                subprocess.run(["rm", "-rf", cache], check=True)
            before = last_line(folder)
            command = [PROGRAM, *train, f"data.cache_folder={cache}", "--out", folder, "--resume"]
            command = ["env", "--default-signal=HUP", *command]  # if pytest is under nohup, the run would be too
            process = subprocess.Popen(command, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL)
            wait_until(lambda process=process: catches_signals(process), process)
            moment = time.monotonic() + moments.uniform(0, 0.1)
            wait_until(is_reached, process)
            time.sleep(moments.uniform(0, 0.003))
            assert process.returncode == 0 or stop(process, way) == process.returncode or process.returncode == 0
            for kind in (stage, way):
                stopped[kind] += process.returncode != 0
            assert not list(tmp_path.rglob("*.partial"))
            if not (folder / "summary.json").exists():
                continue
            summary = json.loads((folder / "summary.json").read_text())
            assert (folder / "report.html").exists() and summary["steps"] == len(logged(folder))
            if summary["status"] == "completed":  # the stops that are left need a new run
                assert_as_if_never_stopped()
                shutil.rmtree(folder)
            else:  # the last step alone is logged with its score on the whole split
                scores = {line["step"]: line["val_loss"] for line in logged(folder)[:179] if "val_loss" in line}
                assert summary.get("best_step") == min(scores, key=scores.get, default=None)

    tapeformer(*train, f"data.cache_folder={cache}", "--out", folder, "--resume")
    assert all(stopped.values()), stopped
    assert_as_if_never_stopped()


def test_ctrl_c_under_tee_saves(text_file, tmp_path):
    line = f"{PROGRAM} train quickstart data.path={text_file} train.steps=1e9 train.eval_every=0 --out a 2>&1 | tee log"
    shell = subprocess.Popen(["bash", "-c", line], cwd=tmp_path, start_new_session=True, stdout=subprocess.DEVNULL)
    wait_until(lambda: last_line(tmp_path / "a"), shell)
    os.killpg(shell.pid, signal.SIGINT)
    shell.wait(LONGEST_STOP)
    assert (tmp_path / "a/report.html").exists()
    assert json.loads(tapeformer("eval", tmp_path / "a/last.ckpt", "--json"))["loss"] > 0


def test_a_stop_in_the_last_evaluation_of_a_huge_split_saves_and_scores_a_sample(text_file, tmp_path):
    (tmp_path / "big.txt").write_text(text_file.read_text(encoding="utf-8") * 1000, encoding="utf-8")
    settings = [f"data.path={tmp_path / 'big.txt'}", f"data.cache_folder={tmp_path / 'cache'}", "train.steps=3"]
    settings += ["data.validation_fraction=0.9", "model.layers=1", "--out", tmp_path / "a"]
    process = subprocess.Popen([PROGRAM, "train", "quickstart", *settings], stderr=subprocess.DEVNULL)
    wait_until((tmp_path / "a/last.ckpt").exists, process)  # before any signal
    assert stop(process, signal.SIGTERM) == process.returncode
    summary = json.loads((tmp_path / "a/summary.json").read_text())
    assert (summary["status"], summary["steps"]) == ("interrupted", 3)
    assert 0 < summary["scored_share"] < 0.1 and summary["val_loss"] > 0


@pytest.mark.parametrize("file_format", ["hf", "gguf", "onnx"])
def test_a_stopped_export_leaves_nothing(file_format, text_file, tmp_path):
    settings = [f"data.path={text_file}", "model={layers: 8, width: 256, context: 8}", "train.batch_size=1"]
    settings += ["data.validation_fraction=0.001", "--out", tmp_path / "a", "--stop-after", 1]
    tapeformer("train", "shakespeare", *settings)
    stops = 0
    for way in WAYS[:-1]:
        out = tmp_path / str(way)
        command = [PROGRAM, "export", tmp_path / "a", "--format", file_format, "--dtype", "f16", "--out", out / "m"]
        process = subprocess.Popen(command, stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
        wait_until((out / "m.partial-export").exists, process)
        was_stopped = stop(process, way) == process.returncode
        stops += was_stopped
        assert not list(out.glob("*partial*")) and (out / "m").exists() != was_stopped
    assert stops > 0
