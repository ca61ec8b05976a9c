"""Every export, in the tool that it is for, on weights far from their init. -s prints the errors."""

import json
import re
import shlex
import subprocess

import numpy as np
import onnx
import pytest
import tokenizers
import transformers
from conftest import MIXED_TEXT, ROOT, run, tapeformer
from readers import (
    EXACT,
    error,
    llama_ids,
    llama_logits,
    load_transformers,
    onnx_logits,
    our_ids,
    our_logits,
    transformers_logits,
)

SHRUNK = " model.layers=2 model.width=32 model.heads=4 model.context=64 data.vocab_size=500 "
POST, DEEP = " model.norm_placement=post ", " model.norm_placement=deepnorm "
# A config and its overrides, its stock type in Hugging Face if any, and whether llama.cpp can run it.
CASES = {
    "quickstart": ("quickstart", "gpt2", True),
    "shakespeare": ("shakespeare", "gpt2", True),
    "gpt2-small": ("models/gpt2-small" + SHRUNK, "gpt2", True),
    "gpt2 folded": (
        "quickstart model.bias=false model.attention_scale=0.5 model.embedding_scale=2 data.tokenizer=byte "
        "model.ffn_width=50",
        "gpt2",
        True,
    ),
    "gpt2 untied": ("quickstart model.tie_embeddings=false model.activation=relu2", "gpt2", False),
    "mup": ("quickstart model.base_width=16 model.base_layers=1 model.tie_embeddings=false", "gpt2", True),
    "mup tied": ("llama-tiny model.base_width=32 model.base_layers=1 model.tie_embeddings=true", "llama", True),
    "layer scales": ("quickstart model.norm_placement=scaled model.layer_scale=0.7", "gpt2", True),
    "attention alone": (
        "quickstart model.ffn_width=0 model.norm_placement=none model.tie_embeddings=false",
        None,
        False,
    ),
    "quickstart post": ("quickstart" + POST, "opt", False),
    "quickstart deepnorm": ("quickstart" + DEEP, "opt", False),
    "shakespeare post": ("shakespeare model.tie_embeddings=false" + POST, "opt", False),
    "shakespeare deepnorm": ("shakespeare model.norm_eps=1e-3" + DEEP, "openai-gpt", False),
    "llama-tiny": ("llama-tiny", "llama", True),
    "llama biases": (
        "llama-tiny model.bias=true model.head_size=16 model.tie_embeddings=true data.tokenizer=bpe",
        "llama",
        True,
    ),
    "qwen3": ("llama-tiny model.qk_norm=head model.rope_base=500 model.attention_scale=0.3", "qwen3", True),
    "qwen3 windows": ("shakespeare-best model.layers=3 model.context=64 model.window=[0,4,4]", "qwen3", False),
    "qwen3 experts": (
        "quickstart-modern model.experts=5 model.active_experts=3 model.layer_scale=2",
        "qwen3_moe",
        True,
    ),
    "qwen3 one expert": ("quickstart-modern model.experts=3 model.active_experts=1 model.window=5", "qwen3_moe", False),
    "pretrain": ("pretrain" + SHRUNK, "qwen3", True),
    "pretrain-best": ("pretrain-best model.value_embeddings=true model.bigram_rows=3" + SHRUNK, None, False),
    "gemma-tiny": ("gemma-tiny", "gemma3_text", True),
    "gemma global": ("gemma-tiny model.window=0 model.rope_base=300 model.embedding_scale=1", "gemma3_text", True),
    "gemma any order": (
        "gemma-tiny model.window=[0,9,9] model.rope_base=[300,20,20] model.layer_scale=1",
        "gemma3_text",
        True,
    ),
    "olmo-tiny": ("olmo-tiny", "olmo2", True),
    "olmo tied": ("olmo-tiny model.tie_embeddings=true model.kv_heads=2", "olmo2", True),
    "bert": ("bert data.vocab_size=500", "bert", False),
    "bert-base": ("models/bert-base" + SHRUNK, "bert", False),
    "bert deepnorm": ("bert data.tokenizer=char model.token_types=0 model.bias=false" + DEEP, "bert", False),
    "t5": ("t5 data.vocab_size=500", "t5", False),
    "t5-small": ("models/t5-small" + SHRUNK, "t5", False),
    "t5 untied": (
        "t5 data.tokenizer=char model.tie_embeddings=false model.activation=geglu model.context=200 model.width=32",
        "t5",
        False,
    ),
    "translate": ("translate data.vocab_size=500 model.context=128 seed=2", "pegasus", False),
    "transformer-base": ("models/transformer-base" + SHRUNK, "marian", False),
    "prefix": ("prefix", None, False),
    "glm": ("glm data.vocab_size=500", None, False),
    "mhc": ("quickstart model.residual=mhc", None, False),
    "attention residuals": ("olmo-tiny model.residual=attention model.residual_block_size=2", None, False),
    "experts": ("llama-tiny model.experts=4 model.shared_experts=1", None, False),
    "one of 40": ("bert data.vocab_size=500 model.experts=40 model.active_experts=1 model.ffn_width=8", None, False),
    "mixture": (
        "quickstart model.family=encoder_decoder model.positions=rope model.qk_norm=head model.window=[5,0] "
        "model.kv_heads=2 model.activation=swiglu model.token_types=2 model.head_transform=true" + DEEP,
        None,
        False,
    ),
}


