"""The folder that holds a model of no stock type: its code, its heads, and the way back."""

import ast
import functools
import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import tapeformer
import torch
import transformers
from conftest import run
from exported import Comparison, padded, shaken
from package import own_folders, train  # noqa: F401
from readers import error, load_transformers
from small_models import sentences, write_rows
from tapeformer import nn, ops
from test_python_blocks import CACHED, mixer

SMALL = {"layers": 2, "heads": 2, "width": 16, "context": 16, "vocab_size": 23}
NO_STOCK_TYPE = {"norm_placement": "post", "positions": "rope"}
FILE = "modeling_tapeformer.py"


def export(model, out="hf", **options):
    return tapeformer.export(model, "hf", out, quiet=True, **options)


def load(auto, folder, **options):
    model, info = getattr(transformers, auto).from_pretrained(
        folder, trust_remote_code=True, output_loading_info=True, **options
    )
    assert not any(info.values()), info
    return model


def test_a_stock_type_is_preferred_and_the_export_says_which_it_wrote(capsys):
    tapeformer.export(shaken(SMALL | NO_STOCK_TYPE), "hf", "hf")
    assert "trust_remote_code=True" in capsys.readouterr().err
    tapeformer.export(shaken(SMALL), "hf", "hf")
    assert "as the model type gpt2" in capsys.readouterr().err
    assert not Path("hf", FILE).exists()


def test_more_layers_and_experts_make_the_file_no_longer():
    keys = SMALL | {"positions": "rope", "rope_base": [100, 900], "window": [4, 0], "residual": "mhc"}
    few, many = (
        (export(shaken(keys | {"layers": layers, "experts": experts})) / FILE).read_text()
        for layers, experts in ((5, 3), (13, 11))
    )
    classes = lambda code: [node.name for node in ast.parse(code).body if isinstance(node, ast.ClassDef)]  # noqa: E731
    assert classes(few) == classes(many)
    assert {"Attention", "Expert", "FeedForward", "Block", "Decoder"} <= set(classes(many))
    assert len(many.splitlines()) <= len(few.splitlines()) + 16  # a line for each block's settings
    assert "Not a Block, as its layers or steps differ. First used for decoder.blocks.1." in many
    assert "gates, res = self.attention(" in many
    run("ruff", "check", "--isolated", "--select", "E,F", "--line-length", 120, Path("hf", FILE))


HOSTILE = 'x"); open("ran", "w") #\n\'\'\'"""\\{0}\1\4é'


def test_a_users_names_never_become_code():
    names = [HOSTILE, "forward", "class", "training", "_own", "7", "torch", "batch", "constant_0", "Linear", "{}"]

    class Pair(nn.Module):
        def __init__(self):
            self.first, self.second = nn.Linear(16, 16), nn.Linear(16, 16)

        def forward(self, x):
            return self.second(ops.tanh(self.first(x)))

    @tapeformer.block("named", keys={"remark": "none"}, cache=True)
    class Named(nn.Module):
        def __init__(self, config):
            self.remark = config.remark
            self.pairs = {name: Pair() for name in names}
            self.layers = {name: nn.Linear(16, 16) for name in names}
            self.gains = {name: nn.Parameter(16, value=0.1) for name in names}

        def forward(self, x):
            for name in names:
                y = self.layers[name](x)
                x = x + self.gains[name] * ops.tanh(y) * ops.sigmoid(y) + self.pairs[name](x) / 8
            return x

    model = shaken(SMALL | {"block": "named", "remark": HOSTILE})
    code = Comparison(model).check_transformers()
    assert code.isascii() and "open(" not in code and "remark" not in code
    assert tapeformer.load("hf", quiet=True).config["model.remark"] == HOSTILE
    labelled = shaken(SMALL | NO_STOCK_TYPE | {"labels": [HOSTILE, "no"], "pooling": "last"})
    assert "open(" not in (export(labelled) / FILE).read_text()
    assert load("AutoModelForSequenceClassification", "hf").config.id2label == {0: HOSTILE, 1: "no"}
    assert not Path("ran").exists()


