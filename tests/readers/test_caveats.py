"""export_caveats must foretell what mlx-lm and CTranslate2 do with an hf export: with none, they give our results."""

import contextlib
import io
import json
import random
import traceback
from pathlib import Path

import numpy as np
import pytest
import tapeformer
from trials import TRIALS, Subject

SMALL = {"layers": 3, "heads": 2, "width": 64, "context": 32}
GATED = {
    "activation": ["swiglu", "geglu"],
    "head_size": [16, 64],
    "kv_heads": [1],
    "ffn_width": [40],
    "tie_embeddings": [True, False],
    "norm_eps": [1e-5, 1e-2],
    "rope_base": [300],
    "attention_scale": [0.4],
}
PLAIN = {
    "activation": ["relu", "gelu", "relu2"],
    "ffn_width": [96],
    "tie_embeddings": [False],
    "bias": [False],
    "data.vocab_size": [301],
    "data.tokenizer": ["char", "byte", "word"],
}
CHAR = {"data.tokenizer": ["char"]}
QWEN3 = {"qk_norm": "head"}
# For each type: a shipped config, the settings that make it that type, and others that leave it so.
TYPES = {
    "gpt2": ("quickstart", {}, PLAIN | {"norm_eps": [1e-6, 1e-2, 0.5], "layer_scale": [0.5]}),
    "opt": ("quickstart", {"norm_placement": "post"}, PLAIN),
    "openai-gpt": ("quickstart", {"norm_placement": "post", "norm_eps": 1e-3}, {}),
    "llama": ("llama-tiny", {}, GATED | CHAR | {"bias": [True], "rope_scaling": [[4, 1, 4, 8]]}),
    "qwen2": ("llama-tiny", {"qkv_bias": True}, GATED | {"window": [[4, 0]]}),
    "qwen3": ("llama-tiny", QWEN3, GATED | CHAR | {"window": [[4, 0]]}),
    "qwen3_moe": ("llama-tiny", QWEN3 | {"experts": 3}, GATED | {"window": [4], "active_experts": [1]}),
    "olmo2": ("olmo-tiny", {}, GATED),
    "gpt_neox": (
        "quickstart",
        {"positions": "rope", "rope_fraction": 0.5, "parallel_residual": True, "tie_embeddings": False},
        {"activation": ["relu", "gelu"], "ffn_width": [96], "tie_embeddings": [True], "parallel_residual": [False]}
        | {"rope_base": [300], "norm_eps": [1e-2], "data.tokenizer": ["char"]},
    ),
    "gemma3_text": (
        "gemma-tiny",
        {"window": [4, 4, 0], "rope_base": 500},
        GATED | CHAR | {"window": [0, 4, [4, 0], [0, 4, 4]], "width": [72]},
    ),
    "t5": (
        "t5",
        {},
        {
            "activation": ["gelu", "relu2", "swiglu", "geglu"],
            "head_size": [16, 64],
            "norm_eps": [1e-2, 0.5],
            "tie_embeddings": [False],
            "encoder_layers": [1],
        },
    ),
    "pegasus": ("translate", {"context": 128}, {"activation": ["gelu_tanh", "relu2"], "embedding_scale": [1]}),
    "marian": ("translate", {"context": 128, "norm_placement": "post"}, {}),
    "bart": (
        "translate",
        {"context": 128, "norm_placement": "post", "positions": "learned", "embedding_norm": True},
        {"embedding_scale": [1]},
    ),
}


def cases():
    """Each type as it is, with each change alone, and with some mixtures of them."""
    choose = random.Random(1)
    for name, (_, _, options) in TYPES.items():
        changes = [{}, *({key: value} for key, values in options.items() for value in values)]
        for _ in range(len(options) // 3):
            changes.append({key: choose.choice(options[key]) for key in choose.sample(list(options), 3)})
        for change in changes:
            yield pytest.param(name, change, id=" ".join([name, *(f"{key}={value}" for key, value in change.items())]))


def shaken_subject(config, keys, folder, book):
    """Its weights are far from their init, so that a mistake would show."""
    settings = {"train.steps": 1, "train.batch_size": 2, "train.eval_windows": 2, "train.sample_tokens": 0}
    settings |= {"train.threads": 1, "data.path": [book, book] if config == "translate" else book}
    settings |= {key if "." in key else f"model.{key}": value for key, value in keys.items()}
    if settings.setdefault("data.tokenizer", "bpe") == "bpe":
        settings.setdefault("data.vocab_size", 368)
    tapeformer.train(config, settings, folder / "run", quiet=True)
    subject, noise = Subject(folder, "the cat sleeps under the tree, and ran 42 miles; so"), np.random.default_rng(0)
    spread = lambda x: 0.15 if x.ndim == 1 else 1 / np.sqrt(x.shape[-1])  # noqa: E731
    weights = subject.model.parameters()
    subject.model.assign({key: x + spread(x) * noise.normal(size=x.shape) for key, x in weights.items()})
    return subject


@pytest.fixture(scope="module")
def qwen2_tokenizer(tmp_path_factory, book):
    """With any other, a model with qkv_bias is exported as a llama."""
    subject = shaken_subject("llama-tiny", SMALL | {"data.bpe_pattern": "qwen2"}, tmp_path_factory.mktemp("qwen"), book)
    file = Path(subject.export("hf"), "tokenizer.json")
    file.write_text(json.dumps(json.loads(file.read_text(encoding="utf-8")) | {"normalizer": {"type": "NFC"}}))
    return file


def foretold(caveats, reader):
    meanings = {"cannot run": ["No"], "would give wrong": ["Wrong"], "would fail or give wrong": ["No", "Wrong"]}
    return next((meaning for words, meaning in meanings.items() if f"{reader} {words}" in caveats), ["Yes"])


@pytest.mark.parametrize(("name", "change"), list(cases()))
def test_the_caveats_say_what_each_reader_does(name, change, tmp_path, book, qwen2_tokenizer):
    config, keys, _ = TYPES[name]
    if name == "qwen2":
        keys = keys | {"data.tokenizer": qwen2_tokenizer}
    subject = shaken_subject(config, SMALL | keys | change, tmp_path, book)
    caveats = tapeformer.info(tmp_path / "run", quiet=True)["export_caveats"].get("hf", "")
    with contextlib.redirect_stderr(io.StringIO()) as said:
        tapeformer.export(subject.model, "hf", tmp_path / "model.hf")
    assert said.getvalue().split("as the model type ")[1].splitlines()[0] == (
        f"{name}. Beware that {caveats}" if caveats else name
    )
    for reader in ["mlx-lm", "CTranslate2"] if subject.family == "decoder" else ["CTranslate2"]:
        try:
            found = TRIALS[reader](subject, None, logits_only=True)
        except Exception:
            traceback.print_exc()
            found = "No"
        assert found in foretold(caveats, reader), reader
