"""`layers`, against transformers and plain PyTorch with their blocks removed and swapped."""

import itertools
import json
import math
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tapeformer
import torch
import torch_model
import transformers
from conftest import ROOT
from conftest import tapeformer as command
from package import TINY, own_folders, train  # noqa: F401
from small_models import load, save_small, sentences, write_rows
from tapeformer import nn
from torch.nn import functional as F


def angle(a, b):
    return (F.cosine_similarity(a.double(), b.double(), -1).clamp(-1, 1).arccos().mean() / math.pi).item()


def swapped(count, i, j):
    return [{i: j, j: i}.get(k, k) for k in range(count)]


def without(count, block):
    return [k for k in range(count) if k != block]


def assert_blocks_match(ours, count, measure):
    """`measure(order)` gives the loss, and each token's states by number."""
    loss, z = measure(range(count))
    assert ours["loss"] == pytest.approx(loss, rel=1e-4)
    assert len(ours["layers"]) == count
    for k, block in enumerate(ours["layers"]):
        assert block["angular_distance"] == pytest.approx(angle(z[k], z[k + 1]), abs=1e-4)
        assert block["loss_skipped"] == pytest.approx(measure(without(count, k))[0], rel=1e-4)
        following = measure(swapped(count, k, k + 1))[0] if k + 1 < count else None
        assert block["loss_swapped"] == pytest.approx(following, rel=1e-4)


def assert_maps_match(maps, count, measure):
    loss, z = measure(range(count))
    for (i, a), (j, b) in itertools.combinations(enumerate([*maps["layers"], count]), 2):
        assert maps["angular_distance"][i][j] == pytest.approx(angle(z[a], z[b]), abs=1e-4)
        assert maps["angular_distance"][j][i] is None
        if b == count:
            continue
        skipped, update = measure(without(count, a))[1], z[b + 1] - z[b]
        change = (skipped[b + 1] - skipped[b] - update).norm(dim=-1) / update.norm(dim=-1)
        assert maps["skip_score"][i][j] == pytest.approx(change.mean().item(), rel=1e-3)
        assert maps["swap_score"][i][j] == pytest.approx(abs(measure(swapped(count, a, b))[0] / loss - 1), abs=1e-4)


def windows_of(ids, context):
    return [ids[start : start + context + 1] for start in range(0, len(ids) - 1, context)]


def gpt2_measure(model, ids):
    blocks, windows = list(model.transformer.h), windows_of(ids, model.config.n_positions)

    @torch.no_grad()
    def measure(order):
        model.transformer.h = torch.nn.ModuleList(blocks[k] for k in order)
        readers = {k: blocks[k] for k in order} | {len(blocks): model.transformer.ln_f}
        seen = {k: [] for k in readers}
        hooks = [m.register_forward_pre_hook(lambda _, x, k=k: seen[k].append(x[0][0])) for k, m in readers.items()]
        logits = torch.cat([model(torch.tensor([window[:-1]]), use_cache=False).logits[0] for window in windows])
        for hook in hooks:
            hook.remove()
        return F.cross_entropy(logits, torch.tensor(ids[1:])).item(), {k: torch.cat(x) for k, x in seen.items()}

    return measure


def test_a_gpt2_with_blocks_removed_and_swapped():
    tokenizer = save_small("gpt2", transformers.AutoModelForCausalLM, "gpt2", n_layer=5)
    text = " ".join(sentences(30))
    Path("text.txt").write_text(text)
    measure = gpt2_measure(load(transformers.AutoModelForCausalLM, "gpt2"), tokenizer.encode(text))
    words = ["layers", "gpt2", "--data", "text.txt", "--json"]
    ours = json.loads(command(*words, "--out", "page.html", "--map-blocks", 3))
    assert ours["examples"] == ours["all_examples"] > 1
    assert_blocks_match(ours, 5, measure)
    assert ours["maps"][0]["layers"] == [0, 2, 4]
    assert_maps_match(ours["maps"][0], 5, measure)
    assert "3 of the decoder" in Path("page.html").read_text()

    model = tapeformer.load("gpt2")
    assert tapeformer.layers(model, "text.txt", "other.html", map_blocks=3, quiet=True).results == ours
    assert model.evaluate("text.txt")["loss"] == ours["loss"]
    assert "\n- Skipping a block raises the loss" in str(tapeformer.layers(model, "text.txt", tokens=1, quiet=True))
    sample = json.loads(command(*words, "--tokens", 1))
    assert sample["examples"] == 1 and "maps" not in sample


