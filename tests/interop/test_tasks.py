"""Classifiers, taggers and embedders: from import, through a gradient, to the libraries that use their exports."""

import csv
import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import sentence_transformers
import tapeformer
import torch
import transformers
from conftest import ROOT
from conftest import run as run_command
from conftest import tapeformer as command
from package import own_folders, weights  # noqa: F401
from readers import error, onnx_logits
from scipy.stats import spearmanr
from small_models import assert_stepped, descend, load, save_small, sentences, write_rows

F = torch.nn.functional
CLASSIFIER, TAGGER = transformers.AutoModelForSequenceClassification, transformers.AutoModelForTokenClassification
ENCODERS = ["bert", "distilbert", "roberta", "xlm-roberta", "mpnet", "modernbert"]
TEXTS, PAIRS, OTHERS = sentences(6, 1), sentences(6, 2), sentences(6, 3)
TAGS = ["O", "B-PER", "I-PER", "B-LOC"]


def lines_of(printed):
    return [json.loads(line) for line in printed.splitlines()]


def tagged(text):
    return [{"Ada": "B-PER", "the": "I-PER", "Paris": "B-LOC"}.get(word, "O") for word in text.split()]


@pytest.mark.parametrize("kind", [*ENCODERS, "gpt2", "qwen2", "llama", "gpt_neox"])
def test_a_classifier_of_pairs_matches_transformers_in_logits_and_gradients(kind):
    tokenizer = save_small(kind, CLASSIFIER, id2label=dict(enumerate("abc")))
    theirs, inputs = load(CLASSIFIER, "base"), tokenizer(TEXTS, PAIRS, padding=True, return_tensors="pt")
    labels = [0, 2, 1, 1, 0, 2]
    output = theirs(**inputs, labels=torch.tensor(labels))
    output.loss.backward()
    rows = [{"text": a, "text_pair": b, "label": "abc"[n]} for a, b, n in zip(TEXTS, PAIRS, labels, strict=True)]
    predicted = lines_of(command("predict", "base", "--input", write_rows("input.jsonl", rows)))
    shares = np.array([list(line["scores"].values()) for line in predicted])
    assert error(shares, output.logits.softmax(-1).detach().numpy()) < 1e-5
    assert [line["label"] for line in predicted] == ["abc"[n] for n in output.logits.argmax(-1)]
    command("export", "base", "--format", "onnx", "--out", "m.onnx")
    assert error(onnx_logits("m.onnx", **inputs), output.logits.detach().numpy()) < 1e-4

    run = descend(rows, {"objective.kind": "classify", "train.micro_batch_tokens": 80})
    assert_stepped(theirs, load(CLASSIFIER, tapeformer.export(run, "hf", "hf")))
    pipeline = transformers.pipeline("text-classification", "hf")
    expected = pipeline([{"text": row["text"], "text_pair": row["text_pair"]} for row in rows], batch_size=3)
    assert [line["label"] for line in run.model.predict(rows)] == [line["label"] for line in expected]


@pytest.mark.parametrize("loss", ["squared_error", "binary"])
def test_a_score_has_pytorchs_gradient_and_works_as_a_cross_encoder(loss):
    tokenizer = save_small("bert", CLASSIFIER, num_labels=1)
    theirs, scores = load(CLASSIFIER, "base"), torch.tensor([0, 1, 0.25, 0.5, 1, 0.75])
    logits = theirs(**tokenizer(TEXTS, PAIRS, padding=True, return_tensors="pt")).logits[:, 0]
    (F.mse_loss if loss == "squared_error" else F.binary_cross_entropy_with_logits)(logits, scores).backward()
    rows = [{"query": a, "passage": b, "score": s} for a, b, s in zip(TEXTS, PAIRS, scores.tolist(), strict=True)]
    run = descend(rows, {"objective": {"kind": "classify", "loss": loss}})
    assert_stepped(theirs, load(CLASSIFIER, tapeformer.export(run, "hf", "hf")))
    before = json.loads(command("eval", "base", "--data", "rows.jsonl", "--json", "train.precision=f32"))
    assert before["spearman"] == pytest.approx(spearmanr(scores, logits.detach()).statistic)
    expected = sentence_transformers.CrossEncoder("hf").predict(list(zip(TEXTS, PAIRS, strict=True)))
    np.testing.assert_allclose([line["score"] for line in run.model.predict(rows)], expected, 1e-4, 1e-4)


