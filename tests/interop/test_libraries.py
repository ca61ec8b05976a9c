"""The Python package leaves downloads, foreign tokenizers, Parquet and chat templates to their makers' libraries."""

import hashlib
import http.server
import json
import os
import sys
import threading
import urllib.parse

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
import transformers
from conftest import MIXED_TEXT, ROOT, run, tapeformer
from readers import error, load_transformers, our_logits, transformers_logits
from test_import import SIZES, save_random
from test_tokenizers import PATTERN_TEXTS, byte_bpe, split_by
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

PACKAGE = ["env", f"PYTHONPATH={ROOT / 'build/python'}", sys.executable]
TEXT = MIXED_TEXT + " unseen: 한국어 </s> end "
TINY = ["model.layers=1", "model.width=16", "model.heads=2", "model.context=16", "train.steps=2"]


def package(*arguments):
    return run(*PACKAGE, "-m", "tapeformer", *arguments)


def package_ids(model, scratch, text):
    (scratch / "text.txt").write_text(text, encoding="utf-8")
    return json.loads(package("tokenize", model, "--file", scratch / "text.txt"))


def unigram(text_file):
    """As T5's."""
    theirs = Tokenizer(models.Unigram())
    theirs.normalizer = normalizers.NFKC()
    theirs.pre_tokenizer, theirs.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    special = ["<pad>", "</s>", "<unk>"]
    theirs.train([str(text_file)], trainers.UnigramTrainer(vocab_size=300, special_tokens=special, unk_token="<unk>"))
    theirs.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    return theirs


def byte_fallback(text_file):
    """As Llama 2's, which puts a space before each text."""
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    learner.train_from_iterator(text_file.read_text().split(), trainers.BpeTrainer(vocab_size=200, limit_alphabet=30))
    learnt = json.loads(learner.to_str())["model"]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *learnt["vocab"]]
    merges = [tuple(pair) for pair in learnt["merges"]]
    theirs = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges, byte_fallback=True))
    theirs.add_special_tokens(tokens[:3])
    theirs.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    theirs.decoder = decoders.Sequence(steps)
    return theirs


def save_llama(theirs, folder):
    config = transformers.LlamaConfig(**SIZES, vocab_size=theirs.get_vocab_size(), eos_token_id=None)
    save_random(transformers.AutoModelForCausalLM, config, folder)
    theirs.save(str(folder / "tokenizer.json"))
    return folder


def test_a_sentencepiece_model_works_from_text(text_file, tmp_path):
    theirs = unigram(text_file)
    expected = theirs.encode(TEXT).ids
    theirs.enable_truncation(5)
    theirs.enable_padding(length=500)
    folder = save_llama(theirs, tmp_path / "llama")
    assert package_ids(folder, tmp_path, TEXT) == expected

    theirs.no_truncation()
    theirs.no_padding()
    prompt = theirs.encode("the rain", add_special_tokens=False).ids
    ids = theirs.encode("the rain").ids
    written = load_transformers(folder).generate(torch.tensor([ids]), max_new_tokens=60, do_sample=False)[0].tolist()
    written = written[len(ids) :]
    end = theirs.token_to_id("</s>")
    written = written[: written.index(end)] if end in written else written
    assert len(written) > 10
    ours = package("sample", folder, "--prompt", "the rain", "--tokens", 60, "--temperature", 0)
    assert ours == theirs.decode(prompt + written, skip_special_tokens=False) + "\n"


def test_a_streamed_answer_has_its_spaces_and_whole_characters(text_file, tmp_path):
    byte_fallback(text_file).save(str(tmp_path / "tokenizer.json"))
    answer = "the 한국 is  🙂 sea"
    (tmp_path / "pairs.jsonl").write_text((json.dumps({"source": "tea", "target": answer}) + "\n") * 40)
    settings = ["objective.kind=pairs", "model.layers=1", "model.context=48", "train.steps=80", "train.batch_size=4"]
    data = [f"data.path={tmp_path / 'pairs.jsonl'}", f"data.tokenizer={tmp_path / 'tokenizer.json'}"]
    package("train", "quickstart", *settings, *data, "--out", tmp_path / "run")
    assert package("sample", tmp_path / "run", "--prompt", "tea", "--temperature", 0) == f"tea\n{answer}\n"


