"""A user's block gets all that the standard one does, and is held to the same promises."""

import json
import re
import shutil
import sys
import threading
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import tapeformer
from conftest import ROOT
from conftest import run as run_command
from package import TINY, own_folders, python, train, weights  # noqa: F401
from tapeformer import nn, ops
from tapeformer._digest import CodeDigest

COPIES = """
import tapeformer
from tapeformer import nn

tapeformer.block("wrapped", cache=True)(nn.Block)

@tapeformer.block("assembled", cache=True)
class Assembled(nn.Module):
    def __init__(self, config):
        self.attention = nn.Residual(config, nn.Attention(config))
        self.ffn = nn.Residual(config, (nn.Experts if config.experts > 1 else nn.FeedForward)(config))

    def forward(self, x):
        return self.ffn(self.attention(x))
"""
PYTHON_PROGRAM = [sys.executable, "-c", COPIES + "from tapeformer.__main__ import main; main()"]
CPP_PROGRAM = [ROOT / "build/tests/own_blocks"]


@pytest.fixture
def book(text_file):
    Path("book.txt").write_text("Once upon " + re.sub("[^a-z \n]", "", text_file.read_text("utf-8"))[:4000])
    return "book.txt"


def short(book, block, out=None, steps=2, **model):
    settings = {"model": {"block": block, **model}, "train": {"steps": steps, "threads": 1}}
    return train(book, settings, out)


def command_run(program, book, block, settings, *options):
    Path("tiny.json").write_text(json.dumps(TINY))
    words = [f"data.path={book}", f"model.block={block}", "train.threads=1", "diagnostics.every=4", *settings]
    run_command(*program, "train", "tiny.json", *words, "--out", block, *options)
    run = tapeformer.Run(block)
    return [{**line, "tokens_per_s": 0} for line in run.metrics], run.diagnostics, run.summary.get("flops")


@pytest.mark.parametrize(
    "settings",
    [
        ["model.dropout=0.1", "model.positions=rope", "model.norm_placement=deepnorm"],
        ["model.residual=attention", "model.experts=2", "train.recompute=true", "train.micro_batch_size=2"],
    ],
)
def test_copies_of_the_standard_block_train_resume_and_write_as_it_does(book, settings):
    def results(program, block):
        logs = command_run(program, book, block, settings, "--resume")
        return logs, run_command(*program, "sample", block, "--prompt", "Once", "--tokens", 20)

    wanted = results(CPP_PROGRAM, "standard")
    for program, block in [(CPP_PROGRAM, "copied"), (PYTHON_PROGRAM, "wrapped"), (PYTHON_PROGRAM, "assembled")]:
        command_run(program, book, block, settings, "--stop-after", 5)
        assert results(program, block) == wanted, block


@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs MPI")
def test_copies_of_the_standard_block_match_it_on_two_ranks(book):
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", 2]
    wanted = command_run(mpirun + CPP_PROGRAM, book, "standard", [])
    assert command_run(mpirun + CPP_PROGRAM, book, "copied", []) == wanted
    assert command_run(mpirun + PYTHON_PROGRAM, book, "assembled", []) == wanted


def test_inspect_splits_the_logit_wherever_the_stream_is_a_sum(book):
    def parts(program, block, *settings):
        command_run(program, book, block, settings)
        return json.loads(run_command(*program, "inspect", block, "--prompt", "Once", "--json", "--out", "a.html"))

    assert parts(PYTHON_PROGRAM, "wrapped") == parts(CPP_PROGRAM, "standard")
    shared = parts(CPP_PROGRAM, "shared", "model.shared_size=8", "model.positions=rope")
    assert sum(part["direct"] for part in shared["parts"]) == pytest.approx(shared["logit"], abs=1e-3)
    assert len(run_command(*CPP_PROGRAM, "sample", "shared", "--prompt", "Once", "--tokens", 9)) == 14