@pytest.mark.parametrize("kind", ENCODERS)
def test_any_head_or_none_becomes_a_classifier_that_loads_whole(kind):
    rows = [{"text": text, "topic": n % 2} for n, text in enumerate(TEXTS)]
    for n, auto in enumerate([transformers.AutoModel, transformers.AutoModelForMaskedLM, TAGGER]):
        tokenizer = save_small(kind, auto, f"base{n}")
        inputs = tokenizer(TEXTS[0], return_tensors="pt")
        if n == 1:
            expected = load(auto, "base1")(**inputs).logits.detach().numpy()
            assert error(tapeformer.load("base1").logits(TEXTS[0]), expected) < 1e-4
        run = descend(rows, {"init_from": f"base{n}", "objective.kind": "classify", "optimizer.lr": 0}, out=f"run{n}")
        exported = load(CLASSIFIER, tapeformer.export(run, "hf", "hf"))
        assert exported.config.model_type == kind and exported.config.id2label == {0: "0", 1: "1"}
        assert error(run.model.logits(TEXTS[0]), exported(**inputs).logits.detach().numpy()) < 1e-5
        if (kind, n) == ("bert", 0):
            assert torch.equal(exported.bert.pooler.dense.weight, load(auto, "base0").pooler.dense.weight)


@pytest.mark.parametrize("kind", ["bert", "roberta", "mpnet", "modernbert"])
def test_a_tagger_matches_transformers_in_gradients_and_entities(kind):
    tokenizer, texts = save_small(kind, TAGGER, id2label=dict(enumerate(TAGS))), sentences(12)
    words = [[" " * (kind != "bert") + word for word in text.split()] for text in texts]
    inputs = tokenizer(words, is_split_into_words=True, padding=True, return_tensors="pt")
    labels = torch.full_like(inputs["input_ids"], -100)
    for row, text in enumerate(texts):
        for word, tag in enumerate(tagged(text)):
            labels[row, inputs.word_to_tokens(row, word).start] = TAGS.index(tag)
    theirs = load(TAGGER, "base")
    theirs(**inputs, labels=labels).loss.backward()
    run = descend([{"tokens": text.split(), "ner_tags": tagged(text)} for text in texts], {"objective.kind": "tag"})
    assert_stepped(theirs, load(TAGGER, tapeformer.export(run, "hf", "hf")))
    plain_words = [text.split() for text in texts]
    again = transformers.AutoTokenizer.from_pretrained("hf")(plain_words, is_split_into_words=True, padding=True)
    assert again["input_ids"] == inputs["input_ids"].tolist()
    if kind == "bert":
        texts = [text.replace(" ", ",  ", 1) for text in texts]
        expected = transformers.pipeline("ner", "base", aggregation_strategy="first")(texts)
        for ours, entities in zip(tapeformer.load("base").predict(texts), expected, strict=True):
            found = [(each["label"], each["start"], each["end"]) for each in ours["entities"]]
            assert found == [(each["entity_group"], each["start"], each["end"]) for each in entities]
        assert sum(map(len, expected)) > 10


def test_conll_as_people_write_it_gives_the_entity_f1_that_predict_implies():
    save_small("bert", TAGGER, id2label=dict(enumerate(TAGS)))
    texts = [*sentences(30), " ".join(sentences(60, 5))]  # the last is longer than the context
    blocks = ["".join(f"{w} X\t{t}\r\n" for w, t in zip(x.split(), tagged(x), strict=True)) for x in texts]
    Path("a.conll").write_text("-DOCSTART- O\r\n\r\n# id = 1\r\n" + "\t\r\n".join(blocks[:-1]), newline="")
    Path("long.conll").write_text(blocks[-1].replace("\n", ""), newline="")
    assert json.loads(command("eval", "base", "--data", "long.conll", "--json"))["words"] == len(texts[-1].split())
    wanted, given = set(), set()
    predicted = lines_of(command("predict", "base", "--input", "a.conll"))
    for n, (text, line) in enumerate(zip(texts[:-1], predicted, strict=True)):
        given |= {(n, each["label"], each["start"], each["end"]) for each in line["entities"]}
        start, last = 0, None
        for word, tag in zip(text.split(), tagged(text), strict=True):
            if tag == "I-PER" and last and last[1] == "PER":
                wanted.remove(last)
                last = (*last[:3], start + len(word))
            else:
                last = (n, tag[2:], start, start + len(word)) if tag != "O" else None
            wanted |= {last} - {None}
            start += len(word) + 1
    f1 = json.loads(command("eval", "base", "--data", "a.conll", "--json", "train.precision=f32"))["f1"]
    assert 0 < f1 == pytest.approx(2 * len(wanted & given) / (len(wanted) + len(given)))