@pytest.mark.parametrize("pattern", [r"\s+$", "[a-z&&[^b]]+", r"\p{N}{1,3}+"])
def test_a_pattern_that_we_do_not_run_gives_the_same_ids(pattern, tmp_path):
    theirs = byte_bpe(split_by(pattern))
    text = "".join(PATTERN_TEXTS).replace("\r", "")
    assert package_ids(save_llama(theirs, tmp_path / "llama"), tmp_path, text) == theirs.encode(text).ids


@pytest.mark.parametrize("make", [unigram, byte_fallback])
def test_a_long_text_is_tokenized_on_several_threads_as_if_whole(make, text_file, tmp_path):
    theirs = make(text_file)
    theirs.save(str(tmp_path / "tokenizer.json"))
    text = text_file.read_text(encoding="utf-8") * 20
    assert len(text) > 3 * 256 * 1024
    (tmp_path / "long.txt").write_text(text, encoding="utf-8")
    run("gzip", tmp_path / "long.txt")  # a packed file is always cached
    settings = [f"data.path={tmp_path / 'long.txt.gz'}", f"data.validation_path={text_file}", "train.threads=2"]
    settings += [f"data.tokenizer={tmp_path / 'tokenizer.json'}", f"data.cache_folder={tmp_path / 'cache'}"]
    package("train", "quickstart", *TINY, *settings, "--out", tmp_path / "run")
    cached = max((tmp_path / "cache").rglob("*.cache"), key=os.path.getsize).read_bytes()
    assert cached.startswith(np.array(theirs.encode(text, add_special_tokens=False).ids, np.uint16).tobytes())


def test_checkpoints_and_exports_carry_a_foreign_tokenizer(text_file, tmp_path):
    theirs = unigram(text_file)
    folder = save_llama(theirs, tmp_path / "llama")
    document = json.loads(theirs.to_str())
    del document["model"]["type"]  # as in XLM-R's file
    (folder / "tokenizer.json").write_text(json.dumps(document))
    (tmp_path / "pairs.jsonl").write_text('{"source": "tea", "target": "sea"}\n' * 40)
    settings = [f"init_from={folder}", "objective.kind=pairs", f"data.path={tmp_path / 'pairs.jsonl'}"]
    trained = tmp_path / "run"
    package("train", "quickstart", *settings, "train.steps=4", "--out", trained, "--stop-after", 2)
    package("train", "quickstart", *settings, "train.steps=4", "--out", trained, "--resume")
    theirs.add_special_tokens([AddedToken("<sep>", normalized=False)])
    ids = theirs.encode(TEXT + "<sep>").ids
    assert package_ids(trained, tmp_path, TEXT + "<sep>") == ids

    # The bare program does all that needs no text.
    tapeformer("export", trained, "--format", "hf", "--out", tmp_path / "hf")
    tapeformer("export", trained, "--format", "onnx", "--out", tmp_path / "m.onnx")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")(TEXT + "<sep>").input_ids == ids
    assert Tokenizer.from_file(str(tmp_path / "m.tokenizer.json")).encode(TEXT + "<sep>").ids == ids
    expected = transformers_logits(load_transformers(tmp_path / "hf"), ids[-9:])
    for model in (trained, tmp_path / "hf"):
        assert error(our_logits(model, tmp_path, ids[-9:]), expected) <= 1e-4
        with pytest.raises(AssertionError, match=r"the model Unigram .* pip install dist/"):
            tapeformer("sample", model)
    with pytest.raises(AssertionError, match="has the model Unigram, which we cannot write as GGUF"):
        package("export", trained, "--format", "gguf", "--out", tmp_path / "m.gguf")


def test_parquet_gives_the_same_run_as_json_lines(text_file, tmp_path):
    texts = [*text_file.read_text(encoding="utf-8").split("\n")[:700], None, ""]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    table = pyarrow.table({"picture": [b"\xff"] * len(texts), "text": texts})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet", row_group_size=300)
    (tmp_path / "cut.parquet").write_bytes((tmp_path / "a.parquet").read_bytes()[:2000])

    def loss(name, *more):
        package("train", "quickstart", *TINY, f"data.path={tmp_path / name}", *more, "--out", tmp_path / f"of-{name}")
        return json.loads((tmp_path / f"of-{name}/summary.json").read_text())["val_loss"]

    with pytest.raises(AssertionError, match='The row has "picture", "text"'):
        loss("a.parquet", "data.text_field=body")
    with pytest.raises(AssertionError, match="the bytes in picture are not UTF-8"):
        loss("a.parquet", "data.text_field=picture")
    with pytest.raises(AssertionError, match=r"cut\.parquet is in the Parquet format, but pyarrow cannot read it"):
        loss("cut.parquet")
    assert loss("a.parquet") == loss("a.jsonl")


