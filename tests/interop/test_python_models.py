"""Models, autograd and layers from Python, against PyTorch."""

import numpy as np
import pytest
import tapeformer
import torch
import transformers
from package import own_folders, python, train  # noqa: F401
from readers import error, load_transformers
from tapeformer import Tape, Var, nn, ops
from test_import import save_random

F = torch.nn.functional
IDS = np.array([[3, 1, 4, 1, 5, 9, 26], [35, 8, 9, 7, 9, 3, 2]])


@pytest.fixture
def gpt2(tmp_path):
    config = transformers.GPT2Config(n_layer=3, n_head=4, n_embd=32, n_positions=16, vocab_size=50)
    save_random(transformers.AutoModelForCausalLM, config, tmp_path / "gpt2")
    theirs = load_transformers(tmp_path / "gpt2")
    theirs.set_attn_implementation("eager")
    return tapeformer.load(tmp_path / "gpt2"), theirs


def test_activations_match_pytorchs_hooks(gpt2):
    ours, theirs = gpt2
    block, seen = theirs.transformer.h[1], {}
    block.register_forward_pre_hook(lambda _, x: seen.update({"input": x[0]}))
    block.attn.c_proj.register_forward_pre_hook(lambda _, x: seen.update({"attention.heads": x[0].view(2, 7, 4, 8)}))
    block.attn.register_forward_hook(lambda _, x, y: seen.update({"attention.output": y[0], "attention.pattern": y[1]}))
    block.mlp.act.register_forward_hook(lambda _, x, y: seen.update({"ffn.neurons": y}))
    block.mlp.register_forward_hook(lambda _, x, y: seen.update({"ffn.output": y}))
    theirs.transformer.h[2].register_forward_pre_hook(lambda _, x: seen.update({"output": x[0]}))
    theirs(torch.tensor(IDS))
    found = ours.activations(IDS, [f"decoder.blocks.1.{site}" for site in seen])
    assert len(found) == 7
    for site, value in seen.items():
        np.testing.assert_allclose(found[f"decoder.blocks.1.{site}"], value.detach().numpy(), 1e-4, 1e-5, strict=True)


def test_an_ablation_gives_pytorchs_logits_and_gradients(gpt2):
    ours, theirs = gpt2
    keep = np.array([1, 0, 1, 1], np.float32)[:, None]
    mask = torch.tensor(keep.repeat(8))
    theirs.transformer.h[1].attn.c_proj.register_forward_pre_hook(lambda _, x: x[0] * mask)
    expected = theirs(torch.tensor(IDS)).logits
    F.cross_entropy(expected.flatten(0, 1), torch.tensor(IDS).flatten()).backward()
    site = "decoder.blocks.1.attention.heads"
    assert error(ours.logits(IDS, hooks={site: lambda x: np.array(x) * keep}), expected.detach().numpy()) < 1e-5
    with Tape() as tape:
        loss = ops.cross_entropy(ours(IDS, hooks={site: lambda x: keep * x}), IDS).mean()
    tape.backward(loss)
    assert error(ours.variables()["embedding.weight"].grad, theirs.transformer.wte.weight.grad.numpy()) < 1e-5


def test_a_list_of_prompts_gives_what_transformers_gives_for_each(gpt2):
    ours, theirs = gpt2
    prompts = [[3, 1, 4, 1, 5], [9], [2, 6, 5]]
    greedy = [theirs.generate(torch.tensor([p]), max_new_tokens=8, do_sample=False)[0, len(p) :] for p in prompts]
    assert ours.generate(prompts, 8, temperature=0) == [ids.tolist() for ids in greedy]
    assert ours.generate(IDS, 3) == [ours.generate(row, 3) for row in IDS]
    assert ours.generate([]) == []
    with pytest.raises(TypeError, match="all texts, or all lists of ids"):
        ours.generate(["a", [1]])


@pytest.mark.parametrize(
    "settings",
    [{}, {"model.family": "encoder_decoder"}, {"model.family": "prefix", "model.span_positions": True}],
    ids=["gpt", "t5", "glm"],
)
def test_a_text_in_a_list_is_continued_as_it_is_alone(text_file, settings):
    model = train(text_file, {**settings, "train.steps": 2}).model
    text = text_file.read_text()
    prompts = [text[:50], "", text[3:5], text[:9]]
    together = model.generate(prompts, 40, seed=3)
    assert together == [model.generate(prompt, 40, seed=3) for prompt in prompts]
    assert all(together)


