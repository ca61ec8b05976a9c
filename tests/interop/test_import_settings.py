"""Each key and tensor of a transformers folder gives transformers' answer here, or is refused by name."""

import json
import shutil
from pathlib import Path

import pytest
import tapeformer
import torch
import transformers
from package import own_folders  # noqa: F401
from safetensors.torch import load_file, save_file
from small_models import WORDS, sentences, write_rows
from test_import import save_random
from tokenizers.implementations import ByteLevelBPETokenizer

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
DENSE = SIZES | {"intermediate_size": 24, "num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 64}
ENCODER = SIZES | {"intermediate_size": 24, "max_position_embeddings": 32}
STACKS = {"d_model": 16, "decoder_start_token_id": 0, "max_position_embeddings": 64} | {
    f"{stack}_{key}": size
    for stack in ("encoder", "decoder")
    for key, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 24}.items()
}
CLASSES = {
    "LlamaForCausalLM": DENSE,
    "Qwen2ForCausalLM": DENSE,
    "Gemma3ForCausalLM": DENSE | {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]},
    "GPT2LMHeadModel": SIZES,
    "GPT2ForQuestionAnswering": SIZES,
    "GPT2ForSequenceClassification": SIZES | {"n_positions": 32, "num_labels": 3},
    "BertForMaskedLM": ENCODER,
    "RobertaForMaskedLM": ENCODER | {"pad_token_id": 1},
    "BertForSequenceClassification": ENCODER | {"num_labels": 3},
    "BertForQuestionAnswering": ENCODER,
    "BertForMultipleChoice": ENCODER,
    "BertForNextSentencePrediction": ENCODER,
    "T5ForConditionalGeneration": {"d_model": 16, "num_layers": 1, "num_heads": 2, "d_kv": 8, "d_ff": 24}
    | {"decoder_start_token_id": 0},
    "PegasusForConditionalGeneration": STACKS,
}
LLAMA, QWEN, GEMMA, GPT2 = "LlamaForCausalLM", "Qwen2ForCausalLM", "Gemma3ForCausalLM", "GPT2LMHeadModel"
BERT, T5, PEGASUS = "BertForMaskedLM", "T5ForConditionalGeneration", "PegasusForConditionalGeneration"
BERT_LABELS, GPT2_LABELS = "BertForSequenceClassification", "GPT2ForSequenceClassification"
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}
IDS = list(range(5, 17))
LONG = " ".join(sentences(12))