@pytest.mark.large
def test_the_published_gpt2():
    name = "openai-community/gpt2"
    text = "The lighthouse keeper counted the ships that passed, and wrote each name in a book. " * 3
    Path("text.txt").write_text(text.strip())
    ids = transformers.AutoTokenizer.from_pretrained(name).encode(text.strip())
    measure = gpt2_measure(transformers.AutoModelForCausalLM.from_pretrained(name).eval(), ids)
    ours = tapeformer.layers(f"hf:{name}", "text.txt", "page.html", map_blocks=3, quiet=True).results
    assert_blocks_match(ours, 12, measure)
    assert_maps_match(ours["maps"][0], 12, measure)


def shaken(run):
    model, random = run.model, np.random.default_rng(1)
    model.assign({name: x + random.normal(0, 0.1, x.shape) for name, x in model.parameters().items()})
    return model


@pytest.mark.parametrize(
    "settings",
    [
        {"norm_placement": "post"},
        {"norm_placement": "scaled"},
        {"norm_placement": "keel"},
        {"residual": "hc"},
        {"residual": "mhc"},
        {"residual": "attention", "residual_block_size": 1},
        {"residual": "attention", "residual_block_size": 2},
    ],
    ids=str,
)
def test_placements_and_streams(settings):
    text = " ".join(sentences(3))
    Path("book.txt").write_text(" ".join(sentences(200)))
    Path("text.txt").write_text(text)
    model = shaken(train("book.txt", {"model": {"layers": 3, **settings}, "train.steps": 1}))
    config = {key.removeprefix("model."): value for key, value in model.config.items()}
    theirs = torch_model.Model(config, {name: torch.tensor(x) for name, x in model.parameters().items()})
    ids, residual = model.encode(text), config["residual"]

    def measure(order):
        z, logits = {k: [] for k in [*order, 3]}, []
        for window in windows_of(ids, config["context"]):
            tokens = window[:-1]
            mask = torch.full((len(tokens),) * 2, -math.inf).triu(1)
            x = theirs.embed("decoder", tokens, {"positions": None})
            x = {"add": x, "attention": [x]}.get(residual, torch.stack([x] * config["residual_streams"], 1))
            for k in order:
                block = f"decoder.blocks.{k}"
                z[k].append(theirs.read(x, f"{block}.attention") if residual == "attention" else x.flatten(1))
                x = theirs.sublayer(x, f"{block}.attention", theirs.attend, k, mask, tokens)
                x = theirs.sublayer(x, f"{block}.ffn", theirs.second_sublayer, tokens)
            last = x if residual == "add" else theirs.read(x, "decoder")
            z[3].append(last if residual == "attention" else x.flatten(1))
            if "decoder.final_norm.weight" in theirs.w:
                last = theirs.norm(last, "decoder.final_norm")
            logits.append(last @ theirs.w["embedding.weight"].T)
        loss = F.cross_entropy(torch.cat(logits), torch.tensor(ids[1:])).item()
        return loss, {k: torch.cat(states) for k, states in z.items()}

    ours = tapeformer.layers(model, "text.txt", map_tokens=1000, quiet=True).results
    assert_blocks_match(ours, 3, measure)
    assert_maps_match(ours["maps"][0], 3, measure)


class Parallel(nn.Module):
    def __init__(self, config):
        self.norm, self.attention, self.ffn = nn.Norm(config), nn.Attention(config), nn.FeedForward(config)

    def forward(self, x):
        h = self.norm(x)
        return x + self.attention(h) + self.ffn(h)