def test_a_ragged_batch_generation_from_ids_and_changed_weights(gpt2):
    ours, theirs = gpt2
    alone = theirs(torch.tensor([[3, 1]])).logits[0].detach().numpy()
    assert error(ours.logits([[3, 1], [3, 1, 4]])[0, :2], alone) < 1e-5
    greedy = theirs.generate(torch.tensor([[3, 1]]), max_new_tokens=8, do_sample=False)[0, 2:].tolist()
    assert ours.generate([3, 1], 8, temperature=0) == greedy
    name = "decoder.final_norm.weight"
    ours.assign({name: ours.parameters()[name] * 2})
    ours.save("doubled.ckpt")
    theirs.transformer.ln_f.weight.data *= 2
    expected = theirs(torch.tensor(IDS)).logits.detach().numpy()
    exported = load_transformers(tapeformer.export(ours, "hf", "doubled"))(torch.tensor(IDS)).logits.detach().numpy()
    for logits in (ours.logits(IDS), tapeformer.load("doubled.ckpt").logits(IDS), exported):
        assert error(logits, expected) < 1e-5


def test_the_gradient_check_tells_a_right_custom_op_from_a_wrong_one():
    @ops.custom
    def scaled_sine(x, y, slip):
        return np.sin(x) * y, lambda g: (g * np.cos(x) * y, g * np.sin(x) * slip)

    x, y = (Var(np.linspace(start, 1, 5), requires_grad=True) for start in (-1, 2))
    assert ops.gradient_error(lambda: scaled_sine(x, y, slip=1), [x, y]) < 1e-3
    assert ops.gradient_error(lambda: scaled_sine(x, y, slip=1.1), [x, y]) > 0.05


def test_a_loop_of_ones_own_takes_pytorchs_steps():
    class Net(nn.Module):
        def __init__(self):
            self.table = nn.Embedding(50, 8, std=1)
            self.layers = [nn.Linear(8, 8, init="fan_in"), nn.Norm(8)]
            self.scale = nn.Parameter(8, value=0.5)

        def forward(self, ids):
            return ops.linear(self.layers[1](self.layers[0](self.table(ids))) * self.scale, self.table.weight)

    net = Net().initialize(seed=1)
    w = {name: torch.tensor(array, requires_grad=True) for name, array in net.parameters().items()}
    ours = tapeformer.Optimizer(net, lr=0.01, weight_decay=0, clip_norm=0)
    theirs = torch.optim.AdamW(w.values(), lr=0.01, betas=(0.9, 0.99), weight_decay=0)
    for _ in range(5):
        with Tape() as tape:
            tape.backward(ops.cross_entropy(net(IDS[:, :-1]), IDS[:, 1:]).mean())
        ours.step()
        x = F.linear(w["table.weight"][IDS[:, :-1]], w["layers.0.weight"], w["layers.0.bias"])
        x = F.layer_norm(x, [8], w["layers.1.weight"], w["layers.1.bias"]) * w["scale"]
        F.cross_entropy((x @ w["table.weight"].T).flatten(0, 1), torch.tensor(IDS[:, 1:]).flatten()).backward()
        theirs.step()
        theirs.zero_grad()
    for name, array in net.parameters().items():
        np.testing.assert_allclose(array, w[name].detach().numpy(), 1e-3, 1e-5)


def test_a_model_lends_its_precision_only_inside_in_use(monkeypatch):
    code = """
import numpy, tapeformer
model = tapeformer.Model({"model.vocab_size": 8, "model.layers": 1, "train.precision": "bf16"})
x = numpy.random.default_rng(1).normal(size=(64, 64)).astype("float32")
def is_exact():
    return abs(tapeformer.ops.linear(x, x).numpy() - x @ x.T).max() < 1e-3
model.logits([1, 2])
before = is_exact()
with model.in_use():
    inside = is_exact()
print(before, inside, is_exact())
"""
    monkeypatch.setenv("TAPEFORMER_EMULATE_BF16", "1")
    assert python(code).split() == ["True", "False", "True"]
