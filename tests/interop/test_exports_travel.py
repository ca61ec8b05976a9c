"""All that decided a model's answers in training reaches the reader of its export, or the export is refused."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import peft
import pytest
import tapeformer
import tokenizers
import torch
import transformers
from package import own_folders, train  # noqa: F401
from readers import error
from sentence_transformers import CrossEncoder, SentenceTransformer
from small_models import TEMPLATE, descend, load, save_small, sentences
from test_adapters_and_embedders import PROMPTED, TEXTS, WHOLE, change, opened, save_embedder
from test_speech import WHISPER, save_whisper, write_clips

WRITER = transformers.AutoModelForCausalLM
LINES = sentences(6)
CHATS = [{"prompt": line, "completion": "the cat"} for line in LINES]
PAIRS = [{"query": line, "positive": other} for line, other in zip(LINES, sentences(6, 2), strict=True)]
LORA = {"objective.kind": "chat", "lora.rank": 2, "optimizer.lr": 0.1}


def export(model, form, out=None, **options):
    return str(tapeformer.export(model, form, out or form, quiet=True, **options))


def onnx_outputs(model, *inputs, **options):
    """As a server does: with the graph, the tokenizer.json beside it, and nothing else."""
    session = onnxruntime.InferenceSession(export(model, "onnx", "m.onnx"))
    given = tokenizers.Tokenizer.from_file("m.tokenizer.json").encode(*inputs, **options)
    arrays = {"input_ids": given.ids, "attention_mask": given.attention_mask, "token_type_ids": given.type_ids}
    return session.run(None, {port.name: np.array([arrays[port.name]]) for port in session.get_inputs()})[0][0]


def store_cropping_and_padding(folder):
    stored = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
    stored.enable_truncation(12)
    stored.enable_padding(length=12)
    stored.save(f"{folder}/tokenizer.json")


def test_a_tuned_embedder_keeps_its_prompt_and_its_length():
    save_embedder(kind="roberta")
    store_cropping_and_padding("embedder")
    change(Path("embedder", WHOLE), **PROMPTED | {"prompts": PROMPTED["prompts"] | {"document": "roof "}})
    run = descend(PAIRS, {"init_from": "embedder", "objective.kind": "contrastive", "model.context": 40})
    expected = run.model.embed(TEXTS)
    theirs = SentenceTransformer(export(run, "hf"))
    for encode in (theirs.encode, theirs.encode_query, theirs.encode_document):
        assert error(encode(TEXTS), expected) < 1e-4
    for text, vector in zip(TEXTS, expected, strict=True):
        assert error(onnx_outputs(run, text), vector) < 1e-4


def test_a_reranker_leaves_the_chat_template_behind_and_keeps_its_length_and_columns():
    save_small("llama", WRITER, template=TEMPLATE)
    store_cropping_and_padding("base")
    rows = [{"query": row["query"], "passage": row["positive"], "score": n / 7} for n, row in enumerate(PAIRS)]
    run = descend(rows, {"objective.kind": "classify", "lora.rank": 2, "optimizer.lr": 0.1})
    for pair in [TEXTS[:2], TEXTS[1:]]:
        expected = run.model.predict([{"query": pair[0], "passage": pair[1]}])[0]["score"]
        assert abs(CrossEncoder(export(run, "hf")).predict([pair])[0] - expected) < 1e-4
        assert abs(onnx_outputs(run, *pair)[0] - expected) < 1e-4
    assert transformers.AutoTokenizer.from_pretrained(export(run, "peft")).chat_template is None
    for file in ("hf/config.json", "peft/tapeformer.json"):
        assert json.loads(Path(file).read_text())["tapeformer_roles"]["text"] == ["query"]


def test_a_decoders_classifier_does_not_pad_with_the_token_that_closes_its_texts():
    tokenizer = save_small("llama", WRITER, pad_token_id=2)
    closing = tokenizers.processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 2)])
    tokenizer.backend_tokenizer.post_processor, tokenizer.pad_token = closing, "</s>"
    tokenizer.save_pretrained("base")
    rows = [{"text": line, "label": "ab"[n % 2]} for n, line in enumerate(LINES)]
    run = descend(rows, {"objective.kind": "classify", "lora.rank": 2, "optimizer.lr": 0.1})
    given = transformers.AutoTokenizer.from_pretrained(export(run, "hf"))(LINES, padding=True, return_tensors="pt")
    theirs = load(transformers.AutoModelForSequenceClassification, "hf")(**given).logits.detach().numpy()
    assert error(theirs, np.concatenate([run.model.logits(line) for line in LINES])) < 1e-4
    with pytest.raises(tapeformer.InputError, match="pad_token_id"):
        export(run, "peft")


def test_a_decoders_onnx_tokenizer_neither_crops_nor_pads():
    tokenizer = save_small("gpt2", WRITER)
    store_cropping_and_padding("base")
    for text in ("cat", " ".join(LINES)):
        assert error(onnx_outputs("base", text), opened("base").logits(tokenizer.encode(text))[0]) < 1e-4


def test_a_taggers_onnx_tokenizer_puts_a_space_before_each_word():
    save_small("roberta", transformers.AutoModelForMaskedLM)
    rows = [{"tokens": line.split(), "tags": ["B-PER"] + ["O"] * line.count(" ")} for line in LINES]
    run = descend(rows, {"objective.kind": "tag", "optimizer.lr": 0.1})
    expected = run.model.logits(" Ada flew")[0]
    assert error(onnx_outputs(run, "Ada flew"), expected) < 1e-4
    assert error(onnx_outputs(run, ["Ada", "flew"], is_pretokenized=True), expected) < 1e-4


@pytest.mark.parametrize("tokenizer", ["char", "byte"])
def test_a_model_with_qwen2s_block_keeps_its_own_tokenizer(tokenizer):
    text = "the cat,  in 1995.\nAda"
    model = {"norm": "rmsnorm", "positions": "rope", "activation": "swiglu", "bias": False, "qkv_bias": True}
    run = train([text] * 100, {"model": model, "data.tokenizer": tokenizer, "data.deduplicate": False})
    given = transformers.AutoTokenizer.from_pretrained(export(run, "hf"))(text, return_tensors="pt")
    assert error(load(WRITER, "hf")(**given).logits.detach().numpy(), run.model.logits(text)) < 1e-4


def test_an_encoder_decoder_keeps_its_own_frame_around_a_borrowed_tokenizer():
    save_small("roberta", transformers.AutoModel)
    settings = {"model": {"layers": 1, "heads": 2, "width": 16}, "train.steps": 1, "data.tokenizer": "./base"}
    run = tapeformer.train("t5", settings, data=sentences(2000), quiet=True)
    ids = transformers.AutoTokenizer.from_pretrained(export(run, "hf"))("the cat").input_ids
    assert ids == run.model.encode("the cat") and ids[0] != 0 and ids[-1] == 2


def test_a_template_keeps_the_start_token_that_only_config_json_named():
    save_small("llama", WRITER, template="{{ bos_token }}" + TEMPLATE, bos_token_id=0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(export(descend(CHATS, LORA), "hf"))
    assert tokenizer.apply_chat_template([{"role": "user", "content": "cat"}], tokenize=False).startswith("<s><|im_")


def test_a_chat_adapter_is_refused_unless_its_base_stops_where_it_does():
    tokenizer = save_small("llama", WRITER, template=TEMPLATE)
    run = descend(CHATS, LORA)
    with pytest.raises(tapeformer.InputError, match=r"<\|im_end\|>.*end tokens"):
        export(run, "peft")
    end = tokenizer.convert_tokens_to_ids("<|im_end|>")
    change("base/generation_config.json", eos_token_id=[2, end], _from_model_config=False)
    assert end in peft.AutoPeftModelForCausalLM.from_pretrained(export(run, "peft")).generation_config.eos_token_id


def test_an_adapter_is_refused_unless_its_base_is_the_model_that_it_trained_on():
    save_small("llama", WRITER)
    run = descend(CHATS, LORA)
    before = Path(export(run, "peft", dtype="bf16"), "adapter_model.safetensors").read_bytes()
    with pytest.raises(tapeformer.InputError, match="an adapter itself"):
        export(descend(CHATS, LORA | {"init_from": "peft"}, out="second"), "peft", "other")
    base = load(WRITER, "base")
    base.model.norm.weight.data *= 1.001
    base.save_pretrained("changed")
    shutil.move("changed/model.safetensors", "base/model.safetensors")
    with pytest.raises(tapeformer.InputError, match="has changed since this run began"):
        export(run, "peft", dtype="bf16")
    assert Path("peft/adapter_model.safetensors").read_bytes() == before and not Path("other").exists()


def test_a_masked_lms_adapter_names_the_class_of_its_base():
    tokenizer = save_small("bert", transformers.AutoModelForMaskedLM)
    run = train(sentences(600), {"init_from": "base", "lora.rank": 2, "train.steps": 2})
    theirs = peft.AutoPeftModel.from_pretrained(export(run, "peft"))(**tokenizer(LINES[0], return_tensors="pt"))
    assert error(theirs.logits.detach().numpy(), run.model.logits(LINES[0])) < 1e-4


def test_whisper_keeps_its_language_and_its_adapter_runs():
    tokenizer, _, _ = save_whisper()
    settings = write_clips(8) | {"objective.language": "de", "lora.rank": 2, "train.steps": 2, "optimizer.lr": 0.02}
    run = tapeformer.train("tasks/transcribe", settings, quiet=True)
    features = torch.randn(1, 80, 100)
    prefix = tokenizer.encode("<|startoftranscript|><|de|><|transcribe|><|notimestamps|>")
    for folder in (export(run, "hf"), export(opened("hf"), "hf", "again")):
        written = load(WHISPER, folder).generate(features, max_new_tokens=1, return_dict_in_generate=True)
        assert written.sequences[0, :4].tolist() == prefix
    assert "language" not in Path(export(opened("base"), "hf", "plain"), "generation_config.json").read_text()

    with pytest.raises(tapeformer.InputError, match="objective.language: de"):
        export(run, "peft")
    shutil.copy("hf/generation_config.json", "base")
    given = {"input_features": features, "decoder_input_ids": torch.tensor([prefix])}
    theirs = peft.AutoPeftModel.from_pretrained(export(run, "peft"))(**given).logits
    assert (theirs - load(WHISPER, "hf")(**given).logits).abs().max() < 1e-4


def test_no_export_replaces_what_a_model_or_an_adapter_depends_on():
    save_small("llama", WRITER, folder="published")
    export("published", "hf", "base")
    Path("link").symlink_to("base")
    run = descend(CHATS, LORA, out="runs/tuned")
    export(run, "peft", "adapters/one")
    before = {file: file.read_bytes() for file in Path("base").iterdir()}

    def assert_refused(model, cause):
        for out in ("base", "link/", "runs/../base"):
            with pytest.raises(tapeformer.InputError, match=cause):
                export(model, "hf", out, dtype="bf16")

    for model in (run, run.model):
        assert_refused(model, "the base that this model was trained from")
    for model in (opened("link"), "adapters/one"):
        assert_refused(model, "which this model is read from")
    for dependent in ("runs/tuned", "adapters/one"):
        assert_refused("published", "base model of the LoRA adapter")
        shutil.rmtree(dependent)
    assert before == {file: file.read_bytes() for file in Path("base").iterdir()}
    export("published", "hf", "link", dtype="bf16")
    assert Path("link").is_symlink() and Path("base/model.safetensors").read_bytes() not in before.values()