def tokenizer_for(name):
    if name.startswith("Bert"):
        names = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "猫", *WORDS]
        return transformers.BertTokenizer({name: n for n, name in enumerate(names)}, do_lower_case=False)
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator(sentences(50), 300, special_tokens=["<|endoftext|>"], show_progress=False)
    model = json.loads(trained.to_str())["model"]
    return transformers.GPT2Tokenizer(model["vocab"], [tuple(pair) for pair in model["merges"]])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Copies a small model of that class to the folder `model`, and adds keys to its files."""
    root = tmp_path_factory.mktemp("classes")

    def copy(name, **files):
        if not (root / name).exists():
            maker, tokenizer = getattr(transformers, name), tokenizer_for(name)
            ids = {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
            model = maker(maker.config_class(**ids | CLASSES[name]))
            torch.manual_seed(1)
            for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
                weight.data = 0.4 * torch.randn_like(weight)
            model.save_pretrained(root / name)
            tokenizer.model_max_length = 32
            tokenizer.save_pretrained(root / name)
        shutil.copytree(root / name, "model")
        for stem, keys in files.items():
            path = Path("model", stem + ".json")
            path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | keys))

    return copy


def add_tensors(**tensors):
    file = "model/model.safetensors"
    stored = {name: tensor.clone() for name, tensor in load_file(file).items()}
    added = {name: stored[like].clone() if isinstance(like, str) else like for name, like in tensors.items()}
    save_file(stored | added, file, {"format": "pt"})


def load(path="model", **settings):
    return tapeformer.load(path, {"train.threads": 1} | settings, quiet=True)


def assert_same_logits(name, ours):
    theirs = getattr(transformers, name).from_pretrained("model")
    second = IDS if theirs.config.is_encoder_decoder else None
    expected = theirs(torch.tensor([IDS]), **({"decoder_input_ids": torch.tensor([IDS])} if second else {})).logits
    assert abs(ours.logits(IDS, decoder_ids=second) - expected.detach().numpy()).max() < 1e-4


def fine_tune(settings):
    rows = write_rows("rows.jsonl", [{"text": text, "label": "ab"[n % 2]} for n, text in enumerate(sentences(8))])
    config = {"init_from": "model", "objective.kind": "classify", "train": {"steps": 1, "threads": 1}}
    return tapeformer.train(config, settings, "run", data=rows, validation=rows)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        (LLAMA, {"rope_scaling": LLAMA3 | {"rope_type": "llama3", "rope_theta": 50.0}}),
        (LLAMA, {"rope_parameters": LLAMA3 | {"type": "llama3"}, "rope_theta": 50.0}),
        (LLAMA, {"is_llama_config": True, "rope_interleaved": False, "pretraining_tp": 1, "is_causal": True}),
        (LLAMA, {"transformers.js_config": {"dtype": "q4"}, "unsloth_fixed": True, "a_new_key": None}),
        (QWEN, {"sliding_window": 4, "max_window_layers": 1, "use_mrope": False, "rope_scaling": None}),
        (GEMMA, {"cache_implementation": "hybrid", "_sliding_window_pattern": 6, "hidden_act": "relu"}),
        (GPT2, {"n_ctx": 8, "n_special": 0, "summary_type": "cls_index", "num_hidden_layers": 2, "hidden_dim": 3}),
        (BERT, {"directionality": "bidi", "pooler_type": "first", "output_past": True, "pruned_heads": {}}),
        (T5, {"scale_decoder_outputs": False, "task_specific_params": {"a": {"prefix": "b"}}, "hidden_size": 16}),
        (PEGASUS, {"normalize_before": False, "static_position_embeddings": True, "num_beams": 8, "min_length": 3}),
    ],
)
def test_a_known_key_gives_transformers_logits(saved, name, keys):
    saved(name, config=keys)
    assert_same_logits(name, load())


@pytest.mark.parametrize(
    ("name", "file", "key", "value"),
    [
        (LLAMA, "config", "a_new_key", 1),
        (LLAMA, "config", "is_causal", False),
        (LLAMA, "config", "rope_parameters", {"type": "linear", "factor": 4.0}),
        (LLAMA, "config", "rope_parameters", {"rope_theta": 1e4, "a_new_key": 1}),
        (LLAMA, "config", "per_layer_config", {"0": {"rms_norm_eps": 1.0}}),
        (LLAMA, "config", "transformers_weights", "other.safetensors"),
        (QWEN, "config", "layer_types", ["sliding_attention"] * 2),
        (GEMMA, "config", "rope_parameters", {"sliding_attention": {"type": "linear", "factor": 4.0}}),
        (GPT2, "config", "num_attention_heads", 4),
        (T5, "config", "is_causal", True),
        (T5, "config", "is_encoder_decoder", False),
        ("RobertaForMaskedLM", "config", "hidden_act", "relu"),
        (BERT_LABELS, "config", "sentence_transformers", {"activation_fn": "torch.nn.modules.activation.Tanh"}),
        (BERT, "tokenizer_config", "split_special_tokens", True),
        (BERT, "tokenizer_config", "a_new_key", "x"),
        (BERT, "special_tokens_map", "a_new_key", "x"),
        (GPT2, "generation_config", "a_new_key", 0.5),
        (GPT2, "generation_config", "sequence_bias", [[[5], 9.0]]),
    ],
)
def test_any_other_key_is_refused_before_the_weights_are_needed(saved, name, file, key, value):
    saved(name, **{file: {key: value}})
    Path("model/model.safetensors").rename("weights")
    with pytest.raises(tapeformer.InputError, match=rf"{file}\.json.* {key}"):
        load()


def test_init_ignore_vouches_for_keys_and_tensors_everywhere(saved):
    saved(BERT, config={"new_a": 1}, tokenizer_config={"new_b": 1})
    add_tensors(**{"bert.encoder.extra.weight": torch.ones(3)})
    with pytest.raises(tapeformer.InputError, match="new_b"):
        load(init_ignore="new_a")
    with pytest.raises(tapeformer.InputError, match=r"bert\.encoder\.extra\.weight"):
        fine_tune({"init_ignore": "new_*"})
    vouched = ["new_a", "new_b", "*.extra.*"]
    assert_same_logits(BERT, load(init_ignore=vouched))
    run = fine_tune({"init_ignore": vouched})
    # The export describes what was computed, so it needs no vouching.
    tapeformer.export(run.folder, "hf", "export", quiet=True)
    assert load("export").predict(["the cat"]) == load(run.folder).predict(["the cat"])


@pytest.mark.parametrize(
    ("name", "tensor", "like"),
    [
        (BERT, "cls.predictions.decoder.weight", "bert.embeddings.word_embeddings.weight"),
        (BERT, "cls.predictions.decoder.bias", "cls.predictions.bias"),
        (T5, "encoder.embed_tokens.weight", "shared.weight"),
        (PEGASUS, "lm_head.weight", "model.shared.weight"),
    ],
)
def test_a_copy_of_a_tensor_must_equal_it(saved, name, tensor, like):
    saved(name)
    add_tensors(**{tensor: like})
    assert_same_logits(name, load())
    add_tensors(**{tensor: load_file("model/model.safetensors")[like] + 1})
    with pytest.raises(tapeformer.InputError, match=f"{tensor} differs from {like}"):
        load()


def test_a_stored_head_unties_a_decoder(saved):
    saved(GPT2)
    add_tensors(**{"lm_head.weight": load_file("model/model.safetensors")["transformer.wte.weight"].flip(0)})
    assert_same_logits(GPT2, load())


@pytest.mark.parametrize(
    ("name", "tensor", "shape"),
    [
        (PEGASUS, "model.encoder.embed_positions.weight", (64, 16)),
        (LLAMA, "model.layers.2.input_layernorm.weight", (16,)),
        (LLAMA, "model.layers.0.self_attn.q_proj.weight_scale", (1,)),
        (GPT2_LABELS, "score.bias", (3,)),
    ],
)
def test_any_other_tensor_is_refused(saved, name, tensor, shape):
    saved(name)
    add_tensors(**{tensor: torch.ones(shape)})
    with pytest.raises(tapeformer.InputError, match=tensor):
        load()


@pytest.mark.parametrize(
    "name",
    ["BertForQuestionAnswering", "BertForMultipleChoice", "BertForNextSentencePrediction", "GPT2ForQuestionAnswering"],
)
def test_a_head_that_we_lack_gives_no_answers_and_is_dropped_for_training(saved, name, capfd):
    saved(name)
    model = load()
    model.save("copy.ckpt")
    for ask in (
        lambda: model.predict(["the cat"]),
        lambda: model.logits(IDS),
        lambda: model.generate("the"),
        lambda: load("copy.ckpt").predict(["the cat"]),
    ):
        with pytest.raises(tapeformer.InputError, match=name):
            ask()
    assert model.embed(["the cat"]).shape == (1, 16)
    run = fine_tune({})
    assert f"({name}) is not supported, so it is dropped" in "".join(capfd.readouterr())
    assert set(load(run.folder).predict(["the cat"])[0]["scores"]) == {"a", "b"}


@pytest.mark.parametrize(
    ("name", "file", "keys", "row"),
    [
        (BERT_LABELS, "tokenizer_config", {"do_lower_case": True}, {"text": "The Cat"}),
        (BERT_LABELS, "tokenizer_config", {"strip_accents": True}, {"text": "thé cat"}),
        (BERT_LABELS, "tokenizer_config", {"tokenize_chinese_chars": False}, {"text": "cat猫"}),
        (BERT_LABELS, "tokenizer_config", {"cls_token": "[MASK]", "unk_token": "[PAD]"}, {"text": "a cat"}),
        (BERT_LABELS, "tokenizer_config", {"extra_special_tokens": ["cat"]}, {"text": "thecat"}),
        (BERT_LABELS, "tokenizer_config", {"truncation_side": "left"}, {"text": LONG, "text_pair": LONG[:90]}),
        (BERT_LABELS, "tokenizer_config", {"model_max_length": 8}, {"text": LONG}),
        (BERT_LABELS, "tokenizer_config", {"model_input_names": ["input_ids"]}, {"text": "cat", "text_pair": "dog"}),
        (BERT_LABELS, "config", {"problem_type": "multi_label_classification"}, {"text": "the cat"}),
        (BERT_LABELS, "config", {"problem_type": "regression"}, {"text": "the cat"}),
        (GPT2_LABELS, "tokenizer_config", {"add_prefix_space": True}, {"text": "the cat"}),
        (GPT2_LABELS, "config", {"pad_token_id": 0}, {"text": "the cat<|endoftext|>"}),
    ],
)
def test_a_classifier_gives_the_scores_of_the_pipeline(saved, name, file, keys, row):
    saved(name, **{file: keys})
    pipeline = transformers.pipeline("text-classification", "model")
    theirs = pipeline([row if len(row) > 1 else row["text"]], top_k=None, truncation=True)[0]
    load().save("copy.ckpt")
    for path in ("model", "copy.ckpt"):
        ours = load(path).predict([row])[0]["scores"]
        assert ours == pytest.approx({each["label"]: each["score"] for each in theirs}, abs=1e-4), path


@pytest.mark.parametrize("name", [GPT2, PEGASUS])
@pytest.mark.parametrize(
    "rule",
    [
        lambda plain: {"repetition_penalty": 3.0},
        lambda plain: {"no_repeat_ngram_size": 2},
        lambda plain: {"suppress_tokens": plain[1:2]},
        lambda plain: {"begin_suppress_tokens": plain[:1]},
        lambda plain: {"bad_words_ids": [plain[1:3]]},
        lambda plain: {"eos_token_id": plain[1], "min_new_tokens": 4},
        lambda plain: {"eos_token_id": plain[1], "min_length": 5},
        lambda plain: {"forced_bos_token_id": 9},
    ],
)
def test_greedy_decoding_follows_the_generation_config(saved, name, rule):
    saved(name)

    def generate():
        model = getattr(transformers, name).from_pretrained("model")
        ids = model.generate(torch.tensor([[7]]), max_new_tokens=12, forced_eos_token_id=None)[0, 1:].tolist()
        return ids[:-1] if ids[-1] == model.generation_config.eos_token_id else ids

    plain = generate()
    path = Path("model/generation_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | rule(plain) | {"_from_model_config": False}))
    expected = generate()
    assert expected != plain
    assert list(load().generate([7], tokens=12, temperature=0)) == expected


def test_the_settings_of_speech_are_followed_or_refused():
    sizes = {key: size for key, size in STACKS.items() if key != "max_position_embeddings"}
    ids = {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0, "begin_suppress_tokens": None}
    tokenizer = tokenizer_for(GPT2)
    names = ["startoftranscript", "en", "de", "translate", "transcribe", "notimestamps"]
    tokenizer.add_tokens([f"<|{name}|>" for name in names], special_tokens=True)
    start = len(tokenizer) - len(names)
    config = transformers.WhisperConfig(**sizes | ids | {"decoder_start_token_id": start}, vocab_size=len(tokenizer))
    save_random(transformers.AutoModelForSpeechSeq2Seq, config, "model")
    tokenizer.save_pretrained("model")
    for keys in ({"language": "German"}, {"language": "<|de|>"}, {"forced_decoder_ids": [[1, start + 2]]}):
        Path("model/generation_config.json").write_text(json.dumps(keys))
        assert load().config["objective.language"] == "de"
    for keys in ({"language": "french"}, {"task": "translate"}, {"forced_decoder_ids": [[2, start + 3]]}):
        Path("model/generation_config.json").write_text(json.dumps(keys))
        with pytest.raises(tapeformer.InputError, match=next(iter(keys))):
            load()
    Path("model/generation_config.json").unlink()
    transformers.WhisperFeatureExtractor().save_pretrained("model")
    assert load().config["model.mel_bins"] == 80
    transformers.WhisperFeatureExtractor(hop_length=320).save_pretrained("model")
    with pytest.raises(tapeformer.InputError, match="hop_length: 320"):
        load()