class Subject:
    """A model of one case, with a sequence that fills its context."""

    def __init__(self, name, folder, text_file):
        settings, self.model_type, self.has_gguf = CASES[name]
        config, *overrides = settings.split()
        pairs = config in ("translate", "models/transformer-base")
        data = f"data.path=[{text_file},{text_file}]" if pairs else f"data.path={text_file}"
        self.name, self.folder, self.model = name, folder, folder / "model.ckpt"
        run(ROOT / "build/tests/shaken_model", self.model, ROOT / f"configs/{config}.yaml", data, *overrides)
        self.info = json.loads(tapeformer("info", self.model, "--json"))
        context = int(re.search(rb"context: (\d+)", self.model.read_bytes())[1])
        self.text = MIXED_TEXT + text_file.read_text(encoding="utf-8")[:2000]
        self.all_ids = our_ids(self.model, folder, self.text)
        self.ids = self.all_ids[:context]
        self.two_stacks = pairs or "t5" in config or "encoder_decoder" in settings
        self.decoder_ids = self.all_ids[7 : context + 4] if self.two_stacks else None
        self.logits = our_logits(self.model, folder, self.ids, self.decoder_ids)
        assert 4 <= np.abs(self.logits).max() <= 8

    def export(self, file_format, dtype="f32"):
        out = self.folder / f"{dtype}.{file_format}"
        self.printed = tapeformer("export", self.model, "--format", file_format, "--dtype", dtype, "--out", out)
        return out

    def expect_refusal(self, file_format):
        assert file_format not in self.info["export_formats"]
        command = [
            ROOT / "build/tapeformer",
            "export",
            self.model,
            "--format",
            file_format,
            "--out",
            self.folder / "no",
        ]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 2
        assert re.search(r"but (model\.\w+ is|its head) .* It can be exported as .*onnx", done.stderr)
        assert not list(self.folder.glob("no*"))

    def expect_close(self, tool, ours, theirs, tolerance):
        print(f"\n{self.name} in {tool}: {error(ours, theirs):.1e}", end="")
        assert error(ours, theirs) <= tolerance


@pytest.fixture(scope="module", params=CASES)
def subject(request, tmp_path_factory, text_file):
    return Subject(request.param, tmp_path_factory.mktemp("export"), text_file)


def test_transformers_and_import(subject):
    assert "hf" in subject.info["export_formats"]
    folder = subject.export("hf")
    model = load_transformers(folder)
    assert model.config.model_type == (subject.model_type or "tapeformer")
    subject.expect_close(
        "transformers", subject.logits, transformers_logits(model, subject.ids, subject.decoder_ids), 1e-4
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=not subject.model_type)
    assert len(tokenizer) == subject.info["vocab_size"]
    assert tokenizer(subject.text).input_ids == subject.all_ids
    assert tokenizer.decode(subject.all_ids, skip_special_tokens=True) == subject.text

    subject.expect_close(
        "import", subject.logits, our_logits(folder, subject.folder, subject.ids, subject.decoder_ids), 1e-4
    )
    assert our_ids(folder, subject.folder, subject.text) == subject.all_ids
    # As transformers itself writes it: its own spelling of the config, and in shards.
    model.save_pretrained(subject.folder / "saved", max_shard_size="100KB")
    again = our_logits(subject.folder / "saved", subject.folder, subject.ids, subject.decoder_ids)
    assert error(subject.logits, again) <= 1e-4


