"""One set of weights, here and in PyTorch: the same gradients, and the same 20 steps."""

import json

import numpy as np
import pytest
import torch
import yaml
from conftest import ROOT, run
from torch_model import Model

BASE = {
    "model": {"layers": 2, "heads": 4, "width": 40, "context": 21},
    "optimizer": {"lr": 3e-3, "eps": 1e-6},
    "schedule": {"warmup_steps": 0, "decay": "constant"},
    "train": {"steps": 20, "batch_size": 3, "precision": "f32", "threads": 1},
}
LLAMA = "model.norm=rmsnorm model.positions=rope model.bias=false model.kv_heads=2 model.tie_embeddings=false "
TWO_STACKS = "model.family=encoder_decoder "
CASES = {
    "pre": "",
    "post": "model.norm_placement=post model.activation=gelu",
    "deepnorm": "model.norm_placement=deepnorm model.activation=relu2 optimizer.name=adam",
    "sandwich": LLAMA + "model.norm_placement=sandwich model.activation=geglu model.qk_norm=head model.window=[5,0] "
    "model.rope_base=[100,9000] model.embedding_scale=3 model.head_size=16",
    "output": LLAMA + "model.norm_placement=output model.activation=swiglu model.qk_norm=full objective.z_loss=0.01",
    "mistakes": "model.residual=none model.final_norm=false model.positions=none model.attention_scale=1",
    "bert": "model.family=encoder model.norm_placement=post model.embedding_norm=true model.token_types=2",
    "prefix": "model.family=prefix model.positions=relative model.qk_norm=head optimizer.name=sgd optimizer.lr=0.1",
    "glm": "model.family=prefix model.span_positions=true train.micro_batch_size=2",
    "t5": TWO_STACKS + "model.positions=relative model.norm=rmsnorm model.kv_heads=1 train.recompute=true",
    "pairs": TWO_STACKS + "model.encoder_layers=3 model.norm_placement=deepnorm model.positions=sinusoidal "
    "objective.kind=pairs objective.label_smoothing=0.1",
    "mhc": "model.residual=mhc",
    "mhc across": TWO_STACKS + "model.residual=mhc model.residual_streams=3 model.norm_placement=sandwich",
    "full attention residuals": "model.residual=attention model.residual_block_size=1 train.recompute=true",
    "block attention residuals": "model.residual=attention model.layers=5",
    "experts": "model.experts=4 model.shared_experts=2 train.micro_batch_size=2",
    "one active expert": "model.family=encoder model.experts=3 model.active_experts=1 train.recompute=true",
    # Without momentum or decay, a lazy table's update is that of any other.
    "speedrun": LLAMA + "model.block=speedrun model.induction_init=true optimizer.name=sgd optimizer.lr=0.1 "
    "optimizer.momentum=0 optimizer.weight_decay=0",
    "layernorm scaling": "model.norm_placement=scaled model.layers=3 model.attention_gate=head",
    "mix-ln": "model.norm_placement=mix model.layers=8 model.width=16 model.layer_scale=0.1",
    "hybridnorm": LLAMA + "model.norm_placement=hybrid model.attention_gate=true train.recompute=true",
    "keel": TWO_STACKS + "model.norm_placement=keel model.norm=rmsnorm model.attention_gate=element",
    "dynamic tanh": "model.norm=dyt model.init=fan_in model.qk_norm=head",
    "rezero": "model.norm_placement=none model.layer_scale=0 model.init=fan_in",
    "hc": "model.residual=hc model.residual_streams=3 model.norm_placement=scaled model.layers=3",
    "soft caps": TWO_STACKS + "model.attention_cap=0.7 model.logit_cap=2 model.init=xavier model.positions=relative",
    "qk-clip": TWO_STACKS + "optimizer.qk_clip=2 model.init=xavier objective.kind=pairs train.micro_batch_size=2",
    "qk-clip with shared keys": LLAMA + "optimizer.qk_clip=2 model.init=xavier train.recompute=true",
    "muon": "optimizer.name=muon optimizer.matrix_lr=0.01 optimizer.embedding_lr=0.01 model.activation=swiglu",
}


def is_matrix(name, part):
    return part.ndim == 2 and not name.endswith("connection.query")