@pytest.mark.parametrize(("kind", "cache"), [*((kind, True) for kind in CACHED), ("mean", False)])
def test_a_block_of_ones_own_generates_with_a_cache_or_else_without(kind, cache):
    comparison = Comparison(shaken(SMALL | {"block": mixer(CACHED[kind], cache=cache), "tie_embeddings": False}))
    comparison.check_onnx()
    has_cache = cache and kind not in ("count", "extra key")  # which padding would change
    assert ("CachedBatch" in comparison.check_transformers()) == has_cache
    if has_cache:
        return comparison.check_cached_onnx()
    with pytest.raises(tapeformer.InputError, match="--kv-cache: .*the block mixer"):
        comparison.check_cached_onnx()


@pytest.mark.parametrize("family", ["prefix", "encoder_decoder"])
def test_the_other_families_generate_without_a_cache_too(family):
    block = mixer(lambda _, x: nn.attention_mask() @ x / 8)
    comparison = Comparison(shaken(SMALL | {"block": block, "family": family, "tie_embeddings": False}))
    assert "CachedBatch" not in comparison.check_transformers()


@pytest.mark.parametrize("family", ["decoder", "encoder_decoder"])
def test_beams_are_the_same_with_the_cache(family):
    keys = SMALL | {"family": family, "block": "speedrun", "tie_embeddings": False}
    loaded = load_transformers(export(shaken(keys)))
    ids, mask = map(torch.tensor, padded([[3, 4, 5, 6], [7]], "left"))
    search = lambda cache: loaded.generate(ids, attention_mask=mask, num_beams=3, max_new_tokens=7, use_cache=cache)  # noqa: E731
    assert search(True).tolist() == search(False).tolist()
    if family == "decoder":
        with pytest.raises(ValueError, match="pad on the left"):
            loaded.generate(ids, attention_mask=mask.flip(1), max_new_tokens=2)


@pytest.mark.parametrize("family", ["decoder", "prefix", "encoder_decoder", "encoder"])
def test_what_the_file_cannot_do_is_refused_by_name(family):
    model = shaken(SMALL | {"family": family, "logit_cap": 30, "tie_embeddings": family != "prefix"})
    loaded, ids = load_transformers(export(model)), torch.tensor([[3, 4, 5]])
    labels = {"labels": ids} if family == "encoder_decoder" else {}
    forward = functools.partial(loaded, **labels)
    for call in [forward] if family == "encoder" else [forward, loaded.generate]:
        for option in ("output_hidden_states", "output_attentions"):
            with pytest.raises(NotImplementedError, match=option):
                call(input_ids=ids, return_dict_in_generate=True, **{option: True})
        with pytest.raises(NotImplementedError, match="inputs_embeds"):
            call(inputs_embeds=torch.zeros(1, 3, 16), max_new_tokens=1)
    with pytest.raises(ValueError, match="positions for only 16 tokens"):
        forward(ids.repeat(1, 6))
    if family != "encoder":
        assert loaded.generate(ids, min_length=17, max_length=17).shape == (1, 17)
        with pytest.raises(ValueError, match="positions for only 16 tokens"):
            loaded.generate(ids, min_length=18, max_length=18)
        with pytest.raises(NotImplementedError, match="not a StaticCache"):
            loaded.generate(ids, max_new_tokens=2, cache_implementation="static")
    assert loaded.resize_token_embeddings(23) is loaded.get_input_embeddings()
    with pytest.raises(NotImplementedError, match="fixed at 23 tokens"):
        loaded.resize_token_embeddings(24)


@pytest.mark.parametrize("keys", [{}, {"tie_embeddings": False}, {"head_bias": True}])
def test_the_output_embeddings_turn_the_last_states_into_our_logits(keys):
    model, states = shaken(SMALL | NO_STOCK_TYPE | keys), []
    loaded = load_transformers(export(model))
    loaded.model.decoder.register_forward_hook(lambda module, inputs, output: states.append(output))
    loaded(torch.tensor([[3, 4, 5]]))
    assert error(model.logits([3, 4, 5]), loaded.get_output_embeddings()(states[0]).detach().numpy()) < 1e-4