def test_onnx_runtime(subject):
    file = subject.export("onnx")
    onnx.checker.check_model(file, full_check=True)
    assert (
        tokenizers.Tokenizer.from_file(str(file.with_suffix(".tokenizer.json"))).encode(subject.text).ids
        == subject.all_ids
    )
    # Beside the full sequence, a short one with padding. Then that one alone.
    short, decoder_ids = subject.ids[:9], subject.decoder_ids or []
    expected = our_logits(subject.model, subject.folder, short, subject.decoder_ids, "--prefix-length", 4)
    length = len(subject.ids)
    batch = onnx_logits(
        file,
        input_ids=[subject.ids, short + [1] * (length - 9)],
        attention_mask=[[1] * length, [1] * 9 + [0] * (length - 9)],
        decoder_input_ids=[decoder_ids] * 2,
        prefix_length=[length, 4],
        position_ids=[[list(range(length)), [0] * length]] * 2,
    )
    subject.expect_close("ONNX Runtime", subject.logits, batch[0], 1e-4)
    assert error(expected, batch[1, : len(expected)]) <= 1e-4
    alone = onnx_logits(
        file,
        input_ids=[short],
        attention_mask=[[1] * 9],
        decoder_input_ids=[decoder_ids[:3]],
        prefix_length=[4],
        position_ids=[[list(range(9)), [0] * 9]],
    )
    assert error(expected[: alone.shape[1]], alone[0]) <= 1e-4


def test_llama_cpp(subject):
    if not subject.has_gguf:
        return subject.expect_refusal("gguf")
    assert "gguf" in subject.info["export_formats"]
    file = subject.export("gguf")
    assert llama_ids(file, subject.folder, subject.text) == subject.all_ids
    prompt = subject.text[:54]  # longer than gemma-tiny's window
    ours = our_logits(subject.model, subject.folder, our_ids(subject.model, subject.folder, prompt))[-1]
    theirs = llama_logits(file, subject.folder, prompt)
    subject.expect_close("llama.cpp", ours, theirs[: len(ours)], 5e-3)
    assert np.allclose(theirs[len(ours) :], ours.mean(), atol=5e-3)  # the tokens that only its readers need
    assert run(*shlex.split(subject.printed), "-t", 1, "--offline").strip()


@pytest.mark.parametrize("config", ["quickstart", "llama-tiny"])
def test_smaller_types_keep_the_perplexity(config, text_file, tmp_path):
    model = tmp_path / "run"
    settings = [f"data.path={text_file}", "train.steps=100", "train.batch_size=8", "model.layers=2"]
    tapeformer("train", ROOT / f"configs/{config}.yaml", *settings, "--out", model)
    (tmp_path / "held.txt").write_text(text_file.read_text(encoding="utf-8")[-2000:], encoding="utf-8")
    ids = our_ids(model, tmp_path, (tmp_path / "held.txt").read_text(encoding="utf-8"))
    windows = [ids[first : first + 64] for first in range(0, 1280, 64)]

    def perplexity(logits):
        logits = np.array(logits)[:, :-1]
        right = np.take_along_axis(logits, np.array(windows)[:, 1:, None], -1)[..., 0]
        return np.exp((np.log(np.exp(logits).sum(-1)) - right).mean())

    def measure(file_format, dtype):
        out = tmp_path / f"{dtype}.{file_format}"
        tapeformer("export", model, "--format", file_format, "--dtype", dtype, "--out", out)
        if file_format == "onnx":
            return perplexity(onnx_logits(out, input_ids=windows))
        if file_format == "hf":
            loaded = load_transformers(out)
            assert error(our_logits(out, tmp_path, windows[0]), transformers_logits(loaded, windows[0])) <= 1e-4
            return perplexity([transformers_logits(loaded, window) for window in windows])
        command = ["llama-perplexity", "-m", out, "-f", tmp_path / "held.txt", "--no-escape", "-c", "64", "-b", "64"]
        for _ in range(10):  # it can exit before its logging thread has printed the result
            log = subprocess.run([*command, *EXACT], capture_output=True, check=True)
            if found := re.search(rb"PPL = ([\d.]+)", log.stdout + log.stderr):
                return float(found[1])
        pytest.fail(log.stderr.decode(errors="replace"))

    for file_format, dtypes in {
        "hf": ["f16", "bf16"],
        "onnx": ["f16", "bf16"],
        "gguf": ["f16", "bf16", "q8_0"],
    }.items():
        exact = measure(file_format, "f32")
        for dtype in dtypes:
            change = measure(file_format, dtype) / exact - 1
            print(f"\n{config} as {file_format} {dtype}: perplexity {change:+.3%}", end="")
            assert abs(change) < 0.01
