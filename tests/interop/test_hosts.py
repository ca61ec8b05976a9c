"""Ranks on two hosts. Each host is a network namespace with a name of its own, and one link joins them."""

import json
import os
import subprocess

import pytest
from conftest import ROOT, run, tapeformer

ADDRESSES = ["192.0.2.1", "192.0.2.2"]  # reserved for examples, and seen only inside the namespaces


@pytest.fixture
def hosts():
    if os.geteuid() != 0:
        pytest.skip("only root can make network namespaces")
    names = [f"tapeformer-{os.getpid()}-{side}" for side in "ab"]
    try:
        for name in names:
            run("ip", "netns", "add", name)
        run("ip", "-n", names[0], "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            run("ip", "-n", name, "address", "add", f"{address}/24", "dev", "wire")
            for device in ("lo", "wire"):
                run("ip", "-n", name, "link", "set", device, "up")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


def losses(folder):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [line["loss"] for line in lines] + [json.loads((folder / "summary.json").read_text())["val_loss"]]


@pytest.mark.large
def test_two_hosts_train_over_tcp_to_the_loss_of_one(hosts, text_file, tmp_path):
    steps = 30
    train = ["train", "quickstart", f"data.path={text_file}", f"train.steps={steps}", "train.log_every=1"]
    train += ["train.precision=f32", "train.threads=1"]
    tapeformer(*train, "--out", tmp_path / "one")

    ssh = tmp_path / "enter"  # mpirun calls it as it would ssh: with a host, and then a command
    ssh.write_text(f'#!/bin/sh\nshift\nexec ip netns exec {hosts[1]} unshare --uts sh -c "hostname second; $*"\n')
    ssh.chmod(0o755)
    mpirun = ["mpirun", "--allow-run-as-root", "--host", ",".join(ADDRESSES), "--bind-to", "none"]
    mpirun += ["--mca", "plm_rsh_agent", ssh, "--mca", "pml", "ob1", "--mca", "btl", "self,tcp"]
    run("ip", "netns", "exec", hosts[0], *mpirun, ROOT / "build/tapeformer", *train, "--out", tmp_path / "two")

    assert len(losses(tmp_path / "two")) == steps + 1
    assert losses(tmp_path / "two") == pytest.approx(losses(tmp_path / "one"), abs=1e-4)
    (link,) = json.loads(run("ip", "-n", hosts[1], "-json", "-stats", "link", "show", "wire"))
    gradient_bytes = 4 * json.loads((tmp_path / "two/summary.json").read_text())["parameters"]
    assert link["stats64"]["tx"]["bytes"] >= steps * gradient_bytes