LATENT_ATTENTION = """
import tapeformer
from tapeformer import nn, ops

def by_head(layers, x):                                # [batch, length, heads, any], through a layer for each head
    return ops.concat([layer(x[:, :, h : h + 1]) for h, layer in enumerate(layers)], axis=2)

class LatentAttention(nn.Module):
    def __init__(self, config):
        def linear(inputs, outputs, gain=1):
            return nn.Linear(inputs, outputs, bias=False, init=config.init, gain=gain)

        self.size, self.rank, heads = config.head_size, config.kv_rank, config.heads
        self.query = linear(config.width, heads * (self.size + config.rope_size))
        self.down = linear(config.width, self.rank + config.rope_size)
        self.keys = [linear(self.size, self.rank) for _ in range(heads)]
        self.values = [linear(self.rank, self.size) for _ in range(heads)]
        self.out = linear(heads * self.size, config.width, config.output_gain)
        self.latent_norm = nn.Norm(config, width=self.rank)
        self.rope, self.cache = nn.Rope(config), nn.Cache()

    def forward(self, x):                              # while generating, x has only the new tokens
        batch, length, _ = x.shape
        q, kv = self.query(x).reshape(batch, length, len(self.keys), -1), self.down(x)[:, :, None]
        scale = q.shape[-1] ** -0.5
        q = ops.concat([by_head(self.keys, q[..., : self.size]), self.rope(q[..., self.size :])])
        kv = self.cache(ops.concat([self.latent_norm(kv[..., : self.rank]), self.rope(kv[..., self.rank :])]))
        mixed = ops.attention(q, kv, kv, scale=scale)[..., : self.rank]
        return self.out(by_head(self.values, mixed).reshape(batch, length, -1))

@tapeformer.block("mla", keys={"kv_rank": 32, "rope_size": 8}, cache=True)
def mla(config):
    return nn.Block(config, attention=LatentAttention(config))

grid = {"model.norm_placement": ["pre", "post"], "model.kv_rank": [16, 32]}
plan = {"base": "quickstart", "set": {"model.block": "mla", "model.positions": "rope"}, "grid": grid}
print(tapeformer.sweep(plan, data="book.txt", out="runs/mla").runs[0].model.generate("Once", tokens=50))
"""


def test_latent_attention_sweeps_its_own_keys_and_generates_through_its_cache(book):
    smaller = "import tapeformer; _sweep = tapeformer.sweep; tapeformer.sweep = lambda plan, **options: _sweep(plan, "
    smaller += '{"train.steps": 4, "model.layers": 1, "train.batch_size": 2}, **options)\n'
    assert len(python(smaller + LATENT_ATTENTION)) >= 50
    cells = [tapeformer.Run(file.parent) for file in sorted(Path("runs/mla").rglob("summary.json"))]
    grid = {(cell.config["model.norm_placement"], cell.config["model.kv_rank"]) for cell in cells}
    assert grid == {("pre", 16), ("pre", 32), ("post", 16), ("post", 32)}
    assert len({cell.summary["val_loss"] for cell in cells}) == 4
    assert all(cell.diagnostics[0]["attention_entropy"][0] > 0 for cell in cells)


def test_the_examples_of_the_page_run_or_come_from_programs_that_do(book):
    page = (ROOT / "docs/extending.md").read_text().partition("## Your own objective")[0]
    code = "".join(re.findall(r"```python\n(.*?)```", page, re.S))
    assert len(python(code.replace('"train.steps": 100', '"train.steps": 2, "model.layers": 1'))) >= 50
    sources = ["tests/examples/parallel_block/parallel.cpp", "tests/interop/own_blocks.cpp"]
    programs = " ".join("".join((ROOT / source).read_text() for source in sources).split())
    for excerpt in "...".join(re.findall(r"```cpp\n(.*?)```", page, re.S)).split("..."):
        assert " ".join(excerpt.split()) in programs


def mixer(mix, name="mixer", **options):
    """Registers the standard block, with mix(layer, x) for its attention."""

    class Mixer(nn.Module):
        def __init__(self, config):
            self.cache, self.gate, self.config = nn.Cache(), nn.Parameter(config.width, value=0), config
            self.out = nn.Linear(config.width, config.width, init="xavier")

        def forward(self, x):
            return self.out(mix(self, x)) + self.gate

    tapeformer.block(name, **options)(lambda config: nn.Block(config, attention=Mixer(config)))
    return name


def earlier(x):
    return ops.concat([x[:, :1] * 0, x], axis=1)[:, :-1]


def later(x):
    return ops.concat([x, x[:, :1] * 0], axis=1)[:, 1:]


