"""Folders that PEFT and sentence-transformers saved give their library's answers here, or are refused by name."""

import json
import shutil
from pathlib import Path

import numpy as np
import peft
import pytest
import tapeformer
import torch
import transformers
from package import own_folders  # noqa: F401
from readers import error
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from small_models import load, save_small, sentences

WRITER = transformers.AutoModelForCausalLM
IDS = np.arange(5, 15)[None]
TEXTS = ["Ada flew to Paris", " the cat ", " ".join(sentences(40))]


def change(file, **settings):
    file = Path(file)
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | settings))


def opened(folder, **settings):
    return tapeformer.load(folder, {"train.threads": 1} | settings, quiet=True)


def save_adapter(base, **options):
    """With every weight that it trains moved, so that leaving one out would show."""
    model = peft.get_peft_model(base, peft.LoraConfig(**{"r": 4, "target_modules": ["q_proj", "v_proj"]} | options))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.2 * torch.randn_like(weight)
    model.save_pretrained("adapter")
    return model.eval()


def assert_same_logits(theirs):
    expected = theirs(torch.tensor(IDS)).logits.detach().numpy()
    ours = opened("adapter")
    assert error(ours.logits(IDS), expected) < 1e-4
    merged = load(WRITER, tapeformer.export(ours, "hf", "merged", quiet=True))
    assert error(merged(torch.tensor(IDS)).logits.detach().numpy(), expected) < 1e-4


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"use_dora": True}),
        ("gpt2", {"use_dora": True, "target_modules": ["c_attn", "c_fc"]}),
        ("llama", {"alpha_pattern": {"q_proj": 2, r"^model\.layers\.1\..*v_proj": 30}, "use_rslora": True}),
        ("qwen2", {"lora_bias": True}),
        ("qwen2", {"bias": "all"}),
        ("llama", {"layers_to_transform": [1], "exclude_modules": ["v_proj"]}),
        ("llama", {"target_modules": r".*\.(up|o)_proj"}),
        ("llama", {"modules_to_save": ["embed_tokens"]}),
        ("llama", {"modules_to_save": ["lm_head"]}),
        ("llama", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("llama", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("llama", {"target_modules": ["embed_tokens"]}),
        ("gpt2", {"target_modules": ["lm_head", "wpe"]}),
    ],
)
def test_an_adapter_on_a_tied_base_gives_pefts_logits(kind, options):
    save_small(kind, WRITER, tie_word_embeddings=True)
    save_adapter(load(WRITER, "base"), **options)
    assert_same_logits(peft.PeftModel.from_pretrained(load(WRITER, "base"), "adapter").eval())


@pytest.mark.filterwarnings("ignore")
def test_an_adapter_with_added_tokens_brings_its_longer_table():
    tokenizer = save_small("llama", WRITER)
    tokenizer.add_tokens(["<tool>"])
    base = load(WRITER, "base")
    base.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    theirs = save_adapter(base, modules_to_save=["embed_tokens", "lm_head"])
    tokenizer.save_pretrained("adapter")
    assert_same_logits(theirs)
    assert opened("adapter").encode("<tool>") == [len(tokenizer) - 1]


def test_an_adapter_beside_its_base_is_applied_as_transformers_applies_it():
    save_small("llama", WRITER)
    save_adapter(load(WRITER, "base"))
    shutil.copytree("base", "adapter", dirs_exist_ok=True)
    shutil.rmtree("base")
    assert_same_logits(WRITER.from_pretrained("adapter").eval())


def test_an_adapters_other_settings_are_refused_by_name_without_its_weights():
    save_small("llama", WRITER)
    theirs = save_adapter(load(WRITER, "base"))
    file = Path("adapter/adapter_config.json")
    good = file.read_text()
    change(file, from_next_year=True)
    expected = theirs(torch.tensor(IDS)).logits.detach().numpy()
    assert error(opened("adapter", init_ignore="from_next_year").logits(IDS), expected) < 1e-4
    Path("adapter/adapter_model.safetensors").unlink()
    for key, settings in {
        "from_next_year": {"from_next_year": True},
        "init_lora_weights": {"init_lora_weights": "pissa_niter_4"},
        "trainable_token_indices": {"trainable_token_indices": [5]},
        "task_type": {"task_type": "QUESTION_ANS"},
        "revision": {"revision": "v2", "base_model_name_or_path": "example/base"},
    }.items():
        file.write_text(json.dumps(json.loads(good) | settings))
        with pytest.raises(tapeformer.InputError, match=key):
            opened("adapter")