TEMPLATE = """{{ bos_token }}
{% for message in messages %}
  {% if message.role == 'skipped' %}{% continue %}{% elif message.role == 'last' %}{% break %}{% endif %}
  {% if message.role == 'assistant' %}
    {% generation %}{{ message.content | trim }}{% endgeneration %}
  {% else %}
<|{{ message.role }}|>{{ message | tojson }}{{ message | tojson(indent=2) }}
  {% endif %}
{% endfor %}
{% if tools is none and strftime_now('%Y') | int > 2000 %}no tools{% endif %}
{% if add_generation_prompt %}<|assistant|>{% endif %}
"""


def render_chat(template, messages, variables, prompt=False):
    code = "import json, sys, tapeformer; print(tapeformer._core.render_chat(*json.loads(sys.argv[1])), end='')"
    return run(*PACKAGE, "-c", code, json.dumps([template, json.dumps(messages), json.dumps(variables), prompt]))


@pytest.mark.parametrize("prompt", [False, True])
def test_a_chat_template_renders_as_in_transformers(prompt):
    roles = ["user", "skipped", "assistant", "user", "last", "user"]
    messages = [{"role": role, "content": f" <b>{role}</b> & '{{{{ мир }}}}'\n"} for role in roles]
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()), bos_token="<s>")
    expected = theirs.apply_chat_template(
        messages, chat_template=TEMPLATE, tokenize=False, add_generation_prompt=prompt
    )
    assert render_chat(TEMPLATE, messages, {"bos_token": "<s>"}, prompt) == expected


@pytest.mark.parametrize(
    ("template", "cause"),
    [("{{ raise_exception('no system role') }}", "no system role"), ("{% if", ""), ("{{ messages.pop() }}", "unsafe")],
)
def test_a_chat_template_fails_with_its_cause(template, cause):
    with pytest.raises(AssertionError, match=f"InputError: the chat template failed: .*{cause}"):
        render_chat(template, [{}], {})