def test_a_block_that_sees_the_future_is_refused_and_loses_no_steps(book):
    for family in ("decoder", "prefix", "encoder_decoder"):
        with pytest.raises(tapeformer.InputError, match="'mixer' sees the future"):
            short(book, mixer(lambda _, x: later(x)), "at-once", family=family)
    assert not Path("at-once").exists()
    with pytest.raises(tapeformer.InputError, match="'mixer' sees the future"):
        short(book, mixer(lambda layer, x: x + 1000 * layer.gate * later(x)), "gated", steps=12)
    assert tapeformer.Run("gated").summary["steps"] == 4 and Path("gated/last.ckpt").exists()
    with pytest.raises(tapeformer.InputError, match="'mixer' sees the future"):
        train(book, {"model.block": "mixer"}, "stopped", stop_after=3)
    assert tapeformer.Run("stopped").summary["steps"] == 3 and "outcome" not in tapeformer.Run("stopped").summary


@pytest.mark.parametrize("family", ["encoder", "encoder_decoder"])
def test_a_block_that_sees_padding_is_refused(book, family):
    def mean(x, count):
        is_causal = nn.attention_mask().numpy()[0, 0].sum() == 1
        return x + (ops.cumsum(x, 1) if is_causal else x.sum(1, True) / count)

    for wrong in (lambda _, x: mean(x, 8), lambda _, x: mean(x * nn.token_mask(), x.shape[1])):
        with pytest.raises(tapeformer.InputError, match="'mixer' sees padding"):
            short(book, mixer(wrong), family=family)
    right = mixer(lambda _, x: mean(x * nn.token_mask(), nn.token_mask().sum(1, keepdims=True)))
    assert short(book, right, family=family).summary["status"] == "completed"


def test_a_block_that_mixes_rows_is_refused(book):
    for wrong in (lambda _, x: x + x.mean(0), lambda _, x: x.reshape(x.shape[1], x.shape[0], -1).transpose(0, 1)):
        with pytest.raises(tapeformer.InputError, match="'mixer' mixes the rows"):
            short(book, mixer(wrong))


def test_a_random_array_that_a_checkpoint_would_lack_is_refused(book):
    def features(seed):
        @tapeformer.block("features")
        class Features(nn.Module):
            def __init__(self, config):
                self.ffn = nn.FeedForward(config)
                self.matrix = np.random.default_rng(seed).normal(size=(32, 32))  # so no narrow copy works

            def forward(self, x):
                return x + self.ffn(x @ self.matrix)

        return "features"

    with pytest.raises(tapeformer.InputError, match="'features' computes something else each time"):
        short(book, features(None))
    run = short(book, features(1))
    assert run.model.evaluate()["loss"] == pytest.approx(run.summary["val_loss"])


def test_a_value_that_passes_between_layers_is_refused_only_under_recompute(book):
    kept = {}

    @tapeformer.block("first_values")
    class FirstValues(nn.Module):
        def __init__(self, config):
            self.ffn, self.is_first = nn.FeedForward(config), config.layer == 0

        def forward(self, x):
            if self.is_first:
                kept["x"] = 2 * x
            return x + self.ffn(x) + kept["x"]

    assert short(book, "first_values").summary["status"] == "completed"
    with pytest.raises(tapeformer.InputError, match="'first_values' gets another gradient"):
        train(book, {"model.block": "first_values", "train.recompute": True})


def test_a_forgotten_cache_is_found_far_back(book):
    @tapeformer.block("far", cache=True)
    class Far(nn.Module):
        def __init__(self, config):
            self.ffn = nn.FeedForward(config)

        def forward(self, x):
            return x + self.ffn(ops.concat([np.zeros((x.shape[0], 200, x.shape[2])), x], 1)[:, : x.shape[1]])

    model = tapeformer.Model({"model": {"block": "far", "context": 256, "width": 256, "vocab_size": 9}})
    with pytest.raises(tapeformer.InputError, match="'far' declares a cache"):
        model.generate([1, 2], 2)


def test_a_block_that_cannot_be_pickled_stops_only_its_own_sweep(book):
    lock = threading.Lock()
    tapeformer.block("locked")(lambda config: lock and nn.Block(config))
    plan = {"base": "quickstart", "set": {"train.steps": 1, "model.layers": 1}, "grid": {"seed": [1]}}
    with pytest.raises(tapeformer.InputError, match="'locked' cannot go to a sweep's workers"):
        tapeformer.sweep(plan, {"model.block": "locked"}, data=book, quiet=True)
    assert tapeformer.sweep(plan, data=book, quiet=True).runs[0].summary["steps"] == 1


def test_the_digest_tells_one_op_from_another():
    digests = [CodeDigest(lambda x, op=op: op(x))() for op in (ops.relu, ops.sigmoid, ops.relu)]
    assert digests[0] == digests[2] != digests[1]