@pytest.mark.parametrize(("kind", "pooling"), [("bert", "mean"), ("roberta", "cls"), ("llama", "lasttoken")])
def test_an_embedder_matches_sentence_transformers_however_its_batch_is_cut(kind, pooling):
    save_small(kind, transformers.AutoModel, "bare")
    models = sentence_transformers.sentence_transformer.modules
    stages = [models.Transformer("bare", max_seq_length=12), models.Pooling(32, pooling), models.Normalize()]
    theirs = sentence_transformers.SentenceTransformer(modules=stages[: 2 + (kind == "bert")]).eval()
    theirs.save("base")
    assert error(tapeformer.load("base").embed(TEXTS), theirs.encode(TEXTS)) < 1e-5
    command("export", "base", "--format", "onnx", "--out", "m.onnx")

    loss = sentence_transformers.sentence_transformer.losses.MultipleNegativesRankingLoss(theirs)
    expected = loss([theirs.preprocess(texts) for texts in (TEXTS, PAIRS, OTHERS)], None)
    expected.backward()
    rows = [{"anchor": a, "positive": b, "negative": c} for a, b, c in zip(TEXTS, PAIRS, OTHERS, strict=True)]
    for size in (6, 4):
        run = descend(rows, {"train.micro_batch_size": size}, out=f"run{size}")
        assert run.metrics[0]["loss"] == pytest.approx(expected.item(), 1e-4)
        exported = sentence_transformers.SentenceTransformer(str(tapeformer.export(run, "hf", "hf")))
        assert_stepped(theirs[0].auto_model, exported[0].auto_model)
        assert error(run.model.embed(TEXTS), exported.encode(TEXTS)) < 1e-4
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", 2]
    run_command(*mpirun, ROOT / "build/tapeformer", "train", "run4/config.yaml", "--out", "ranks")
    assert_stepped(theirs[0].auto_model, load(transformers.AutoModel, tapeformer.export("ranks", "hf", "hf")))


def rows_for(task, count=40):
    texts = sentences(count)
    return {
        "classify": [{"text": text, "label": "cat" in text} for text in texts],
        "rerank": [{"query": "cat", "passage": text, "label": int("cat" in text)} for text in texts],
        "tag": [{"tokens": text.split(), "tags": tagged(text)} for text in texts],
        "embed": [{"query": text, "answer": text[::-1]} for text in texts],
        "chat": [{"prompt": text, "completion": text.split()[0]} for text in texts],
    }[task]


@pytest.mark.parametrize("task", ["classify", "rerank", "tag", "embed", "chat"])
def test_each_shipped_task_resumes_to_the_same_bits(task):
    save_small(*(("llama", transformers.AutoModelForCausalLM) if task == "chat" else ("bert", transformers.AutoModel)))
    settings = {"init_from": "base", "data.path": write_rows("rows.jsonl", rows_for(task)), "train.batch_size": 8}
    settings["train.epochs"] = 2
    whole = tapeformer.train(f"tasks/{task}", settings, "whole")
    assert whole.summary["steps"] == 10 and whole.metrics[0]["val_loss"] > 0
    tapeformer.train(f"tasks/{task}", settings, "cut", stop_after=7)
    cut = tapeformer.train(f"tasks/{task}", settings, "cut", resume=True)
    assert weights(cut) == weights(whole) and whole.metrics[0]["step"] == 0
    assert [line.get("val_loss") for line in cut.metrics] == [line.get("val_loss") for line in whole.metrics]


