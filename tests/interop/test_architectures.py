"""MPNet, ModernBERT, GPT-NeoX and BART against transformers. test_tasks.py has their classifiers and taggers."""

import json
from pathlib import Path

import numpy as np
import peft
import pytest
import tapeformer
import torch
import transformers
from package import own_folders  # noqa: F401
from readers import error
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from small_models import assert_stepped, descend, load, save_small, sentences, write_rows
from test_adapters_and_embedders import assert_same_logits, change, opened, save_adapter

MASKED, WRITER = transformers.AutoModelForMaskedLM, transformers.AutoModelForCausalLM
TWO_STACKS, CLASSIFIER = transformers.AutoModelForSeq2SeqLM, transformers.AutoModelForSequenceClassification
AUTO = {"mpnet": MASKED, "modernbert": MASKED, "gpt_neox": WRITER, "bart": TWO_STACKS}
IDS = np.random.default_rng(0).integers(5, 280, (1, 128))  # long enough for every bucket of MPNet's bias
TEXTS, TARGETS = sentences(4, 1), sentences(4, 2)
PAIRS = [{"source": source, "target": target} for source, target in zip(TEXTS, TARGETS, strict=True)]
LOCAL, GLOBAL = "sliding_attention", "full_attention"


def logits_of(model, ids=IDS):
    """Of our model, or of transformers'."""
    if isinstance(model, tapeformer.Model):
        return model.logits(ids, decoder_ids=ids[:, :9] if model.config["model.family"] == "encoder_decoder" else None)
    more = {"decoder_input_ids": torch.tensor(ids[:, :9])} if model.config.is_encoder_decoder else {}
    return model(input_ids=torch.tensor(ids), **more).logits.detach().numpy()


def greedy(model, tokenizer, text, tokens=12, **options):
    inputs = tokenizer(text, return_tensors="pt", return_token_type_ids=False, **options)
    ids = model.generate(**inputs, max_new_tokens=tokens, num_beams=1, do_sample=False, forced_eos_token_id=None)[0]
    answer = ids if model.config.is_encoder_decoder else ids[inputs["input_ids"].shape[1] :]
    return tokenizer.decode(answer, skip_special_tokens=True, clean_up_tokenization_spaces=False)


def exported(model, out="hf"):
    return tapeformer.export(model, "hf", out, quiet=True)


def edit_tensors(edit):
    tensors = {name: tensor.clone() for name, tensor in load_file("base/model.safetensors").items()}
    save_file(edit(tensors), "base/model.safetensors", {"format": "pt"})


@pytest.mark.parametrize(
    ("kind", "options", "written"),
    [
        ("mpnet", {}, {}),
        ("modernbert", {}, {}),
        (
            "modernbert",
            {"layer_types": [LOCAL, LOCAL, GLOBAL], "tie_word_embeddings": False, "decoder_bias": False},
            {},
        ),
        ("modernbert", dict.fromkeys(["attention_bias", "mlp_bias", "norm_bias", "classifier_bias"], True), {}),
        ("modernbert", dict.fromkeys(["hidden_activation", "classifier_activation"], "gelu_pytorch_tanh"), {}),
        # As transformers 4 wrote it.
        (
            "modernbert",
            {},
            {"layer_types": None, "rope_parameters": None, "global_attn_every_n_layers": 2}
            | {"global_rope_theta": 700.0, "local_rope_theta": 30.0},
        ),
        ("gpt_neox", {}, {}),
        ("gpt_neox", {"use_parallel_residual": False, "rotary_pct": 1.0, "tie_word_embeddings": True}, {}),
        ("gpt_neox", {"hidden_act": "gelu_fast"}, {"rope_parameters": None, "rotary_pct": 0.4, "rotary_emb_base": 50}),
        ("bart", {}, {}),
        ("bart", {"scale_embedding": True, "activation_function": "relu"}, {}),
    ],
)
def test_an_import_and_its_export_give_the_logits_of_transformers(kind, options, written):
    save_small(kind, AUTO[kind], **options)
    change("base/config.json", **written)
    if kind == "bart":
        edit_tensors(lambda tensors: tensors | {"final_logits_bias": torch.randn_like(tensors["final_logits_bias"])})
    expected, ours = logits_of(load(AUTO[kind], "base")), opened("base")
    assert error(logits_of(ours), expected) < 1e-4
    again = load(AUTO[kind], exported(ours))
    assert again.config.model_type == kind and error(logits_of(again), expected) < 1e-4


