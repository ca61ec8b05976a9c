"""`export --kv-cache`: its names, the files beside it, and ONNX Runtime GenAI."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tapeformer
from conftest import ROOT, run
from conftest import tapeformer as program
from exported import session_for, shaken
from package import own_folders, train  # noqa: F401

SMALL = {"layers": 2, "heads": 4, "kv_heads": 2, "width": 24, "context": 16, "vocab_size": 23}
BPE = {"data": {"tokenizer": "bpe", "vocab_size": 300}}


def export(model, out, kv_cache=True):
    return tapeformer.export(model, "onnx", out, kv_cache=kv_cache, quiet=True)


def ports(file):
    session = session_for(file)
    return [{port.name: port.shape for port in side} for side in (session.get_inputs(), session.get_outputs())]


def for_each_layer(when, shape, stack=""):
    return {f"{when}.{layer}.{stack}{part}": shape for layer in (0, 1) for part in ("key", "value")}


def test_a_decoder_has_the_usual_names():
    inputs, outputs = ports(export(shaken(SMALL), "m.onnx"))
    assert inputs == {
        "input_ids": ["batch", "length"],
        "attention_mask": ["batch", "total_length"],
        "position_ids": ["batch", "length"],
        **for_each_layer("past_key_values", ["batch", 2, "past_length", 6]),
    }
    assert list(outputs) == ["logits", *for_each_layer("present", None)]


def test_an_encoder_decoder_has_the_usual_names():
    inputs, outputs = ports(export(shaken(SMALL | {"family": "encoder_decoder"}), "m.onnx"))
    assert inputs == {
        "input_ids": ["batch", "length"],
        "encoder_attention_mask": ["batch", "encoder_length"],
        **for_each_layer("past_key_values", ["batch", 2, "past_length", 6], "decoder."),
        **for_each_layer("past_key_values", ["batch", 2, "encoder_length", 6], "encoder."),
    }
    assert list(outputs) == ["logits", *for_each_layer("present", None, "decoder.")]
    inputs, outputs = ports("m.encoder.onnx")
    assert list(inputs) == ["input_ids", "attention_mask"]
    assert list(outputs) == ["last_hidden_state", *for_each_layer("present", None, "encoder.")]


def test_a_cache_is_refused_where_it_means_nothing():
    with pytest.raises(tapeformer.InputError, match="for a model that writes text"):
        export(shaken(SMALL | {"family": "encoder"}), "m.onnx")
    with pytest.raises(tapeformer.InputError, match="is for --format onnx"):
        tapeformer.export(shaken(SMALL), "hf", "hf", kv_cache=True)
    assert not list(Path().iterdir())


def test_the_files_for_genai_replace_only_their_own(text_file):
    folder = train(text_file, BPE, "run").folder
    files = lambda: {file.name: file.read_bytes() for file in Path("out").iterdir()}  # noqa: E731
    for _ in range(2):
        program("export", folder, "--format", "onnx", "--kv-cache", "--out", "out/a.onnx")
    first = files()
    assert first.keys() == {
        "a.onnx",
        "a.tokenizer.json",
        "genai_config.json",
        "tokenizer.json",
        "tokenizer_config.json",
    }
    export(shaken(SMALL), "out/b.onnx")
    assert files() == first | {"b.onnx": files()["b.onnx"]}
    export(folder, "out/a.onnx", kv_cache=False)
    assert files().keys() == {"a.onnx", "a.tokenizer.json", "b.onnx"}
    Path("out/tokenizer.json").write_text("mine")
    export(folder, "out/a.onnx")
    assert files()["tokenizer.json"] == b"mine" and "genai_config.json" not in files()


IN_GENAI = """
import json, sys
import onnxruntime_genai as genai

folder, prompts, rows = sys.argv[1], *map(json.loads, sys.argv[2:])
model = genai.Model(folder)
for prompt, ids in zip(prompts, rows):
    assert genai.Tokenizer(model).encode(prompt).tolist() == ids
longest, padding = max(map(len, rows)), json.load(open(folder + "/genai_config.json"))["model"]["pad_token_id"]
settings = genai.GeneratorParams(model)
settings.set_search_options(max_length=longest + 16, do_sample=False, batch_size=len(rows))
generator = genai.Generator(model, settings)
generator.append_tokens([row + [padding] * (longest - len(row)) for row in rows])
while not generator.is_done():
    generator.generate_next_token()
print([generator.get_sequence(row).tolist()[longest:] for row in range(len(rows))])
"""


def expect_our_text_in_genai(python, model, prompts, reads_text=True):
    export(model, "out/model.onnx")
    assert Path("out/tokenizer.json").exists() == reads_text
    for batch in (prompts[:1], prompts):
        rows = [model.encode(prompt) for prompt in batch]
        written = json.loads(run(python, "-c", IN_GENAI, "out", json.dumps(batch * reads_text), json.dumps(rows)))
        assert written == model.generate(rows, 16, temperature=0)


@pytest.fixture(scope="module")
def genai_python():
    """It brings an ONNX Runtime of its own, so it has its own environment."""
    folder = ROOT / ".cache/genai"
    python = folder / "bin/python"
    if not python.exists() or subprocess.run([python, "-c", "import onnxruntime_genai"]).returncode != 0:
        run(sys.executable, "-m", "venv", "--clear", folder)
        run(python, "-m", "pip", "install", "onnxruntime-genai")
    return python


@pytest.mark.large
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"data.tokenizer": "byte", "model": {"positions": "relative", "norm_placement": "post", "experts": 3}},
        BPE | {"model": {"positions": "rope", "kv_heads": 1, "window": [4, 0], "residual": "mhc"}},
        BPE | {"model": {"block": "speedrun", "positions": "rope"}},
    ],
)
def test_genai_writes_our_greedy_text(genai_python, text_file, settings):
    model, random = train(text_file, settings).model, np.random.default_rng(0)
    model.assign({name: x + 0.2 * random.normal(size=x.shape) for name, x in model.parameters().items()})
    expect_our_text_in_genai(genai_python, model, ["they'll pay", "won"], reads_text=bool(settings))


@pytest.mark.large
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_genai_writes_a_published_models_greedy_text(genai_python, name):
    model = tapeformer.load("hf:" + name, quiet=True)
    expect_our_text_in_genai(genai_python, model, ["The capital of France is a city that", "Once upon a"])
