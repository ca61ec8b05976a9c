"""An ablation through a hook, against the same one through a PyTorch hook on transformers' GPT-2."""

import numpy as np
import pytest
import torch
import transformers
from conftest import ROOT, run
from readers import error, load_transformers
from test_import import save_random

LAYERS = {
    "attention.qkv": "attn.c_attn",
    "attention.out": "attn.c_proj",
    "attention.norm": "ln_1",
    "ffn.up": "mlp.c_fc",
    "ffn.down": "mlp.c_proj",
    "ffn.norm": "ln_2",
}
NAMES = {"embedding": "wte", "decoder.positions": "wpe", "decoder.final_norm": "ln_f"} | {
    f"decoder.blocks.{layer}.{ours}": f"h.{layer}.{theirs}" for layer in range(3) for ours, theirs in LAYERS.items()
}


@pytest.mark.parametrize("mode", ["plain", "recompute"])
def test_zeroing_a_head_gives_pytorchs_logits_and_gradients(mode, tmp_path):
    config = transformers.GPT2Config(n_layer=3, n_head=4, n_embd=32, n_positions=16, vocab_size=50)
    save_random(transformers.AutoModelForCausalLM, config, tmp_path / "gpt2")
    ids = torch.tensor([[3, 1, 4, 1, 5, 9, 26, 35, 8, 9]])
    run(ROOT / "build/tests/ablated_head", tmp_path / "gpt2", tmp_path, mode, *ids[0].tolist())

    model = load_transformers(tmp_path / "gpt2")
    whole = model(ids[:, :-1]).logits.detach().numpy()
    keep = torch.tensor([1.0, 0, 1, 1]).repeat_interleave(8)
    model.transformer.h[1].attn.c_proj.register_forward_pre_hook(lambda _, inputs: inputs[0] * keep)
    logits = model(ids[:, :-1]).logits
    torch.nn.functional.cross_entropy(logits[0], ids[0, 1:]).backward()

    ours = np.load(tmp_path / "logits.npy")
    assert error(ours, logits.detach().numpy()) <= 1e-5 < 1e-2 < error(ours, whole)
    files = list(tmp_path.glob("*.*.npy"))
    assert len(files) == len(list(model.parameters()))
    for file in files:
        layer, kind = file.stem.rsplit(".", 1)
        theirs = model.transformer.get_parameter(f"{NAMES[layer]}.{kind}").grad
        theirs = theirs.T if theirs.ndim == 2 and "blocks" in layer else theirs
        assert np.linalg.norm(np.load(file) - theirs.numpy()) <= 1e-4 * theirs.norm(), file.stem
