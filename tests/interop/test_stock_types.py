"""Qwen's windows and experts as transformers saves them, and BERT embedders in llama.cpp."""

import json
from pathlib import Path

import numpy as np
import pytest
import tapeformer
import transformers
from conftest import MIXED_TEXT, run
from package import own_folders  # noqa: F401
from readers import EXACT, error, llama_ids, load_transformers, transformers_logits
from test_import import SIZES, save_random
from tokenizers.implementations import BertWordPieceTokenizer

QWEN = SIZES | {"vocab_size": 50, "num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 64}
WINDOW = {"use_sliding_window": True, "sliding_window": 3}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12, "norm_topk_prob": True}
IDS = list(range(5, 25))


def save_qwen(kind, settings, **afterwards):
    config = transformers.AutoConfig.for_model(kind, **QWEN | settings)
    save_random(transformers.AutoModelForCausalLM, config, "base")
    file = Path("base/config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | afterwards))


@pytest.mark.parametrize(
    ("kind", "settings", "afterwards"),
    [
        ("qwen3", WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}, {}),
        ("qwen2", WINDOW | {"max_window_layers": 1}, {"layer_types": None}),
        ("qwen3_moe", EXPERTS, {}),
        ("qwen3_moe", EXPERTS | WINDOW | {"num_experts_per_tok": 1, "norm_topk_prob": False}, {}),
    ],
)
def test_a_qwen_comes_in_and_goes_out_again(kind, settings, afterwards):
    save_qwen(kind, settings, **afterwards)
    theirs = transformers_logits(load_transformers("base"), IDS)
    assert error(tapeformer.load("base", quiet=True).logits(IDS)[0], theirs) < 1e-4
    again = load_transformers(tapeformer.export("base", "hf", "again", quiet=True))
    assert again.config.model_type == kind
    assert error(transformers_logits(again, IDS), theirs) < 1e-4


@pytest.mark.parametrize("change", [{"norm_topk_prob": False}, {"mlp_only_layers": [0]}, {"decoder_sparse_step": 2}])
def test_experts_that_route_otherwise_are_refused(change):
    save_qwen("qwen3_moe", EXPERTS, **change)
    with pytest.raises(tapeformer.InputError, match=next(iter(change))):
        tapeformer.load("base", quiet=True)


def test_llama_cpp_runs_a_model_with_no_tokenizer_from_ids():
    save_qwen("qwen3_moe", EXPERTS)
    file = tapeformer.export("base", "gguf", "m.gguf", quiet=True)
    written = run("llama-simple", "-m", file, "-n", 5, "<5><6><7>")
    ours = tapeformer.load("base", quiet=True).generate([5, 6, 7], 5, temperature=0)
    assert written.strip() == "".join(f"<{token}>" for token in [5, 6, 7, *ours])


def save_bert(text_file, lowercase=True):
    tokenizer = BertWordPieceTokenizer(lowercase=lowercase)
    tokenizer.train(str(text_file), vocab_size=400, show_progress=False)
    tokenizer = BertWordPieceTokenizer(tokenizer.get_vocab(), lowercase=lowercase)
    config = transformers.BertConfig(**SIZES, vocab_size=tokenizer.get_vocab_size(), max_position_embeddings=130)
    save_random(transformers.AutoModel, config, "base")
    tokenizer.save("base/tokenizer.json")
    return tokenizer


@pytest.mark.parametrize(("pooling", "dtype", "allowed"), [("mean", "f32", 5e-3), ("first", "q8_0", 0.1)])
def test_llama_cpp_gives_an_embedders_vectors(pooling, dtype, allowed, text_file, tmp_path):
    tokenizer = save_bert(text_file)
    Path("pairs.csv").write_text("anchor,positive\n" + "".join(f"the {n},a {n}\n" for n in range(40)))
    settings = {"init_from": "base", "model.pooling": pooling, "train.steps": 1, "train.batch_size": 4}
    model = tapeformer.train("tasks/embed", settings, "run", data="pairs.csv", quiet=True).model
    file = tapeformer.export(model, "gguf", "m.gguf", dtype=dtype, quiet=True)
    text = MIXED_TEXT[:70].replace("\n", " ") + "Élan, 你好"
    assert llama_ids(file, tmp_path, text) == tokenizer.encode(text).ids
    options = ["--embedding", "--embd-normalize", 2 if model.config["model.normalize"] else -1, *EXACT]
    run("llama-debug", "-m", file, "-p", text, "--save-logits", "--logits-output-dir", tmp_path, *options)
    assert error(model.embed([text])[0], np.fromfile("llamacpp-m-embeddings.bin", np.float32)) < allowed
    run("llama-embedding", "-m", file, "-p", "a " * 600, "-t", 1)  # past the context, where it must not abort


def test_a_bert_that_keeps_capitals_is_refused_as_gguf(text_file):
    save_bert(text_file, lowercase=False)
    assert "capitals" in tapeformer.info("base", quiet=True)["export_obstacles"]["gguf"]
    with pytest.raises(tapeformer.InputError, match="capitals"):
        tapeformer.export("base", "gguf", "m.gguf", quiet=True)
