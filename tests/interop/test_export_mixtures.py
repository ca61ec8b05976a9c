"""Every mixture of the model's options runs in transformers and in ONNX Runtime. -s prints the errors."""

import contextlib
import functools
import random
import runpy

import pytest
import tapeformer
from conftest import ROOT
from exported import Comparison, shaken
from package import own_folders  # noqa: F401
from test_python_blocks import LATENT_ATTENTION

SEEDS = range(30)
FAMILIES = ["decoder", "encoder_decoder", "decoder", "prefix", "decoder", "encoder"]
# For each option, its values. A default comes several times where the others would rule much else out.
CHOICES = {
    "layers": [1, 2, 3, 4],
    "encoder_layers": [None, 1],
    "encoder_positions": [None, None, "sinusoidal"],
    "heads": [1, 2, 4],
    "kv_heads": [None, 1, 2],
    "head_size": [None, 6, 9],
    "width": [12, 20],
    "ffn_width": [None, 19, 19, 0],
    "context": [19, 35],
    "norm_placement": ["pre", "post", "deepnorm", "sandwich", "output", "none", "scaled", "mix", "hybrid", "keel"],
    "norm": ["layernorm", "rmsnorm", "dyt"],
    "norm_eps": [1e-5, 1e-2],
    "final_norm": [None, True, False],
    "residual": ["add", "add", "add", "none", "mhc", "attention", "hc"],
    "first_norm": [True, False],
    "parallel_residual": [False, True],
    "layer_scale": [None, 0.5],
    "residual_streams": [2, 3],
    "residual_block_size": [None, 2],
    "experts": [1, 1, 3],
    "active_experts": [None, 1],
    "shared_experts": [0, 1],
    "activation": ["relu", "gelu", "gelu_tanh", "relu2", "swiglu", "geglu", "geglu_exact"],
    "positions": ["learned", "sinusoidal", "rope", "rope", "relative", "none"],
    "relative_bias": [False, False, True],
    "span_positions": [False, True],
    "window": [[0], [3, 0], [5]],
    "rope_base": [[10000], [50, 900]],
    "rope_scaling": [[], [8, 1, 4, 16]],
    "rope_fraction": [1, 0.7],
    "qk_norm": ["none", "head", "full"],
    "attention_scale": [None, 0.7],
    "attention_gate": ["none", "head", "element"],
    "attention_cap": [0, 2],
    "logit_cap": [0, 3],
    "embedding_scale": [1, 2],
    "embedding_norm": [True, False],
    "token_types": [0, 2],
    "tie_embeddings": [True, False],
    "head_transform": [None, True],
    "head_bias": [None, True],
    "bias": [True, False],
    "qkv_bias": [True, False],
    "base_width": [None, 6],
    "base_layers": [None, 1],
    "block": ["standard", "standard", "speedrun"],
}


@functools.cache
def mixture(seed):
    """Each option goes through its values in a shuffled order. One that the others rule out is left out."""
    keys = {"family": FAMILIES[seed % len(FAMILIES)], "vocab_size": 23, "width": 12, "layers": 1, "heads": 2}
    drawn = []
    for key, values in CHOICES.items():
        turn, place = divmod(seed, len(values))
        drawn.append((key, random.Random(f"{key} {turn}").sample(values, len(values))[place]))
    random.Random(seed).shuffle(drawn)
    drawn.sort(key=lambda entry: entry[0] != ["residual", "norm_placement"][seed % 2])
    drawn.sort(key=lambda entry: entry[0] in ("first_norm", "parallel_residual"))  # they rule out most placements
    for key, value in drawn * 2:
        with contextlib.suppress(tapeformer.InputError):
            if keys.get(key, ...) != value:
                tapeformer.Model({"model": keys | {key: value}, "train.threads": 1})
                keys[key] = value
    return keys


def test_the_mixtures_hold_every_option_and_every_value():
    mixtures = [mixture(seed) for seed in SEEDS]
    missing = [(key, value) for key in CHOICES for value in CHOICES[key] if all(m.get(key) != value for m in mixtures)]
    assert not missing
    # These change only the first weights or the training, or have tests of their own.
    others = "family vocab_size init zero_init_outputs induction_init dropout encoder_context mel_bins"
    others += " labels pooling pooler normalize"
    keys = {key[6:] for key in tapeformer.Model({"model.vocab_size": 2}).config if key.startswith("model.")}
    assert keys == CHOICES.keys() | set(others.split())


@pytest.mark.parametrize("seed", SEEDS)
def test_a_mixture_gives_our_logits_and_our_text(seed):
    keys = mixture(seed)
    print(f"\n{keys}")
    comparison = Comparison(shaken(keys, seed))
    code = comparison.check_all()
    assert code is None or comparison.texts is None or "CachedBatch" in code
    print(f"error {comparison.largest_error:.1e}, {len((code or '').splitlines())} lines")


@pytest.mark.parametrize("placement", ["pre", "post"])
def test_latent_attention_gives_our_logits_and_our_text(placement):
    exec(LATENT_ATTENTION.partition("grid =")[0].replace('"mla"', '"mixed_mla"'), {})
    keys = {"block": "mixed_mla", "positions": "rope", "norm_placement": placement, "kv_rank": 6}
    keys |= {"layers": 2, "heads": 3, "width": 24, "context": 24, "vocab_size": 23}
    assert "CachedBatch" in Comparison(shaken(keys)).check_all()


def test_a_block_that_hands_values_to_the_next_gives_our_logits_and_our_text():
    runpy.run_path(ROOT / "tests/examples/moda.py")
    keys = {"block": "moda", "positions": "rope", "layers": 3, "heads": 2, "width": 16, "context": 16, "vocab_size": 23}
    assert "CachedBatch" in Comparison(shaken(keys)).check_all()