def test_fine_tuning_may_change_a_blocks_own_key(book, capsys):
    tapeformer.block("scaled", keys={"scale": 1.0})(lambda config: config.scale and nn.Block(config))
    settings = {"init_from": short(book, "scaled").folder, "model.scale": 5.0, "train.steps": 1}
    assert tapeformer.train({}, settings, data=book).config["model.scale"] == 5
    assert "overrules" not in "".join(capsys.readouterr())


def test_keys_that_are_not_tokens_have_no_mask_and_no_padding(book):
    def recall(_, x):
        memories = np.ones((x.shape[0], 1, 1, 1)) * np.random.default_rng(0).normal(size=(40, 1, 32))
        return ops.attention(x[:, :, None], memories, memories, keys_are_tokens=False)[:, :, 0]

    for family in ("decoder", "encoder"):
        model = short(book, mixer(recall), family=family).model
        (pattern,) = model.activations([1, 2, 3], "*.0.attention.pattern").values()
        assert pattern.shape == (1, 1, 3, 40) and pattern.min() > 0


@pytest.mark.parametrize("family", ["decoder", "encoder"])
def test_the_masks_and_the_positions_export_to_onnx(book, family):
    def mix(_, x):
        return nn.attention_mask() @ x / (1 + nn.token_positions()[..., None]) * nn.token_mask()

    model = short(book, mixer(mix), family=family).model
    tapeformer.export(model, "onnx", "a.onnx", quiet=True)
    ids = np.array([model.encode("these ones")[:9], model.encode("once upon a")[:9]])
    mask = {"attention_mask": (np.arange(9) < np.array([[9], [4]])).astype("int64")} if family == "encoder" else {}
    logits = onnxruntime.InferenceSession("a.onnx").run(None, {"input_ids": ids, **mask})[0]
    assert logits[1, :4] == pytest.approx(model.logits(ids[1, :4])[0], abs=1e-4)


def attend_to_extra_key(layer, x):
    keys = ops.concat([x[:, :1, None] * 0 + 1, layer.cache(x)[:, :, None]], axis=1)
    return ops.attention(x[:, :, None], keys, keys)[:, :, 0]


CACHED = {
    "shift": lambda layer, x: earlier(layer.cache(x))[:, -x.shape[1] :],
    "mean": lambda layer, x: ops.cumsum(layer.cache(x), 1)[:, -x.shape[1] :] / (1.0 + nn.token_positions()[..., None]),
    "count": lambda layer, x: x * (1.0 + np.arange(layer.cache(x).shape[1]))[-x.shape[1] :, None],
    "own mask": lambda layer, x: nn.attention_mask() @ layer.cache(x),
    "extra key": attend_to_extra_key,
}


@pytest.mark.parametrize("kind", CACHED)
def test_a_cache_changes_no_text_in_a_batch_of_any_lengths(book, kind):
    prompts = ["Once upon a", "to", "these"]
    run = short(book, mixer(CACHED[kind]), tie_embeddings=False)
    wanted = [run.model.generate(prompt, 12, temperature=0) for prompt in prompts]
    mixer(CACHED[kind], cache=True)
    assert tapeformer.load(run).generate(prompts, 12, temperature=0) == wanted


def test_a_cache_that_disagrees_with_a_full_pass_is_refused(book):
    def twice(layer, x):
        return (layer.cache(x) + earlier(layer.cache(2 * x)) + ops.cumsum(layer.cache(-x), 1))[:, -x.shape[1] :]

    for wrong in (lambda _, x: earlier(x), lambda _, x: x * np.arange(x.shape[1])[:, None], twice):
        model = short(book, mixer(wrong, cache=True)).model
        with pytest.raises(tapeformer.InputError, match="'mixer' declares a cache"):
            model.generate("Once", 3)


class Parallel(nn.Module):
    def __init__(self, config):
        self.norm, self.attention, self.ffn = nn.Norm(config), nn.Attention(config), nn.FeedForward(config)

    def forward(self, x):
        return x + self.attention(self.norm(x)) + self.ffn(self.norm(x))