def optimizers_for(config, weights, model):
    """Returns them, after splitting each packed matrix into the leaves that Muon treats apart."""
    leaves = {}
    for name, value in weights.items():
        rows = [len(value)]
        if name.endswith("qkv.weight"):
            rows = [n * model.size for n in (model.heads, model.kv_heads, model.kv_heads)]
        if name.endswith("up.weight") and model.c["activation"] in ("swiglu", "geglu"):
            rows = [len(value) // 2] * 2
        leaves[name] = [part.clone().requires_grad_() for part in value.split(rows)]

    def group(wanted, lr, weight_decay):
        chosen = [part for name, parts in leaves.items() for part in parts if wanted(name, part)]
        return {"params": chosen, "lr": lr or config["lr"], "weight_decay": weight_decay}

    decay = config["weight_decay"]
    matrices = group(lambda name, part: is_matrix(name, part) and ".blocks." in name, config["matrix_lr"], decay)
    rest = [
        group(lambda name, part: is_matrix(name, part) and ".blocks." not in name, config["embedding_lr"], decay),
        group(lambda name, part: not is_matrix(name, part), None, 0),
    ]
    adam = {"betas": config["betas"], "eps": config["eps"]}
    if config["name"] == "muon":
        return leaves, [torch.optim.Muon([matrices], momentum=config["momentum"]), torch.optim.AdamW(rest, **adam)]
    if config["name"] == "sgd":
        return leaves, [torch.optim.SGD([matrices, *rest], momentum=config["momentum"])]
    return leaves, [(torch.optim.AdamW if config["name"] == "adamw" else torch.optim.Adam)([matrices, *rest], **adam)]


@torch.no_grad()
def clip_queries_and_keys(leaves, model, limit):
    """Returns how many heads it clipped."""
    clipped = 0
    for name, largest in model.largest_scores.items():
        for head in (largest > limit).nonzero().flatten().tolist():
            clipped += 1
            rows, factor = slice(head * model.size, (head + 1) * model.size), limit / largest[head]
            for role in ("weight", "bias") if model.c["bias"] else ("weight",):
                if name.endswith("cross_attention"):
                    queries, keys = leaves[f"{name}.query.{role}"][0], leaves[f"{name}.key_value.{role}"][0]
                elif role == "weight":
                    queries, keys, _ = leaves[f"{name}.qkv.weight"]
                else:
                    queries, keys = leaves[f"{name}.qkv.bias"][0].tensor_split([model.heads * model.size])
                shared = model.kv_heads < model.heads
                queries[rows] *= factor if shared else factor.sqrt()
                keys[rows] *= 1 if shared else factor.sqrt()
    return clipped


@pytest.mark.parametrize("case", CASES)
def test_gradients_and_losses_match(case, text_file, tmp_path, monkeypatch):
    # PyTorch's Muon iterates in bf16. Keeping it in f32 lets it be held to the same tolerance.
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    (tmp_path / "base.yaml").write_text(yaml.safe_dump(BASE))
    data = f"[{text_file},{text_file}]" if "kind=pairs" in CASES[case] else text_file
    run(
        ROOT / "build/tests/training_trace", tmp_path, tmp_path / "base.yaml", f"data.path={data}", *CASES[case].split()
    )
    config = yaml.safe_load((tmp_path / "config.yaml").read_text())

    def load(role):
        files = tmp_path.glob(f"*.{role}.npy")
        return {file.name.removesuffix(f".{role}.npy"): torch.from_numpy(np.load(file)) for file in files}

    model = Model(config["model"], {})
    leaves, optimizers = optimizers_for(config["optimizer"], load("start"), model)
    steps = json.loads((tmp_path / "trace.json").read_text())
    assert len(steps) == 20
    limit, clipped = config["optimizer"]["qk_clip"], 0
    for index, step in enumerate(steps):
        model.w = {name: torch.cat(parts) for name, parts in leaves.items()}
        loss = model.loss(step["batch"], config["objective"])
        assert step["loss"] == pytest.approx(loss.item(), abs=1e-3), f"step {index + 1}"
        balance = sum(model.balance_losses, torch.zeros(())) / len(step["batch"])
        assert step["balance_loss"] == pytest.approx(balance.item(), abs=1e-5), f"step {index + 1}"
        (loss + balance).backward()
        for name, ours in load("gradient").items() if index == 0 else ():
            theirs = torch.cat([part.grad for part in leaves[name]])
            assert (ours - theirs).norm() <= 1e-4 * theirs.norm() + 1e-7, name
        torch.nn.utils.clip_grad_norm_(sum(leaves.values(), []), config["optimizer"]["clip_norm"])
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        clipped += clip_queries_and_keys(leaves, model, limit) if limit else 0
    assert (clipped > 0) == (limit > 0)
    for name, ours in load("end").items():
        theirs = torch.cat(leaves[name])
        assert (ours - theirs).norm() <= 2e-3 * theirs.norm(), name