def test_narrow_weights_leave_the_hash_of_bigrams_exact():
    model = shaken(SMALL | {"block": "speedrun", "vocab_size": 700})
    ids = np.random.default_rng(0).integers(300, 700, (2, 16))
    loaded = load("AutoModelForCausalLM", export(model, dtype="bf16"), dtype=torch.bfloat16)
    assert loaded.dtype == torch.bfloat16
    expected = model.logits(ids)
    assert error(expected, loaded(torch.tensor(ids)).logits.detach().numpy()) < 0.03 * np.abs(expected).max()


def test_a_folder_that_transformers_trained_and_saved_comes_back(text_file):
    settings = {"model": NO_STOCK_TYPE | {"experts": 2}, "data": {"tokenizer": "bpe", "vocab_size": 300}}
    folder = export(train(text_file, settings).folder)
    loaded = load_transformers(folder).train()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
    batch = tokenizer(["they'll pay the tea", "won't"], padding=True, return_tensors="pt")
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    optimizer, losses = torch.optim.Adam(loaded.parameters(), 1e-2), []
    for _ in range(10):
        optimizer.zero_grad()
        loss = loaded(**batch, labels=labels).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 2
    loaded.save_pretrained("saved")
    tokenizer.save_pretrained("saved")

    write = transformers.pipeline("text-generation", "saved", device="cpu", trust_remote_code=True)
    theirs = write("they'll", do_sample=False, max_new_tokens=5, return_full_text=False)[0]["generated_text"]
    assert tapeformer.load("saved", quiet=True).generate("they'll", 5, temperature=0) == theirs
    tuned = tapeformer.train({"init_from": "saved", "train.steps": 1}, data=text_file, quiet=True)
    assert load_transformers(export(tuned.folder, "tuned")).config.tapeformer_model["experts"] == 2

    with open(f"saved/{FILE}", "a") as file:
        file.write("open('ran', 'w')\n")
    with pytest.raises(tapeformer.InputError, match=f"has changed .* init_ignore={FILE}"):
        tapeformer.load("saved", quiet=True)
    assert tapeformer.load("saved", {"init_ignore": FILE}, quiet=True).evaluate(text_file)["loss"] > 0
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [({"layers": 3}, "lacks the tensor"), ({"a: b": 1}, "not a setting"), ({"block": "gone"}, "no block of that name")],
)
def test_a_config_that_does_not_describe_the_weights_is_refused(damage, cause):
    file = export(shaken(SMALL | NO_STOCK_TYPE)) / "config.json"
    config = json.loads(file.read_text())
    config["tapeformer_model"] |= damage
    file.write_text(json.dumps(config))
    with pytest.raises(tapeformer.InputError, match=cause):
        tapeformer.load("hf", quiet=True)


@pytest.mark.parametrize(
    ("auto", "keys"),
    [
        ("AutoModelForSequenceClassification", {"family": "encoder", "pooling": "first", "token_types": 2}),
        ("AutoModelForSequenceClassification", {"family": "encoder", "pooling": "mean"}),
        ("AutoModelForSequenceClassification", {"pooling": "last"}),
        ("AutoModelForTokenClassification", {"family": "encoder"}),
    ],
)
def test_a_head_of_labels_gives_our_logits(auto, keys):
    model, rows = shaken(SMALL | NO_STOCK_TYPE | keys | {"labels": ["a", "b", "c"]}), [[3, 4, 5, 6, 7], [8, 9]]
    loaded = load(auto, export(model))
    for side in ("left", "right"):
        ids, mask = map(torch.tensor, padded(rows, side))
        labels = torch.tensor([0, 2]) if "pooling" in keys else mask
        output = loaded(ids, attention_mask=mask, labels=labels)
        assert output.loss.requires_grad
        for row, logits, is_token in zip(rows, output.logits.detach(), mask, strict=True):
            assert error(model.logits(row)[0], (logits if "pooling" in keys else logits[is_token > 0]).numpy()) < 1e-4