@pytest.mark.parametrize(
    ("kind", "key", "value"),
    [
        ("mpnet", "relative_attention_num_buckets", 64),
        ("modernbert", "mlp_bias", True),
        ("modernbert", "classifier_activation", "silu"),
        ("modernbert", "classifier_pooling", "max"),
        ("gpt_neox", "attention_bias", False),
        ("gpt_neox", "rope_scaling", {"type": "linear", "factor": 2.0}),
        ("bart", "encoder_ffn_dim", 7),
    ],
)
def test_a_setting_that_we_lack_is_refused_by_name(kind, key, value):
    Path("base").mkdir()
    change("base/config.json", **transformers.AutoConfig.for_model(kind).to_diff_dict() | {key: value})
    with pytest.raises(tapeformer.InputError, match=key):
        opened("base")


ROPE = {"positions": "rope", "activation": "gelu", "rope_fraction": 0.5, "parallel_residual": True}
MODERN = {"family": "encoder", "positions": "rope", "activation": "geglu_exact", "embedding_norm": True}
MODERN |= {"first_norm": False, "bias": False, "rope_base": [900, 40], "window": [0, 3]}
POST = {"norm_placement": "post", "embedding_norm": True, "activation": "gelu"}


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("gpt_neox", ROPE | {"bias": False, "layer_scale": 0.5}),
        ("modernbert", MODERN),
        ("modernbert", MODERN | {"window": [0, 200]}),
        ("bart", POST | {"family": "encoder_decoder", "encoder_layers": 1}),
        # Its token 1 is no padding, and MPNet would give it no position.
        ("tapeformer", POST | {"family": "encoder", "relative_bias": True}),
    ],
)
def test_a_model_of_our_own_goes_out_as_the_type_that_fits(kind, keys):
    sizes = {"vocab_size": 280, "width": 16, "heads": 2, "layers": 3, "context": 128}
    ours, noise = tapeformer.Model({"model": sizes | keys, "train.threads": 1}), np.random.default_rng(0)
    ours.assign({name: x + 0.2 * noise.normal(size=x.shape) for name, x in ours.parameters().items()})
    folder = exported(ours)
    assert json.loads((folder / "config.json").read_text())["model_type"] == kind
    if kind in AUTO:
        assert error(logits_of(load(AUTO[kind], folder)), logits_of(ours)) < 1e-4


@pytest.mark.parametrize(("kind", "pooling"), [("mpnet", "mean"), ("modernbert", "cls")])
def test_an_embedder_has_the_vectors_and_the_gradient_of_sentence_transformers(kind, pooling):
    save_small(kind, transformers.AutoModel, "bare")
    theirs = SentenceTransformer(modules=[modules.Transformer("bare"), modules.Pooling(32, pooling)]).eval()
    theirs.save("base", create_model_card=False)
    change("base/config.json", architectures=[type(theirs[0].auto_model).__name__.replace("Model", "ForMaskedLM")])
    assert error(opened("base").embed(TEXTS), theirs.encode(TEXTS)) < 1e-5
    assert error(SentenceTransformer(str(exported("base"))).encode(TEXTS), theirs.encode(TEXTS)) < 1e-5
    anchors, positives = (theirs(theirs.preprocess(texts))["sentence_embedding"] for texts in (TEXTS, TARGETS))
    scores = 20 * torch.cosine_similarity(anchors[:, None], positives[None], dim=-1)
    torch.nn.functional.cross_entropy(scores, torch.arange(len(TEXTS))).backward()
    run = descend([{"anchor": a, "positive": b} for a, b in zip(TEXTS, TARGETS, strict=True)], {})
    tuned = SentenceTransformer(str(exported(run)))
    assert_stepped(theirs[0].auto_model, tuned[0].auto_model)
    assert error(run.model.embed(TEXTS), tuned.encode(TEXTS)) < 1e-4