def test_the_libraries_wait_for_their_first_use():
    loaded = run(*PACKAGE, "-c", "import sys, tapeformer._libraries; print(*sys.modules)").split()
    assert not {"tokenizers", "huggingface_hub", "pyarrow", "jinja2"} & set(loaded)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A stand-in for Hugging Face's hub on this machine, whose one model, an-org/a-name, is in the folder yielded."""
    folder, commit = tmp_path / "served", "1" * 40

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            path = urllib.parse.unquote(urllib.parse.urlparse(self.path).path)
            files = {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
            if "/resolve/" in path:
                body = files[path.split("/", 5)[5]]
            elif "/tree/" in path:
                listing = [(name, len(data), hashlib.sha1(data).hexdigest()) for name, data in files.items()]
                body = json.dumps([{"type": "file", "path": n, "size": s, "oid": h} for n, s, h in listing]).encode()
            else:
                siblings = [{"rfilename": name} for name in files]
                body = json.dumps({"id": "an-org/a-name", "sha": commit, "siblings": siblings}).encode()
            self.send_response(200 if "/an-org/a-name" in path else 404)
            if "/an-org/a-name" not in path:
                self.send_header("X-Error-Code", "RepoNotFound")
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        yield folder
        server.shutdown()


def test_a_download_fetches_only_what_we_read(hub, text_file, tmp_path, monkeypatch):
    theirs = unigram(text_file)
    save_llama(theirs, hub)
    for name in ["1_Pooling/config.json", "chat_template.jinja", "additional_chat_templates/tools.jinja"]:
        (hub / name).parent.mkdir(exist_ok=True)
        (hub / name).write_text("{}")
    wanted = {file.relative_to(hub) for file in hub.rglob("*")}
    unwanted = ["pytorch_model.bin", "tf_model.h5", "onnx/config.json", "onnx/model.onnx", "consolidated.safetensors"]
    for name in [*unwanted, "1_Pooling/pytorch_model.bin", "checkpoint-1/model.safetensors", "modeling.py"]:
        (hub / name).parent.mkdir(exist_ok=True)
        (hub / name).write_text("not wanted")

    assert package_ids("hf:an-org/a-name", tmp_path, TEXT) == theirs.encode(TEXT).ids
    [snapshot] = (tmp_path / "cache").glob("*/snapshots/*")
    assert {file.relative_to(snapshot) for file in snapshot.rglob("*")} == wanted
    with pytest.raises(AssertionError, match="hf:an-org/another: there is no such model"):
        package("info", "hf:an-org/another")
    with pytest.raises(AssertionError, match="write hf:an-org/a-name"):
        package("info", "an-org/a-name")

    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    settings = ["init_from=hf:an-org/a-name", f"data.path={text_file}", "model.context=16", "train.steps=2"]
    package("train", "quickstart", *settings, "--out", tmp_path / "run", "--stop-after", 1)
    package("train", "quickstart", *settings, "--out", tmp_path / "run", "--resume")
    assert '"hf:an-org/a-name"' in (tmp_path / "run/config.yaml").read_text()


@pytest.mark.parametrize(
    ("file", "keys", "cause"),
    [
        ("config.json", {"model_type": "mamba"}, "mamba"),
        ("config.json", {"architectures": ["LlamaForQuestionAnswering"]}, "LlamaForQuestionAnswering"),
        ("tokenizer_config.json", {"a_new_key": 1}, "a_new_key"),
        ("adapter_config.json", {"peft_type": "IA3"}, "peft_type"),
    ],
)
def test_a_model_is_refused_before_its_weights_are_fetched(hub, text_file, tmp_path, file, keys, cause):
    save_llama(unigram(text_file), hub)
    (hub / file).write_text(json.dumps((json.loads((hub / file).read_text()) if (hub / file).exists() else {}) | keys))
    with pytest.raises(AssertionError, match=cause):
        package("sample", "hf:an-org/a-name")
    assert list((tmp_path / "cache").rglob("config.json"))
    assert not list((tmp_path / "cache").rglob("*.safetensors"))


@pytest.mark.large
@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
def test_a_published_t5_answers_as_in_transformers_and_learns_pairs(name, tmp_path):
    model, tokenizer = load_transformers(name, complete=False), transformers.AutoTokenizer.from_pretrained(name)
    assert package_ids(f"hf:{name}", tmp_path, TEXT) == Tokenizer.from_pretrained(name).encode(TEXT).ids
    # Unlike flan-T5's file, transformers 5 drops U+0085, and white space at the end or before a special token.
    plain = MIXED_TEXT.replace("\x85", "").strip()
    assert package_ids(f"hf:{name}", tmp_path, plain) == tokenizer(plain).input_ids
    for prompt in ["translate English to German: The house is wonderful.", "summarize: It rained, so we stayed in."]:
        written = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=40, do_sample=False)
        ours = package("sample", f"hf:{name}", "--prompt", prompt, "--tokens", 40, "--temperature", 0)
        assert ours == f"{prompt}\n{tokenizer.decode(written[0], skip_special_tokens=True)}\n"

    rows = [{"source": f"number {i}", "target": f"I count {i} sheep"} for i in range(100, 300)]
    (tmp_path / "pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = [f"init_from=hf:{name}", f"data.path={tmp_path / 'pairs.jsonl'}", "train.steps=30", "train.batch_size=4"]
    package("train", "fine-tune", *settings, "optimizer.lr=1e-3", "--out", tmp_path / "run")
    ours = package("sample", tmp_path / "run", "--prompt", "number 57", "--temperature", 0)
    assert ours == "number 57\nI count 57 sheep\n"
    tapeformer("export", tmp_path / "run", "--format", "hf", "--out", tmp_path / "hf")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")("number 57") == tokenizer("number 57")
    written = load_transformers(tmp_path / "hf").generate(**tokenizer("number 57", return_tensors="pt"))
    assert tokenizer.decode(written[0], skip_special_tokens=True) == "I count 57 sheep"