def test_an_embedder_runs_in_sentence_transformers():
    from sentence_transformers import SentenceTransformer

    texts = sentences(24)
    rows = write_rows("pairs.jsonl", [{"query": text, "positive": text[::-1]} for text in texts])
    settings = {"model": NO_STOCK_TYPE | {"family": "encoder", "context": 64}, "objective.kind": "contrastive"}
    model = train(rows, settings | {"data": {"tokenizer": "bpe", "vocab_size": 280, "validation_fraction": 0.25}}).model
    theirs = SentenceTransformer(str(export(model)), device="cpu", trust_remote_code=True).encode(texts[:4])
    assert error(model.embed(texts[:4]), theirs) < 1e-4
    assert error(tapeformer.load("hf", quiet=True).embed(texts[:4]), theirs) < 1e-4


def test_a_model_of_speech_gives_our_logits():
    import soundfile
    from test_speech import RATE, features_of, save_whisper, tones

    _, extractor, prefix = save_whisper()
    keys = {key[6:]: value for key, value in tapeformer.load("base", quiet=True).config.items() if key[:6] == "model."}
    model, clip = shaken(keys | {"norm_placement": "sandwich"}), tones(["cat", "dog"])
    soundfile.write("clip.wav", clip, RATE, "FLOAT")
    loaded, features = load("AutoModelForSpeechSeq2Seq", export(model)), features_of(extractor, clip)
    start = torch.tensor([prefix])
    theirs = loaded(features, decoder_input_ids=start).logits.detach().numpy()
    assert error(model.logits("clip.wav", decoder_ids=prefix), theirs) < 1e-3
    written = loaded.generate(features, decoder_input_ids=start, decoder_start_token_id=prefix[0], max_new_tokens=3)
    assert model.logits("clip.wav", decoder_ids=written[0, :-1].tolist())[0, -1].argmax() == written[0, -1]


def test_glm_fills_a_blank_as_we_do(text_file):
    settings = {"model": {"family": "prefix", "span_positions": True, "tie_embeddings": False}}
    model, random = train(text_file, settings).model, np.random.default_rng(0)
    model.assign({name: x + 0.3 * random.normal(size=x.shape) for name, x in model.parameters().items()})
    head = model.parameters()["head.weight"]
    model.assign({"head.weight": head * (np.arange(len(head)) < len(head) - 3)[:, None]})  # no special token is chosen
    tokenizer = transformers.AutoTokenizer.from_pretrained(export(model), trust_remote_code=True)
    ids, loaded = tokenizer("the [MASK] tea<sop>", return_tensors="pt").input_ids, load_transformers("hf")
    for use_cache in (True, False):
        written = loaded.generate(ids, blank=4, max_new_tokens=6, use_cache=use_cache)[0, ids.shape[1] :]
        assert model.fill("the [MASK] tea")[0][0][0].startswith(tokenizer.decode(written))


@pytest.mark.large
@pytest.mark.parametrize("version", ["4.51.3", "4.57.1"])
def test_the_file_works_in_older_versions_of_transformers(version):
    """`./run interop` installs them beside the current one."""
    script = f"""
import transformers
from exported import Comparison, shaken
assert transformers.__version__ == "{version}"
for family in ("decoder", "prefix", "encoder_decoder"):
    keys = {SMALL} | dict(family=family, block="speedrun", positions="relative", tie_embeddings=False)
    Comparison(shaken(keys), family).check_transformers()
"""
    paths = [Path(sys.prefix) / f"transformers-{version}", Path(__file__).parent, os.environ["PYTHONPATH"]]
    run("env", "PYTHONPATH=" + os.pathsep.join(map(str, paths)), sys.executable, "-c", script)