@pytest.mark.parametrize("pooling", ["first", "mean"])
def test_a_modernbert_classifier_starts_from_the_transform_of_the_masked_lm(pooling):
    tokenizer = save_small("modernbert", MASKED)
    rows = [{"text": text, "label": "ab"[n % 2]} for n, text in enumerate(TEXTS)]
    run = descend(rows, {"objective.kind": "classify", "optimizer.lr": 0, "model.pooling": pooling})
    tuned = load(CLASSIFIER, exported(run))
    assert tuned.config.classifier_pooling == pooling.replace("first", "cls")
    assert torch.equal(tuned.head.dense.weight, load(MASKED, "base").head.dense.weight)
    expected = tuned(**tokenizer(TEXTS[0], return_tensors="pt")).logits.detach().numpy()
    assert error(run.model.logits(TEXTS[0]), expected) < 1e-5


def test_a_modernbert_classifier_pools_as_its_base_says_and_resumes_so():
    save_small("modernbert", MASKED)
    rows = write_rows("rows.jsonl", [{"text": text, "label": "ab"[n % 2]} for n, text in enumerate(sentences(20))])
    settings = {"init_from": "base", "data.path": rows, "train.steps": 3, "lora.rank": 2}
    tapeformer.train("tasks/classify", settings, "run", stop_after=1, quiet=True)
    run = tapeformer.train("tasks/classify", settings, "run", resume=True, quiet=True)
    assert run.model.config["model.pooling"] == "mean"
    other = tapeformer.train("tasks/classify", settings | {"model.pooling": "first"}, "other", quiet=True)
    with pytest.raises(tapeformer.InputError, match="another model.pooling"):
        tapeformer.export(other, "peft", "adapter")


def test_gpt_neox_writes_the_text_of_transformers_and_has_its_gradient():
    tokenizer = save_small("gpt_neox", WRITER)
    theirs, ours = load(WRITER, "base"), opened("base")
    prompts = [tokenizer(text).input_ids for text in TEXTS]
    for prompt, answer in zip(prompts, ours.generate(prompts, 12, temperature=0), strict=True):
        expected = theirs.generate(torch.tensor([prompt]), max_new_tokens=12, do_sample=False)[0, len(prompt) :]
        assert answer == [token for token in expected.tolist() if token != tokenizer.eos_token_id]
    ids = torch.tensor(IDS[:, :20])
    theirs(ids, labels=ids).loss.backward()
    IDS[0, :20].astype(np.uint16).tofile("ids.bin")
    settings = {"optimizer": {"name": "sgd", "lr": 1, "momentum": 0, "weight_decay": 0, "clip_norm": 0}}
    settings |= {"schedule": {"warmup_steps": 0, "decay": "constant"}, "data.format": "ids16", "model.context": 19}
    settings |= {"init_from": "base", "train": {"steps": 1, "batch_size": 1, "precision": "f32"}}
    run = tapeformer.train(settings, None, "run", data="ids.bin", validation="ids.bin", quiet=True)
    assert_stepped(theirs, load(WRITER, exported(run)))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"lora_bias": True}])