def test_a_key_that_a_block_ignores_is_refused_by_name(book):
    tapeformer.block("plain", keys={"unread": 1.0})(Parallel)
    of_wiring = {"norm_placement": "deepnorm", "residual": "mhc", "experts": 4, "base_layers": 1, "unread": 2.0}
    of_attention = {"positions": "relative", "window": [0, 16], "kv_heads": 1, "qk_norm": "head", "attention_scale": 1}
    for block, keys in (("plain", of_wiring), (mixer(lambda _, x: earlier(x)), of_attention)):
        for key, value in keys.items():
            with pytest.raises(tapeformer.InputError, match=rf"'{block}' ignores model\.{key}: [^ ]+( 16\])?\. "):
                short(book, block, **{key: value})
    short(book, "plain", **of_attention, zero_init_outputs=True, rope_base=5)
    short(book, mixer(lambda layer, x: x * layer.config.window), window=64)


def test_a_lazy_table_of_a_block_changes_only_in_the_rows_of_its_tokens(book):
    class Looked(nn.Module):
        def __init__(self, config):
            self.table = nn.Embedding(config.vocab_size, config.width, std=1, lazy=True)

        def forward(self, x):
            return x + self.table(nn.token_ids())

    tapeformer.block("looked", cache=True)(Looked)
    run = train(book, {"model.block": "looked", "data.tokenizer": "byte", "train.keep_every": 12})
    before, after = (
        tapeformer.load(run.folder / f"step-{step}.ckpt").parameters()["decoder.blocks.0.table.weight"]
        for step in (0, 12)
    )
    changed = set(np.flatnonzero((before != after).any(1)))
    assert set(b"e ") <= changed <= set(Path(book).read_bytes())


def test_keys_are_typed_attributes(book):
    seen = {}

    @tapeformer.block("keyed", keys={"on": False, "size": int, "rate": 0.5, "word": "yes", "file": Path})
    def keyed(config):
        seen.update({key: getattr(nn.Config(config, rate=2), key) for key in ("on", "size", "rate", "word", "file")})
        return nn.Block(config)

    with pytest.raises(tapeformer.InputError, match=r"model\.size"):
        short(book, "keyed", file=book)
    short(book, "keyed", size=3, file=book, on=True)
    assert seen == {"on": True, "size": 3, "rate": 2.0, "word": "yes", "file": Path(book).absolute()}
    for name in ("width", "layer", "Big"):
        with pytest.raises(tapeformer.InputError, match=name):
            tapeformer.block("bad", keys={name: 1})(keyed)
    with pytest.raises(TypeError, match="not list"):
        tapeformer.block("bad", keys={"sizes": [1]})


@pytest.mark.parametrize("placement", ["pre", "post"])
def test_a_block_written_out_in_ops_is_measured_as_ours_is(book, placement):
    class Attention(nn.Module):
        def __init__(self, config):
            self.norm, self.qkv = nn.Norm(config), nn.Linear(32, 96)
            self.out = nn.Linear(32, 32, gain=config.output_gain)

        def forward(self, x):
            qkv = self.qkv(x).reshape(*x.shape[:2], 6, 16)
            return self.out(ops.attention(qkv[:, :, :2], qkv[:, :, 2:4], qkv[:, :, 4:]).reshape(x.shape))

    @tapeformer.block("written")
    class Written(nn.Module):
        def __init__(self, config):
            self.attention, self.ffn, self.pre = (
                Attention(config),
                nn.FeedForward(config),
                config.norm_placement == "pre",
            )
            self.ffn.norm = nn.Norm(config)

        def forward(self, x):
            for layer in (self.attention, self.ffn):
                x = x + layer(layer.norm(x)) if self.pre else layer.norm(layer(x) + x)
            return x

    ours = short(book, "standard", norm_placement=placement)
    settings = {"init_from": ours, "train.steps": 1}
    wanted, found = (train(book, settings | {"model.block": block}) for block in ("standard", "written"))
    assert found.summary["flops"] == pytest.approx(wanted.summary["flops"])
    for key in ("branch_ratio", "stream_rms", "attention_entropy", "max_attention_logit"):
        assert found.diagnostics[0][key] == pytest.approx(wanted.diagnostics[0][key], rel=1e-4), key


def test_products_of_tokens_with_tokens_count_as_flops(book):
    def flops(mix):
        summary = short(book, mixer(mix)).summary
        return summary["flops"] / summary["tokens"]

    by_hand = flops(lambda _, x: ((x @ x.transpose()) * nn.attention_mask()) @ x)
    layers, context, width = 2, 32, 32
    assert by_hand - flops(lambda _, x: x) == pytest.approx(6 * layers * 2 * context * width)