@pytest.mark.parametrize(
    "settings",
    [
        {"model.family": "encoder"},
        {"model.family": "encoder", "objective.kind": "classify"},
        {"model.family": "encoder_decoder", "model.encoder_layers": 3},
        {"model.block": "side_by_side"},
        {"model.layers": 1},
    ],
    ids=str,
)
def test_skipping_a_block_is_zeroing_what_it_writes_and_swapping_is_trading_weights(settings):
    tapeformer.block("side_by_side")(Parallel)
    if "objective.kind" in settings:
        rows = [{"text": text, "label": "cat" in text} for text in sentences(100, longest=4)]
        data = write_rows("rows.jsonl", rows)
    else:
        Path(data := "book.txt").write_text(" ".join(sentences(200)))
    model = shaken(train(data, {"train.steps": 1} | settings))
    ours, weights = tapeformer.layers(model, map_tokens=64, quiet=True).results, model.parameters()

    def loss_with(changes):
        model.assign(weights | changes)
        return pytest.approx(model.evaluate()["loss"], rel=1e-5)

    assert ours["loss"] == loss_with({})
    blocks = [f"{block['stack']}.blocks.{block['layer']}." for block in ours["layers"]]
    assert set(blocks) == {".".join(name.split(".")[:3]) + "." for name in weights if ".blocks." in name}
    for name, block in zip(blocks, ours["layers"], strict=True):
        own = [key for key in weights if key.startswith(name)]
        zeros = {key: 0 * weights[key] for key in own if ".out." in key or ".down." in key}
        assert block["loss_skipped"] == loss_with(zeros) != ours["loss"]
        following = f"{block['stack']}.blocks.{block['layer'] + 1}."
        if following not in blocks:
            assert block["loss_swapped"] is None
            continue
        pairs = [(key, key.replace(name, following)) for key in own]
        assert block["loss_swapped"] == loss_with({a: weights[b] for pair in pairs for a, b in (pair, pair[::-1])})


def test_a_block_in_cpp_is_measured_as_ours_is(text_file):
    Path("tiny.json").write_text(json.dumps(TINY))
    results = []
    for block in ("standard", "copied"):
        program = ROOT / "build/tests/own_blocks"
        words = ["train", "tiny.json", f"data.path={text_file}", f"model.block={block}", "--out", block]
        subprocess.run([program, *words], check=True, capture_output=True)
        results.append(subprocess.check_output([program, "layers", block, "--json", "--tokens", "200"]))
    assert results[0] == results[1]


def test_a_sweep_is_grouped_by_arm_without_its_failed_cells():
    Path("book.txt").write_text(" ".join(sentences(300)))
    arms = {"pre": {}, "post": {"model.norm_placement": "post"}, "wild": {"optimizer.lr": 1e30}}
    Path("tiny.json").write_text(json.dumps(TINY))
    quick = {"optimizer.lr": 1e-2, "schedule.warmup_steps": 5, "train.steps": 60, "train.eval_every": 0}
    plan = {"base": "tiny.json", "set": quick, "arms": arms, "grid": {"seed": [1, 2]}}
    Path("plan.json").write_text(json.dumps(plan))
    command("sweep", "plan.json", "data.path=book.txt", "--out", "sweep")
    sweep = tapeformer.Sweep("sweep", "")
    results = tapeformer.layers(sweep, out="page.html", quiet=True).results
    assert [model["arm"] for model in results["models"]] == ["pre", "pre", "post", "post"]
    assert [model["loss"] for model in results["models"]] == [row["val_loss"] for row in sweep.results[:4]]
    assert ["maps" in model for model in results["models"]] == [True, False, True, False]
    assert len(results["left_out"]) == 2 and "(diverged)" in results["left_out"][0]
    runs = json.loads(command("layers", *(run.folder for run in sweep.runs[:4]), "train.threads=1", "--json"))
    assert [model["arm"] for model in runs["models"]] == ["pre", "pre", "post", "post"]

    Path("mine.html").write_text("my own page")
    with pytest.raises(tapeformer.InputError, match=r"mine\.html"):
        tapeformer.layers(sweep, out="mine.html")
    with pytest.raises(tapeformer.InputError, match="folder alone"):
        tapeformer.layers([sweep.folder, sweep.runs[0]])
