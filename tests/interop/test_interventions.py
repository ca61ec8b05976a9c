"""`neurons`, and `inspect`'s removal and patching, against hooks on the same models in transformers."""

import json

import pytest
import torch
import transformers
from conftest import tapeformer
from small_models import load, save_small, sentences

PROMPT, OTHER = "the cat sat on the", "the mat sat on the"


class Reference:
    def __init__(self, folder, kind):
        auto = transformers.AutoModelForMaskedLM if kind == "bert" else transformers.AutoModelForCausalLM
        self.folder, self.tokenizer = folder, save_small(kind, auto, folder)
        self.model = load(auto, folder)
        self.prompt, self.place = PROMPT, -1
        if kind == "bert":
            self.prompt += " [MASK] today"
            self.place = self.tokenizer.encode(self.prompt).index(self.tokenizer.convert_tokens_to_ids("[MASK]"))
        self.answer = self.logits().argmax()

    def logits(self, module=None, edit=None, prompt=None):
        """`edit` replaces the input of `module`."""
        hook = module and module.register_forward_pre_hook(lambda _, inputs: (edit(inputs[0].clone()), *inputs[1:]))
        logits = self.model(torch.tensor([self.tokenizer.encode(prompt or self.prompt)])).logits[0, self.place]
        if hook:
            hook.remove()
        return logits

    def probability(self, *arguments, **options):
        return self.logits(*arguments, **options).softmax(-1)[self.answer]

    def input_of(self, module, prompt=None):
        seen = []
        self.logits(module, lambda x: seen.append(x.detach()) or x, prompt)
        return seen[0]

    def ours(self, command, *options):
        return json.loads(tapeformer(command, self.folder, "--prompt", self.prompt, "--json", *options))


def setting(index, value):
    def edit(x):
        x[index] = value
        return x

    return edit


@pytest.mark.parametrize("kind", ["llama", "bert"])
def test_neurons_are_those_of_integrated_gradients(kind, tmp_path):
    theirs = Reference(tmp_path / kind, kind)
    if kind == "bert":
        downs = [layer.output.dense for layer in theirs.model.bert.encoder.layer]
    else:
        downs = [layer.mlp.down_proj for layer in theirs.model.model.layers]
    scores = {}
    for layer, down in enumerate(downs):
        activations, total = theirs.input_of(down)[0, theirs.place], 0
        for k in range(1, 21):
            scaled = (activations * k / 20).requires_grad_()
            total += torch.autograd.grad(theirs.probability(down, setting((0, theirs.place), scaled)), scaled)[0]
        scores |= {(layer, neuron): score for neuron, score in enumerate((activations * total / 20).tolist())}
    best = sorted(scores, key=scores.get, reverse=True)[:5]

    text = " ".join(sentences(3))
    (tmp_path / "text.txt").write_text(text)
    ours = theirs.ours("neurons", "--top", 5, "--text", tmp_path / "text.txt")
    assert [(neuron["layer"], neuron["neuron"]) for neuron in ours["neurons"]] == best
    assert [neuron["score"] for neuron in ours["neurons"]] == pytest.approx([scores[key] for key in best], rel=1e-3)
    for neuron in ours["neurons"]:
        values = theirs.input_of(downs[neuron["layer"]], text)[0, :, neuron["neuron"]]
        strongest = values.max() if neuron["activation"] > 0 else values.min()
        assert neuron["fires"][0]["activation"] == pytest.approx(strongest.item(), abs=1e-4)

    for name, factor in {"probability": 1, "suppressed": 0, "amplified": 2}.items():
        hooks = []
        for layer, down in enumerate(downs):
            scale = torch.ones_like(theirs.input_of(down))
            scale[0, theirs.place, [neuron for at, neuron in best if at == layer]] = factor
            hooks.append(down.register_forward_pre_hook(lambda _, inputs, scale=scale: inputs[0] * scale))
        assert ours[name] == pytest.approx(theirs.probability().item(), rel=1e-3)
        for hook in hooks:
            hook.remove()


def test_removal_and_patching(tmp_path):
    theirs = Reference(tmp_path / "llama", "llama")
    layers = theirs.model.model.layers
    ours = theirs.ours("inspect", "--against", OTHER, "--out", tmp_path / "page.html")
    parts = [part for part in ours["parts"] if "layer" in part]
    assert len(parts) == 10
    for part in parts:
        layer = layers[part["layer"]]
        if part["kind"] == "ffn":
            expected = theirs.probability(layer.mlp.down_proj, torch.zeros_like)
        else:
            columns = slice(8 * part["head"], 8 * part["head"] + 8)
            expected = theirs.probability(layer.self_attn.o_proj, setting((..., columns), 0))
        assert part["removed"] == pytest.approx(expected.item(), rel=1e-3)

    assert ours["unpatched"] == pytest.approx(theirs.probability(prompt=OTHER).item(), rel=1e-3)
    for layer, row in zip(layers, ours["patched"], strict=True):
        stream = theirs.input_of(layer)[0]
        expected = [theirs.probability(layer, setting((0, at), x), OTHER).item() for at, x in enumerate(stream)]
        assert row == pytest.approx(expected, rel=1e-3)


@pytest.mark.large
def test_the_neurons_for_paris():
    from huggingface_hub import snapshot_download

    folder = snapshot_download("google-bert/bert-base-cased", allow_patterns=["*.json", "*.safetensors", "*.txt"])
    prompt = ["--prompt", "The capital of France is [MASK].", "--answer", "Paris"]
    found = json.loads(tapeformer("neurons", folder, *prompt, "--json"))
    best = found["neurons"][:3]
    assert [(neuron["layer"], neuron["neuron"]) for neuron in best] == [(10, 1122), (9, 2556), (9, 2141)]
    assert [neuron["score"] for neuron in best] == pytest.approx([0.0929, 0.0425, 0.0398], abs=1e-4)
    effects = [found[name] for name in ("probability", "suppressed", "amplified")]
    assert effects == pytest.approx([0.445, 0.066, 0.796], abs=1e-3)