def test_a_sorted_table_is_split_by_class_stops_early_and_is_reviewed():
    save_small("bert", transformers.AutoModel)
    texts = sorted(sentences(300), key=lambda text: "cat" in text or "dog" in text)
    labels = ["<b>pet" if "cat" in text or "dog" in text else "other" for text in texts]
    with open("sorted.csv", "w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, delimiter=";").writerows([("Text", "Kind"), *zip(texts, labels, strict=True)])
    settings = {"init_from": "base", "data.path": "sorted.csv", "train": {"epochs": 500, "patience": 10}}
    settings["objective.label_smoothing"] = 0.1  # or the loss falls too near to 0 to break ties
    run = tapeformer.train("tasks/classify", settings | {"optimizer.lr": 3e-3})
    summary, scored = run.summary, [line for line in run.metrics if "val_loss" in line]
    best = max(scored[1:], key=lambda line: (line["val_accuracy"], -line["val_loss"]))
    assert summary["status"] == "completed" and summary["steps"] == best["step"] + 10 * 9 < 4500
    assert json.loads(command("eval", run.folder, "--json"))["accuracy"] == best["val_accuracy"] > 0.9
    held_out = Counter()
    for wanted, _, count in json.loads((run.folder / "review.json").read_text())["confusion"]:
        held_out[wanted] += count
    assert all(abs(held_out[label] - count / 10) <= 1 for label, count in Counter(labels).items())
    page = (run.folder / "report.html").read_text()
    assert "Confusion table" in page and "Worst mistakes" in page and "<b>pet" not in page
    assert tapeformer.train("tasks/classify", settings | {"optimizer.lr": 3e-3}, resume=True).metrics == run.metrics


@pytest.mark.parametrize(
    ("task", "rows", "message"),
    [
        ("classify", [{"text": "a", "x": 1, "y": 2}], 'has "text", "x", "y", and not "label".*data.label_field'),
        ("classify", [{"text": "a", "label": {"a": 1}}] * 20, r"rows.jsonl:\d+: a label is one name"),
        ("classify", [{"text": "a", "label": "x"}] * 20, "needs at least two"),
        ("rerank", [{"text": "a", "label": 3}, {"text": "b", "label": 0}] * 10, "not from 0 to 1"),
        ("tag", [{"tokens": ["a"], "tags": ["O", "B-X"]}] * 20, "1 words, but 2 tags"),
        ("tag", [{"tokens": ["a", "b"], "tags": [0, 1]}] * 20, "model.labels"),
        ("embed", [{"text": "a", "pair": "b", "score": 0}] * 20, "no two different scores"),
    ],
)
def test_bad_rows_are_named(task, rows, message):
    save_small("bert", transformers.AutoModel)
    with pytest.raises(tapeformer.InputError, match=message):
        tapeformer.train(f"tasks/{task}", {"init_from": "base", "data.path": write_rows("rows.jsonl", rows)})


@pytest.mark.parametrize(
    ("kind", "settings", "line_end"),
    [("bert", {"do_lower_case": False}, "\n"), ("bert", {"strip_accents": False}, "\r\n"), ("distilbert", None, "\n")],
)
def test_a_folder_with_only_a_vocab_txt_gives_the_ids_of_transformers(kind, settings, line_end):
    *tokens, added = sorted((vocabulary := save_small(kind, CLASSIFIER).get_vocab()), key=vocabulary.get)
    for file in [*Path("base").glob("tokenizer*"), *Path("base").glob("special_tokens*")]:
        file.unlink()
    Path("base/vocab.txt").write_bytes("".join(token + line_end for token in tokens).encode())
    Path("base/added_tokens.json").write_text(json.dumps({"new word": vocabulary[added]}))
    if settings:
        Path("base/tokenizer_config.json").write_text(json.dumps(settings))
    text, ours = "The cát, Ada [MASK] a new word 你好", tapeformer.load("base")
    tapeformer.export(ours, "hf", "out")
    for folder in ("base", "out"):
        inputs = transformers.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt")
        assert vocabulary[added] in inputs.input_ids
        assert error(ours.logits(text), load(CLASSIFIER, folder)(**inputs).logits.detach().numpy()) < 1e-4
    Path("base/tokenizer_config.json").write_text('{"tokenizer_class": "BertJapaneseTokenizer"}')
    with pytest.raises(tapeformer.InputError, match="BertJapaneseTokenizer"):
        tapeformer.load("base").logits(text)


SAMPLES = ["Angela Merkel visited New York's mayor, Bill de Blasio, in 2019.", "Das ist ein schönes Beispiel! 你好"]


@pytest.mark.large
@pytest.mark.parametrize("name", ["all-MiniLM-L6-v2", "paraphrase-multilingual-MiniLM-L12-v2"])
def test_a_published_embedder(name):
    texts, name = [*SAMPLES, "", SAMPLES[0] * 40], f"sentence-transformers/{name}"
    expected = sentence_transformers.SentenceTransformer(name).encode(texts)
    assert error(tapeformer.load("hf:" + name).embed(texts), expected) < 1e-4


@pytest.mark.large
@pytest.mark.parametrize(
    ("name", "auto"),
    [
        ("cross-encoder/ms-marco-MiniLM-L6-v2", CLASSIFIER),
        ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", CLASSIFIER),
        ("dslim/bert-base-NER", TAGGER),
        ("FacebookAI/roberta-base", transformers.AutoModelForMaskedLM),
        ("FacebookAI/xlm-roberta-base", transformers.AutoModelForMaskedLM),
    ],
)
def test_a_published_encoder(name, auto):
    ours, theirs = tapeformer.load("hf:" + name), auto.from_pretrained(name).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    for text in SAMPLES:
        assert error(ours.logits(text), theirs(**tokenizer(text, return_tensors="pt")).logits.detach().numpy()) < 1e-3
    if "marco" in name:
        (score,) = sentence_transformers.CrossEncoder(name).predict([SAMPLES])
        assert abs(ours.predict({"query": SAMPLES[0], "passage": SAMPLES[1]})[0]["score"] - score) < 1e-3