def test_an_added_loss_is_the_same_however_the_step_is_cut(book):
    def penalised(_, x):
        ops.add_loss((x * x).mean() + x[..., 0].mean(), 3.0)
        return x

    settings = {"model.block": mixer(penalised), "train.steps": 1}
    whole = train(book, settings).metrics[0]
    cut = train(book, settings | {"train.micro_batch_size": 3, "train.recompute": True}).metrics[0]
    assert whole["auxiliary_loss"] == pytest.approx(2 * 3.0, abs=1.5)  # a norm's output has a mean square of 1
    assert [cut[key] for key in ("auxiliary_loss", "grad_norm")] == pytest.approx(
        [whole["auxiliary_loss"], whole["grad_norm"]], rel=1e-4
    )


def test_a_stream_acts_as_a_var_and_a_block_works_outside_a_model(book):
    @ops.custom
    def same(x):
        return x, lambda gradient: gradient

    @tapeformer.block("detour")
    class Detour(nn.Block):
        def forward(self, x):
            y = super().forward(x)
            return ops.concat([same(y)[:, :, :8], (0.5 * y + y / 2)[..., 8:]]) + np.zeros(y.shape[-1]) * x

    assert short(book, "detour").summary["val_loss"] == pytest.approx(short(book, "standard").summary["val_loss"], 1e-5)
    with pytest.raises(tapeformer.InputError, match="straight from one Residual"):
        short(book, "detour", residual="attention")
    block, x = nn.Block(nn.Config(width=8, heads=2)), np.random.default_rng(0).normal(size=(2, 5, 8))
    assert block(x).numpy()[:, :3] == pytest.approx(block(x[:, :3]).numpy(), abs=1e-5)


STUDY = """
import argparse, functools, numpy
from tapeformer import nn, ops
arguments, SETTINGS, TABLE, calls = argparse.Namespace(gain=2, steps=5), {"a": 3, "seed": 1}, numpy.ones(4), []

@functools.cache
def table(size=7):
    return TABLE[:size]

@ops.custom
def sine(x):
    return numpy.sin(x), lambda gradient: gradient * numpy.cos(x)

class Base(nn.Module):
    shift = 11
    def helper(self, x):
        return [sine(x) * arguments.gain + SETTINGS["a"] + self.shift for _ in range(13)]

class Mine(Base):
    def forward(self, x):
        calls.append(x)
        return self.helper(x)[0] * table() + later_defined(x).sum(axis=-1)

def later_defined(x):
    return x * 17 if x else x
"""


def test_a_digest_follows_the_code_and_nothing_else():
    def digest(source):
        names = {"__name__": "study"}
        exec(source, names)
        return CodeDigest(names["Mine"])()

    first = digest(STUDY)
    assert python(f"{STUDY}\nfrom tapeformer._digest import CodeDigest; print(CodeDigest(Mine)())") == first + "\n"
    harmless = {
        "\nclass Mine(Base):\n": '\n\n# A comment\nclass Mine(Base):\n    """A docstring."""\n',
        "        calls.append(x)": '        """Another."""\n        pass\n        calls.append(\nx)',
        "steps=5": "steps=6",
        '"seed": 1': '"seed": 2',
        ", []": ", [1]",
    }
    for before, after in harmless.items():
        assert before in STUDY and digest(STUDY.replace(before, after)) == first, after
    edits = ["gain=2 gain=4", "3, 4,", "ones zeros", "=7 =8", ".cos .sin", "11 12", "13 14", "17 18", "axis keepdims"]
    digests = {digest(STUDY.replace(*edit.split())) for edit in edits}
    assert len(digests - {first}) == len(edits)


def test_a_run_or_a_sweep_continues_only_with_the_same_code(book):
    scale = 1.0
    settings = {"model.block": mixer(lambda _, x: x * scale), "train.steps": 2}
    plan = {"set": dict(TINY) | settings, "grid": {"seed": [1]}}
    train(book, settings, "run", stop_after=1)
    tapeformer.sweep(plan, data=book, out="sweep", quiet=True)
    scale = 2.0
    with pytest.raises(tapeformer.InputError, match="code of the block 'mixer' has changed"):
        train(book, settings, "run", resume=True)
    with pytest.raises(tapeformer.InputError, match="code of the block 'mixer' has changed"):
        tapeformer.sweep(plan, data=book, out="sweep", quiet=True)
    scale = 1.0
    assert weights(train(book, settings, "run", resume=True)) == weights(train(book, settings))
    assert tapeformer.sweep(plan, data=book, out="sweep", quiet=True).runs[0].summary["steps"] == 2