def test_an_adapter_of_the_fused_qkv_of_gpt_neox_is_merged_in_its_order_of_rows(options):
    save_small("gpt_neox", WRITER)
    assert_same_logits(
        save_adapter(
            load(WRITER, "base"), target_modules=["query_key_value", "embed_in"][: 1 + (not options)], **options
        )
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", AUTO)
def test_a_lora_run_gives_peft_its_logits(kind):
    auto = CLASSIFIER if AUTO[kind] is MASKED else AUTO[kind]
    save_small(kind, AUTO[kind])
    rows = [{"text": text, "label": "ab"[n % 2]} for n, text in enumerate(sentences(8, longest=20))]
    settings = {"lora.rank": 2, "optimizer.lr": 0.3} | {
        CLASSIFIER: {"objective.kind": "classify"},
        WRITER: {"model.context": 8},
        TWO_STACKS: {},
    }[auto]
    run = descend(PAIRS if kind == "bart" else rows, settings, steps=3)
    adapter = tapeformer.export(run, "peft", "adapter", quiet=True)
    ours, short = run.model, IDS[:, :8]
    theirs = peft.PeftModel.from_pretrained(auto.from_pretrained("base"), adapter).eval()
    assert error(logits_of(theirs, short), logits_of(ours, short)) < 1e-4
    assert error(logits_of(opened(adapter), short), logits_of(ours, short)) < 1e-4
    with theirs.disable_adapter():
        assert error(logits_of(theirs, short), logits_of(ours, short)) > 1e-2


SUMMARIES = {"forced_bos_token_id": 0, "min_length": 9, "no_repeat_ngram_size": 2}
SUMMARIES |= {"num_beams": 4, "length_penalty": 2.0, "early_stopping": True, "forced_eos_token_id": 2}


def test_bart_reads_and_writes_its_start_token_as_transformers_does():
    tokenizer = save_small("bart", TWO_STACKS)
    change("base/generation_config.json", **SUMMARIES, suppress_tokens=[1, 3, 4], _from_model_config=False)
    theirs, ours = load(TWO_STACKS, "base"), opened("base")
    expected = [greedy(theirs, tokenizer, text) for text in TEXTS]
    assert ours.generate(TEXTS, 12, temperature=0) == expected and all(expected)
    assert [line["answer"] for line in ours.predict(TEXTS, 12)] == expected
    long = ". ".join(sentences(60))
    cropped = greedy(theirs, tokenizer, long, truncation=True, max_length=130)
    assert ours.predict([long], 12) == [{"answer": cropped, "truncated": True}]

    inputs = tokenizer(TEXTS, text_target=TARGETS, padding=True, return_tensors="pt")
    inputs["labels"][inputs["labels"] == tokenizer.pad_token_id] = -100
    theirs(**inputs).loss.backward()
    run = descend(PAIRS, {})
    tuned, its_tokenizer = load(TWO_STACKS, exported(run)), transformers.AutoTokenizer.from_pretrained("hf")
    assert_stepped(theirs, tuned)
    assert {key: getattr(tuned.generation_config, key) for key in SUMMARIES} == SUMMARIES
    assert its_tokenizer(TEXTS).input_ids == tokenizer(TEXTS).input_ids
    assert tapeformer.load(run.folder).generate(TEXTS[0], 12, temperature=0) == greedy(tuned, its_tokenizer, TEXTS[0])


@pytest.mark.parametrize(
    "rules",
    [
        SUMMARIES,
        {"length_penalty": 2.0, "repetition_penalty": 1.3},
        {"length_penalty": 0.5, "early_stopping": "never", "min_length": 3},
        {"length_penalty": 1.5, "early_stopping": "never"},
        {"length_penalty": -1.0, "min_length": 5},
    ],
)
def test_a_model_that_sets_its_beam_search_writes_what_transformers_does(rules):
    tokenizer = save_small("bart", TWO_STACKS, max_position_embeddings=24)
    texts = sentences(12, 3, 4)
    # So that answers end, and at several lengths.
    edit_tensors(lambda tensors: tensors | {"final_logits_bias": 3 * torch.eye(len(tokenizer))[[2]]})
    unread = [1, 3, 4, *(n for n in range(len(tokenizer)) if not tokenizer.decode([n]).isascii())]
    change("base/generation_config.json", **rules, suppress_tokens=unread, _from_model_config=False)
    theirs, inputs = load(TWO_STACKS, "base"), tokenizer(texts, padding=True, return_tensors="pt")

    def search(**options):
        ids = theirs.generate(**inputs, num_beams=3, max_new_tokens=24, forced_eos_token_id=None, **options)
        return tokenizer.batch_decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    assert opened("base").translate(texts, 3) == search() != search(length_penalty=1.0, early_stopping=False)


@pytest.mark.filterwarnings("ignore")
def test_a_bart_as_the_published_ones_are_stored():
    """With the table under another name, no bias, its settings in config.json, and no row for its last token."""
    tokenizer = save_small("bart", TWO_STACKS)
    expected = logits_of(load(TWO_STACKS, "base"))
    tokenizer.add_special_tokens({"mask_token": "<mask>"})
    tokenizer.backend_tokenizer.save("base/tokenizer.json")
    for name in ("generation_config.json", "tokenizer_config.json"):
        Path("base", name).unlink()
    change("base/config.json", **SUMMARIES, architectures=["BartModel"])
    edit_tensors(
        lambda tensors: {
            name.removeprefix("model.").replace("shared", "decoder.embed_tokens"): tensor
            for name, tensor in tensors.items()
            if name != "final_logits_bias"
        }
    )
    assert error(logits_of(opened("base")), expected) < 1e-4
    tuned = load(TWO_STACKS, exported(descend(PAIRS, {"optimizer.lr": 0})))
    assert error(logits_of(tuned), expected) < 1e-4
    assert {key: getattr(tuned.generation_config, key) for key in SUMMARIES} == SUMMARIES
    assert transformers.AutoTokenizer.from_pretrained("hf")(TEXTS).input_ids == tokenizer(TEXTS).input_ids


PROSE = (
    "The harbour ferry stopped running on Tuesday after a storm damaged its pier, the city council said. Repairs will "
    "take six weeks and cost about $2.4 million. Until then, buses will carry commuters around the bay every twenty "
    "minutes. Shop owners near the pier fear that they will lose most of their summer trade, and have asked for help."
)
SAMPLES = [PROSE, "Héllo,  wörld! 你好\n\n    x = 1", 3 * PROSE]


def tune(config, name, rows, **settings):
    file = write_rows("rows.jsonl", rows)
    settings |= {"init_from": f"hf:{name}", "train.steps": 2, "train.batch_size": 2, "train.precision": "f32"}
    return tapeformer.train(config, settings, "run", data=file, validation=file, quiet=True)


@pytest.mark.large
def test_all_mpnet_base():
    name = "sentence-transformers/all-mpnet-base-v2"
    before = SentenceTransformer(name).encode(SAMPLES)
    assert (found := error(opened(f"hf:{name}").embed(SAMPLES), before)) < 1e-5
    run = tune("tasks/embed", name, [{"anchor": a, "positive": b} for a, b in zip(TEXTS, TARGETS, strict=True)])
    after = SentenceTransformer(str(exported(run))).encode(SAMPLES)
    assert (tuned := error(run.model.embed(SAMPLES), after)) < 1e-5 < error(before, after)
    print(found, tuned)


@pytest.mark.large
def test_modernbert_base():
    name = "answerdotai/ModernBERT-base"
    tokenizer, ours = transformers.AutoTokenizer.from_pretrained(name), opened(f"hf:{name}")
    for text in SAMPLES:
        assert ours.encode(text) == tokenizer(text).input_ids
    ids = np.array([tokenizer(SAMPLES[2]).input_ids])
    assert (found := error(logits_of(ours, ids), logits_of(MASKED.from_pretrained(name), ids))) < 2e-3
    assert ours.fill("The capital of France is [MASK].")[0][0][0] == " Paris"
    run = tune("tasks/classify", name, [{"text": text, "label": "ab"[n % 2]} for n, text in enumerate(TEXTS)])
    assert (tuned := error(logits_of(run.model, ids), logits_of(load(CLASSIFIER, exported(run)), ids))) < 1e-4
    print(found, tuned)


@pytest.mark.large
def test_a_tagger_from_modernbert_base_reads_its_words_in_transformers_too():
    """Its tokenizer has a token for each run of spaces, and is of the plain class."""
    rows = [{"tokens": text.split(), "tags": ["B-X"] + ["O"] * text.count(" ")} for text in TEXTS]
    run = tune("tasks/tag", "answerdotai/ModernBERT-base", rows)
    theirs = load(transformers.AutoModelForTokenClassification, exported(run))
    ids = np.array([transformers.AutoTokenizer.from_pretrained("hf")(TEXTS[0]).input_ids])
    assert ids[0].tolist() == run.model.encode(" " + TEXTS[0])
    assert error(logits_of(run.model, ids), logits_of(theirs, ids)) < 1e-4


@pytest.mark.large
def test_pythia():
    name = "EleutherAI/pythia-70m"
    ours = opened(f"hf:{name}")
    for folder in (name, "hf"):
        if folder == "hf":
            ours = tune(
                "fine-tune", name, [{"text": f"{n}. {PROSE}"} for n in range(400)], **{"model.context": 128}
            ).model
            exported(ours)
        theirs = WRITER.from_pretrained(folder, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        assert [ours.encode(text) for text in SAMPLES] == tokenizer(SAMPLES).input_ids
        ids = np.array([ours.encode(PROSE)])
        found = logits_of(ours, ids)
        # In f32, transformers itself is about 0.01 off for this model, so both are held to f64.
        exact = logits_of(WRITER.from_pretrained(folder, dtype=torch.float64), ids)[..., : found.shape[-1]]
        rough = error(logits_of(theirs, ids)[..., : found.shape[-1]], exact)
        assert error(found, exact) < 3 * rough
        assert ours.generate(PROSE, 40, temperature=0) == greedy(theirs, tokenizer, PROSE, 40)
        print(error(found, exact), rough)


@pytest.mark.large
def test_bart_large_cnn():
    name = "facebook/bart-large-cnn"
    ours = opened(f"hf:{name}")
    for folder in (name, "hf"):
        if folder == "hf":
            ours = tune({"lora.rank": 4, "model.context": 128, "train.sample_tokens": 0}, name, PAIRS).model
            exported(ours)
        theirs, tokenizer = TWO_STACKS.from_pretrained(folder), transformers.AutoTokenizer.from_pretrained(folder)
        ids = np.array([tokenizer(PROSE).input_ids])
        assert (found := error(logits_of(ours, ids), logits_of(theirs, ids))) < 1e-3
        text = ours.generate(PROSE, 70, temperature=0)
        assert text == greedy(theirs, tokenizer, PROSE, 70)
        assert theirs.generation_config.num_beams == 4 and theirs.generation_config.length_penalty == 2
        ids = theirs.generate(**tokenizer(PROSE, return_tensors="pt"))[0]
        summary = tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        assert ours.translate([PROSE]) == [summary]
        print(found, text)


def test_a_modernbert_head_is_fitted_through_its_transform():
    save_small("modernbert", MASKED)
    rows = [{"text": text, "label": "ab"["cat" in text]} for text in dict.fromkeys(sentences(24))]
    settings = {"init_from": "base", "train.steps": 1, "optimizer": {"lr": 0, "head_lr": 0}}
    model = tapeformer.train("tasks/classify", settings, data=rows, quiet=True).model
    right = sum(line["label"] == row["label"] for line, row in zip(model.predict(rows), rows, strict=True))
    assert right >= 0.85 * len(rows)