@pytest.mark.filterwarnings("ignore")
def test_an_adapter_of_a_table_that_a_masked_lm_shares_is_refused():
    save_small("bert", transformers.AutoModelForMaskedLM)
    save_adapter(load(transformers.AutoModelForMaskedLM, "base"), target_modules=["word_embeddings"])
    with pytest.raises(tapeformer.InputError, match="word_embeddings"):
        opened("adapter")


FIRST, WHOLE, POOLING = "sentence_bert_config.json", "config_sentence_transformers.json", "1_Pooling/config.json"
PROMPTED = {"prompts": {"query": "the bird "}, "default_prompt_name": "query"}


def save_embedder(*stages, kind="bert"):
    save_small(kind, transformers.AutoModel)
    if kind == "bert":
        names = {"unk_token": "[UNK]", "cls_token": "[CLS]", "sep_token": "[SEP]", "mask_token": "[MASK]"}
        change("base/tokenizer_config.json", tokenizer_class="BertTokenizer", do_lower_case=False, **names)
    stages = [modules.Transformer("base", max_seq_length=64), modules.Pooling(32), *stages]
    SentenceTransformer(modules=stages).save("embedder", create_model_card=False)


@pytest.mark.parametrize(
    ("kind", "file", "settings"),
    [
        ("bert", FIRST, {"do_lower_case": True}),
        ("bert", FIRST, {"tokenizer_args": {"do_lower_case": True, "model_max_length": 9}}),
        ("bert", FIRST, {"processing_kwargs": {"text": {"max_length": 8}}}),
        ("bert", "sentence_roberta_config.json", {"max_seq_length": 8}),
        ("roberta", WHOLE, PROMPTED),
        ("roberta", POOLING, {"pooling_mode": "cls", "include_prompt": False}),
    ],
)
def test_an_embedder_and_its_export_give_the_vectors_of_sentence_transformers(kind, file, settings):
    save_embedder(modules.Normalize(), kind=kind)
    if file.startswith("sentence_roberta"):
        Path("embedder", FIRST).unlink()
    change(Path("embedder", file), **settings)
    expected = SentenceTransformer("embedder").encode(TEXTS)
    assert error(opened("embedder").embed(TEXTS), expected) < 1e-4
    again = SentenceTransformer(str(tapeformer.export("embedder", "hf", "again", quiet=True)))
    assert error(again.encode(TEXTS), expected) < 1e-4
    assert again[1].include_prompt == settings.get("include_prompt", True)


def test_an_embedders_other_settings_are_refused_by_name_without_its_weights():
    save_embedder(modules.Normalize(), kind="roberta")
    stages = json.loads(Path("embedder/modules.json").read_text())
    for name, changes in {
        "from_next_year": {POOLING: {"from_next_year": 1}},
        "query_length": {FIRST: {"query_length": 8}},
        "do_lower_case": {FIRST: {"do_lower_case": True}},
        "config_args": {FIRST: {"config_args": {"num_hidden_layers": 1}}},
        "truncate_dim": {WHOLE: {"truncate_dim": 8}},
        "model_type": {WHOLE: {"model_type": "SparseEncoder"}},
        "include_prompt": {WHOLE: PROMPTED, POOLING: {"include_prompt": False}},
        "module_input_name": {"2_Normalize/config.json": {"module_input_name": "token_embeddings"}},
        "custom.Pooling": [stages[0], stages[1] | {"type": "custom.Pooling"}],
        "Normalize is not supported": [stages[0], stages[2], stages[1]],
    }.items():
        shutil.copytree("embedder", name, ignore=shutil.ignore_patterns("*.safetensors"))
        folder = Path(name).rename(f"copy{len(list(Path().iterdir()))}")
        if isinstance(changes, list):
            (folder / "modules.json").write_text(json.dumps(changes))
        else:
            for file, settings in changes.items():
                change(folder / file, **settings)
        with pytest.raises(tapeformer.InputError, match=name):
            opened(folder)


def test_a_reranker_that_sentence_transformers_saved_gives_its_scores():
    save_small("bert", transformers.AutoModelForSequenceClassification, num_labels=1)
    CrossEncoder("base", max_length=16, activation_fn=torch.nn.Identity()).save("reranker")
    expected = CrossEncoder("reranker").predict([(TEXTS[0], TEXTS[2])])[0]
    assert abs(opened("reranker").predict([{"query": TEXTS[0], "passage": TEXTS[2]}])[0]["score"] - expected) < 1e-4
    change(Path("reranker", WHOLE), **PROMPTED)
    with pytest.raises(tapeformer.InputError, match="default_prompt_name"):
        opened("reranker")
