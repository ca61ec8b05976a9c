"""Exports, called through their tokenizers as people call them, in three versions of transformers."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import transformers
from conftest import run, tapeformer
from huggingface_hub import snapshot_download
from readers import error, llama_ids, load_transformers, our_logits, transformers_logits
from safetensors import safe_open
from test_export import CASES, Subject
from test_import import SIZES, save_random
from tokenizers.implementations import BertWordPieceTokenizer, ByteLevelBPETokenizer

VERSIONS = ["4.51.3", "4.57.1", "current"]
TEXT, SHORT = "they'll pay the east tree on the shore at the inn, won't they?", "the tea"
TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}<|im_start|>"
ONE_OF_EACH_TYPE = ["quickstart", "quickstart post", "shakespeare deepnorm", "llama biases", "qwen3", "gemma-tiny"]
ONE_OF_EACH_TYPE += ["qwen3 experts", "olmo-tiny", "bert", "t5", "translate", "transformer-base"]


def use(version, scratch, folders, text=TEXT):
    """`./run interop` installs the older versions beside the current one."""
    older = Path(sys.prefix) / f"transformers-{version}"
    environment = os.environ | {"PYTHONPATH": str(older), "TRANSFORMERS_VERBOSITY": "error"}
    command = [sys.executable, Path(__file__).with_name("as_users_do.py"), text, SHORT, scratch / "seen.json", *folders]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    seen = json.loads((scratch / "seen.json").read_text())
    assert seen["version"] == (transformers.__version__ if version == "current" else version)
    return [seen[str(folder)] for folder in folders]


def expect_same(original, exported):
    assert original.keys() == exported.keys()
    for key, value in original.items():
        is_numbers = key in ("logits", "pair", "padding_error")
        assert exported[key] == (pytest.approx(value, abs=1e-3) if is_numbers else value), key


def export(model, out, file_format="hf", *options):
    tapeformer("export", model, "--format", file_format, "--out", out, *options)
    return out


@pytest.fixture(scope="module")
def trained(text_file, tmp_path_factory):
    """For each type: its folder, and our ids, last logits and whole greedy answer for TEXT."""
    models = {}
    for name in ONE_OF_EACH_TYPE:
        subject = Subject(name, tmp_path_factory.mktemp("trained"), text_file)
        text = TEXT[:44]
        (subject.folder / "text.txt").write_text(text)
        ids = json.loads(tapeformer("tokenize", subject.model, "--file", subject.folder / "text.txt"))
        tapeformer("logits", subject.model, "--prompt", text, "--out", subject.folder / "last.npy")
        answer = None
        if subject.model_type not in ("bert", "t5"):
            room = len(subject.ids) - (1 if subject.two_stacks else len(ids))
            answer = tapeformer("sample", subject.model, "--prompt", text, "--temperature", 0, "--tokens", room)
            answer = answer.removeprefix(text + "\n" * subject.two_stacks).removesuffix("\n")
        models[name] = subject.export("hf"), ids, np.load(subject.folder / "last.npy")[-1], answer
    assert {CASES[name][1] for name in models} == {case[1] for case in CASES.values()} - {None}
    return models


@pytest.fixture(scope="module")
def published(text_file, tmp_path_factory):
    """A chat model and a BERT with a pooler, as transformers saves them."""
    chat, bert = tmp_path_factory.mktemp("chat"), tmp_path_factory.mktemp("bert")
    bpe = ByteLevelBPETokenizer()
    specials = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    bpe.train(str(text_file), vocab_size=500, special_tokens=specials, show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=bpe._tokenizer, eos_token="<|im_end|>")
    tokenizer.chat_template, tokenizer.model_max_length = TEMPLATE, 300
    config = transformers.GPT2Config(n_layer=2, n_head=4, n_embd=32, n_positions=300, vocab_size=512, eos_token_id=2)
    save_random(transformers.AutoModelForCausalLM, config, chat)
    tokenizer.save_pretrained(chat)
    settings = json.loads((chat / "tokenizer_config.json").read_text())
    settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": ["input_ids", "attention_mask"]}
    (chat / "tokenizer_config.json").write_text(json.dumps(settings))
    generation = {"eos_token_id": [2, 0], "do_sample": True, "temperature": 0.6, "top_k": 7, "max_new_tokens": 9}
    (chat / "generation_config.json").write_text(json.dumps(generation))

    pieces = BertWordPieceTokenizer()
    pieces.train(str(text_file), vocab_size=400, show_progress=False)
    config = transformers.BertConfig(**SIZES, vocab_size=pieces.get_vocab_size())
    save_random(transformers.AutoModelForPreTraining, config, bert)
    BertWordPieceTokenizer(pieces.get_vocab()).save(str(bert / "tokenizer.json"))
    (bert / "tokenizer_config.json").write_text('{"do_lower_case": true}')
    return chat, bert


@pytest.fixture(scope="module")
def answering(tmp_path_factory):
    """A decoder that has learnt a long answer to SHORT."""
    folder = tmp_path_factory.mktemp("pairs")
    answer = "a long answer, of far more than twenty tokens"
    rows = [{"source": SHORT, "target": answer}, {"source": TEXT, "target": "no"}] * 10
    (folder / "pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = ["objective.kind=pairs", f"data.path={folder}/pairs.jsonl", "data.tokenizer=byte", "model.context=80"]
    settings += ["model.layers=1", "model.width=32", "train.steps=150", "train.batch_size=4", "train.threads=1"]
    tapeformer("train", "llama-tiny", *settings, "--out", folder / "run")
    return folder / "run", answer


@pytest.mark.parametrize("version", VERSIONS)
def test_a_users_script_gets_our_results(version, trained, published, answering, tmp_path):
    again = [export(folder, tmp_path / folder.name) for folder in published]
    pairs = export(answering[0], tmp_path / "pairs")
    seen = use(version, tmp_path, [model[0] for model in trained.values()] + [*published, *again, pairs], TEXT[:44])
    for (name, (_, ids, logits, answer)), theirs in zip(trained.items(), seen, strict=False):
        assert theirs["ids"] == ids, name
        assert error(logits, np.array(theirs["logits"])) <= 1e-4, name
        assert theirs["padding_error"] <= 1e-4 and theirs.get("batch_agrees", True), name
        if answer is not None:
            assert theirs["generated"] == answer.replace("<pad>", ""), name
    chat, bert, chat_again, bert_again, asked = seen[len(trained) :]
    expect_same(chat, chat_again)
    expect_same(bert, bert_again)
    assert bert_again["missing"] == []
    assert asked["chat"] == answering[1]


def test_a_fine_tuned_model_keeps_all_that_it_came_with(published, text_file, tmp_path):
    base = shutil.copytree(published[0], tmp_path / "base")
    train = ["train", "fine-tune", f"data.path={text_file}", "model.context=16", "train.steps=4"]
    tapeformer(*train, f"init_from={base}", "--out", tmp_path / "first", "--stop-after", 2)
    tapeformer(*train, f"init_from={base}", "--out", tmp_path / "first", "--resume")
    shutil.rmtree(base)
    tapeformer(*train, "model.context=40", f"init_from={tmp_path / 'first'}", "--out", tmp_path / "second")
    folder = export(tmp_path / "second", tmp_path / "out")

    tokenizer, model = transformers.AutoTokenizer.from_pretrained(folder), load_transformers(folder)
    assert (tokenizer.chat_template, tokenizer.eos_token, model.config.n_positions) == (TEMPLATE, "<|im_end|>", 300)
    assert (model.generation_config.eos_token_id, model.generation_config.temperature) == ([2, 0], 0.6)
    before, after = (each.transformer.wpe.weight for each in (load_transformers(published[0]), model))
    assert torch.equal(before[40:], after[40:]) and not torch.equal(before[16:40], after[16:40])
    ids = list(range(100))
    assert error(our_logits(tmp_path / "second", tmp_path, ids), transformers_logits(model, ids)) <= 1e-4
    assert not any(str(tmp_path).encode() in file.read_bytes() for file in folder.iterdir())

    file = export(tmp_path / "second", tmp_path / "m.gguf", "gguf", "--dtype", "q8_0")
    listed = subprocess.run(["llama-tokenize", "-m", file, "-p", "a"], capture_output=True, text=True).stderr
    for key, value in {
        "eos_token_id": 2,
        "eot_token_id": 0,
        "context_length": 512,  # llama.cpp rounds its context up, and needs a position for each token of it
        "quantization_version": 2,
        "top_k": 7,
        "chat_template": "{% for m in",
    }.items():
        assert any(f".{key} " in line and f"= {value}" in line for line in listed.splitlines()), key
    stored = onnx.load(export(tmp_path / "second", tmp_path / "m.onnx", "onnx")).metadata_props
    assert {entry.key: entry.value for entry in stored}["chat_template"] == TEMPLATE


def test_a_fine_tuned_bert_keeps_its_pooler(published, text_file, tmp_path):
    settings = [f"init_from={published[1]}", f"data.path={text_file}", "model.context=16", "train.steps=2"]
    tapeformer("train", "fine-tune", *settings, "--out", tmp_path / "run")
    folders = published[1], export(tmp_path / "run", tmp_path / "out")
    before, after = (safe_open(folder / "model.safetensors", "pt") for folder in folders)
    for name in ("bert.pooler.dense.weight", "cls.seq_relationship.bias"):
        assert torch.equal(before.get_tensor(name), after.get_tensor(name))


def test_llama_cpp_answers_a_model_of_pairs_through_its_template(answering, tmp_path):
    file = export(answering[0], tmp_path / "m.gguf", "gguf")
    chat = run("llama-cli", "-m", file, "-p", SHORT, "--single-turn", "--temp", 0, "-t", 1, "--offline", "-n", 70)
    assert answering[1] + "\n" in chat


def test_llama_cpp_survives_a_character_that_the_model_never_saw(trained, tmp_path):
    folder = trained["quickstart"][0].parent
    file = export(folder / "model.ckpt", tmp_path / "m.gguf", "gguf")
    assert llama_ids(file, tmp_path, "a~e") == llama_ids(file, tmp_path, "ae")


@pytest.mark.parametrize("fields", [{"dense_act_fn": "gelu"}, {"is_gated_act": True, "dense_act_fn": "silu"}])
def test_t5s_own_activation_fields_are_obeyed(fields, tmp_path):
    config = transformers.T5Config(d_model=32, d_kv=8, d_ff=48, num_layers=1, num_heads=4, vocab_size=50)
    config.update(fields)
    save_random(transformers.AutoModelForSeq2SeqLM, config, tmp_path / "t5")
    theirs = transformers_logits(load_transformers(tmp_path / "t5"), [3, 1, 4], [0, 5])
    assert error(our_logits(tmp_path / "t5", tmp_path, [3, 1, 4], [0, 5]), theirs) <= 1e-4
    again = load_transformers(export(tmp_path / "t5", tmp_path / "again"))
    assert error(transformers_logits(again, [3, 1, 4], [0, 5]), theirs) <= 1e-4


@pytest.mark.large
@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize(
    "name",
    [
        "openai-community/gpt2",
        "google-bert/bert-base-uncased",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "google/flan-t5-small",
    ],
)
def test_a_published_model_passes_through_unchanged(name, version, tmp_path):
    wanted = ["config.json", "generation_config.json", "model.safetensors"]
    wanted += ["tokenizer*.json", "special_tokens_map.json"]
    folder = Path(snapshot_download(name, allow_patterns=wanted))
    expect_same(*use(version, tmp_path, [folder, export(folder, tmp_path / "out")]))
