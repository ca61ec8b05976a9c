"""Models that transformers made, and published ones, read by the program."""

import json

import pytest
import torch
import transformers
from conftest import MIXED_TEXT, ROOT, tapeformer
from huggingface_hub import snapshot_download
from readers import error, llama_ids, load_transformers, onnx_logits, our_ids, our_logits, transformers_logits
from tokenizers.implementations import BertWordPieceTokenizer, ByteLevelBPETokenizer

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
TEXT = MIXED_TEXT + "Ünïcödé İstanbul ΟΔΟΣ, don't\u200b [MASK] " + "x" * 101 + " ##ing ¿qué?"


def save_random(auto, config, folder, dtype=torch.float32):
    torch.manual_seed(1)
    model = auto.from_config(config)
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_llama_works_from_text_and_sheds_its_padding(dtype, text_file, tmp_path):
    folder = tmp_path / "llama"
    config = transformers.LlamaConfig(**SIZES, vocab_size=512, num_key_value_heads=2, max_position_embeddings=400)
    save_random(transformers.AutoModelForCausalLM, config, folder, dtype)
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train(str(text_file), vocab_size=500, special_tokens=["<|endoftext|>"], show_progress=False)
    tokenizer.save(str(folder / "tokenizer.json"))

    ids = our_ids(folder, tmp_path, TEXT)
    assert ids == tokenizer.encode(TEXT).ids
    assert (
        error(our_logits(folder, tmp_path, ids), transformers_logits(load_transformers(folder), ids)[:, :500]) <= 1e-4
    )
    tapeformer("export", folder, "--format", "gguf", "--out", tmp_path / "m.gguf")
    assert llama_ids(tmp_path / "m.gguf", tmp_path, TEXT) == ids

    before = json.loads(tapeformer("eval", folder, "--data", text_file, "--json"))["loss"]
    settings = [f"init_from={folder}", f"data.path={text_file}", "model.context=16", "train.steps=30"]
    tapeformer("train", ROOT / "configs/quickstart.yaml", *settings, "--out", tmp_path / "run")
    assert json.loads((tmp_path / "run/summary.json").read_text())["val_loss"] < before - 0.5


@pytest.mark.parametrize("lowercase", [True, False])
def test_a_bert_works_from_text(lowercase, text_file, tmp_path):
    folder = tmp_path / "bert"
    tokenizer = BertWordPieceTokenizer(lowercase=lowercase)
    tokenizer.train(str(text_file), vocab_size=400, show_progress=False)
    tokenizer = BertWordPieceTokenizer(tokenizer.get_vocab(), lowercase=lowercase)
    config = transformers.BertConfig(**SIZES, vocab_size=tokenizer.get_vocab_size())
    save_random(transformers.AutoModelForMaskedLM, config, folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    ids = our_ids(folder, tmp_path, TEXT)
    assert ids == tokenizer.encode(TEXT).ids
    assert error(our_logits(folder, tmp_path, ids), transformers_logits(load_transformers(folder), ids)) <= 1e-4


def download(name):
    return snapshot_download(name, allow_patterns=["config.json", "model.safetensors", "tokenizer*.json"])


@pytest.mark.large
@pytest.mark.parametrize(
    "name",
    [
        "openai-community/gpt2",
        "google-bert/bert-base-uncased",
        "google-t5/t5-small",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
    ],
)
def test_published_model(name, tmp_path):
    folder = download(name)
    model, tokenizer = load_transformers(folder, complete=False), transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer(TEXT).input_ids
    decoder_ids = [0, *ids[:20]] if "t5" in name else None
    found = error(our_logits(folder, tmp_path, ids, decoder_ids), transformers_logits(model, ids, decoder_ids))
    print(f"\n{name}: {found:.1e}", end="")
    assert found <= 1e-3
    if "t5" not in name:
        assert our_ids(folder, tmp_path, TEXT) == ids
    if "bert" in name:
        assert '" paris"' in tapeformer("fill", folder, "--prompt", "The capital of France is [MASK].", "--top", 1)
    elif "t5" not in name:
        prompt = "The history of the steam engine begins"
        theirs = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=30, do_sample=False)
        ours = tapeformer("sample", folder, "--prompt", prompt, "--tokens", 30, "--temperature", 0)
        assert ours == tokenizer.decode(theirs[0], skip_special_tokens=True) + "\n"


@pytest.mark.large
def test_onnx_past_2_gib_uses_external_data(tmp_path):
    config = transformers.LlamaConfig(**{**SIZES, "hidden_size": 1024}, vocab_size=270_000)
    save_random(transformers.AutoModelForCausalLM, config, tmp_path / "llama", torch.bfloat16)
    tapeformer("export", tmp_path / "llama", "--format", "onnx", "--out", tmp_path / "m.onnx")
    assert (tmp_path / "m.onnx.data").stat().st_size > 2**31
    ours = our_logits(tmp_path / "llama", tmp_path, [1, 269_999])
    assert error(ours, onnx_logits(tmp_path / "m.onnx", input_ids=[[1, 269_999]])[0]) <= 1e-4 * abs(ours).max()
