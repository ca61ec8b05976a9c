"""Multi-label classification: the forms that its rows come in, its loss, its thresholds and its export."""

import csv
import json
import random

import numpy as np
import pytest
import tapeformer
import torch
import transformers
from package import own_folders  # noqa: F401
from sklearn.metrics import f1_score, precision_recall_curve
from small_models import assert_stepped, descend, load, save_small, sentences, write_rows

CLASSIFIER = transformers.AutoModelForSequenceClassification
NAMES = ["bird", "cat", "dog"]
TEXTS = list(dict.fromkeys(sentences(120)))
SMALL = {"model": {"layers": 1, "width": 16, "heads": 2}, "data.tokenizer": "byte"}


def labels_of(text):
    return [word for word in dict.fromkeys(text.split()) if word in NAMES]


def bits_of(labels):
    return [int(name in labels) for name in NAMES]


@pytest.mark.parametrize(
    ("header", "cells", "settings"),
    [
        (["labels"], lambda labels: [",".join(labels)], {}),
        (["tags"], lambda labels: ["; ".join(labels).title()], {}),
        (["labels"], lambda labels: ["|".join(labels) or "none"], {}),
        (["labels"], lambda labels: [" ".join(labels)], {"objective.loss": "multi_label"}),
        (["labels"], lambda labels: [json.dumps(labels)], {}),
        (["labels"], lambda labels: [str(labels)], {}),
        (["labels"], lambda labels: [str(np.array(labels))], {}),
        (["labels"], lambda labels: [str(np.array(bits_of(labels), float))], {"model.labels": NAMES}),
        (["labels"], lambda labels: [[NAMES.index(name) for name in labels]], {"model.labels": NAMES}),
        (NAMES, bits_of, {}),
        (NAMES, lambda labels: ["x" * bit for bit in bits_of(labels)], {}),
        ([*NAMES, "seen"], lambda labels: [*map(bool, bits_of(labels)), len(labels) % 2], {"data.label_field": NAMES}),
    ],
)
def test_every_form_gives_the_same_labels_and_keeps_the_rows_with_none(header, cells, settings):
    with open("rows.csv", "w", newline="") as file:
        rows = [[n, text, *cells(labels_of(text))] for n, text in enumerate(TEXTS)]
        csv.writer(file).writerows([["id", "text", *header], *rows])
    shown = tapeformer.preview("tasks/classify", SMALL | settings, data="rows.csv", quiet=True)
    assert {name.lower(): count for name, count in shown["labels"].items()} == {
        name: sum(name in text for text in TEXTS) for name in NAMES
    }
    assert shown["rows"] + shown["validation_rows"] == len(TEXTS)


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        ([{"a": 1, "b": 1}, {"a": 0, "b": 2}], {"data.label_field": ["a", "b"]}, r':2: "b" holds 2'),
        ([{"label": x} for x in ("a", "a, b", "b;c")], {"objective.loss": "multi_label"}, 'but "a, b" also seems'),
        ([{"label": ["a"]}, {"label": []}], {}, "at least two labels"),
        ([{"label": ["a", "b"]}, {"label": [["a", "b"]]}], {}, r":\d+: a label is one name"),
        ([{"label": ["a", "b"]}], {"objective.loss": "cross_entropy"}, "set objective.loss to multi_label"),
    ],
)
def test_bad_labels_are_named(rows, settings, message):
    file = write_rows("rows.jsonl", [{"text": text} | row for text, row in zip(TEXTS, rows * 10, strict=False)])
    with pytest.raises(tapeformer.InputError, match=message):
        tapeformer.preview("tasks/classify", SMALL | settings, data=file, quiet=True)


def test_the_loss_has_the_gradient_of_transformers():
    tokenizer = save_small("bert", CLASSIFIER, id2label=dict(enumerate(NAMES)))
    theirs, texts = load(CLASSIFIER, "base"), TEXTS[:12]
    wanted = torch.tensor([bits_of(labels_of(text)) for text in texts]).float()
    output = theirs(**tokenizer(texts, padding=True, return_tensors="pt"), labels=wanted)
    output.loss.backward()
    run = descend([{"text": text, "labels": labels_of(text)} for text in texts], {"train.micro_batch_size": 5})
    assert run.metrics[0]["loss"] == pytest.approx(output.loss.item(), 1e-4)
    assert_stepped(theirs, load(CLASSIFIER, tapeformer.export(run.folder / "last.ckpt", "hf", "hf")))


@pytest.mark.parametrize("settings", [{}, {"lora.rank": 2}])
def test_the_thresholds_are_the_best_on_validation_rows_and_travel_with_the_export(settings):
    save_small("bert", transformers.AutoModel)
    choose = random.Random(1)
    # Training misses half of the labels, so 0.5 is too high.
    rows = [{"text": x, "labels": [name for name in labels_of(x) if choose.random() < 0.5]} for x in TEXTS]
    held_out = [{"text": text + " ?", "labels": labels_of(text)} for text in dict.fromkeys(sentences(100, 2))]
    settings = {"init_from": "base", "train.epochs": 1, "optimizer": {"lr": 0, "head_lr": 0}} | settings
    run = tapeformer.train("tasks/classify", settings, data=rows, validation=held_out, quiet=True)
    wanted, lines = np.array([bits_of(row["labels"]) for row in held_out]), run.model.predict(held_out)
    given = np.array([bits_of(line["labels"]) for line in lines])
    plain = tapeformer.load(run.folder / "last.ckpt").predict(held_out)
    for n, name in enumerate(NAMES):
        precision, recall, _ = precision_recall_curve(wanted[:, n], [line["scores"][name] for line in plain])
        best = max(2 * precision * recall / np.maximum(precision + recall, 1e-9))
        usual = f1_score(wanted[:, n], [line["scores"][name] > 0.5 for line in plain])
        best = best if best - usual > 0.5 / wanted[:, n].sum() ** 0.5 else usual  # a smaller gain is noise
        assert run.summary[f"val_f1/{name}"] == pytest.approx(best, abs=1e-4) == f1_score(wanted[:, n], given[:, n])
    assert run.summary["val_f1"] > run.summary["last_val_f1"]

    pipeline = transformers.pipeline("text-classification", str(tapeformer.export(run, "hf", "hf")), top_k=None)
    for line, theirs in zip(lines[:20], pipeline([row["text"] for row in held_out[:20]]), strict=True):
        assert line["scores"] == pytest.approx({each["label"]: each["score"] for each in theirs}, abs=1e-4)
        assert line["labels"] == [each["label"] for each in theirs if each["score"] > 0.5]
    ours = tapeformer.load("hf").evaluate([row | {"labels": ", ".join(row["labels"])} for row in held_out])
    assert ours["f1"] == pytest.approx(f1_score(wanted, given, average="micro"))
    assert ours["macro_f1"] == pytest.approx(f1_score(wanted, given, average="macro"))
    assert ours["accuracy"] == pytest.approx((wanted == given).all(1).mean())


@pytest.mark.parametrize("lowered", [1, 30])
def test_a_few_validation_rows_move_the_thresholds_for_a_large_gain_and_not_for_a_small_one(lowered):
    """The rows want what the model gives, and also the labels that it comes nearest to giving."""
    save_small("bert", transformers.AutoModel)
    rows = [{"text": text, "labels": labels_of(text)} for text in TEXTS]
    settings = {"init_from": "base", "train.epochs": 1, "optimizer": {"lr": 0, "head_lr": 0}}
    first = tapeformer.train("tasks/classify", settings, "first", data=rows[50:], validation=rows[:50], quiet=True)

    def scores_of(model):
        return np.array([list(line["scores"].values()) for line in model.predict(TEXTS[:50])])

    plain = scores_of(tapeformer.load(first.folder / "last.ckpt"))
    wanted = plain >= np.sort(plain[plain < 0.5])[-lowered]
    held_out = [{"text": x, "labels": np.array(NAMES)[bits].tolist()} for x, bits in zip(TEXTS, wanted, strict=False)]
    run = tapeformer.train("tasks/classify", settings, data=rows[50:], validation=held_out, quiet=True)
    # A lower threshold would be perfect in both cases.
    gain = 1 - f1_score(wanted, plain > 0.5, average="micro")
    assert wanted.sum() >= 10 and gain > 0 and (gain > 0.5 / wanted.sum() ** 0.5) == (lowered > 1)
    if lowered > 1:
        assert run.summary["val_f1"] == 1
    else:
        np.testing.assert_allclose(scores_of(run.model), plain, atol=1e-6)


def test_one_bad_cell_in_the_columns_of_the_labels_is_left_out_or_named():
    def preview(cell):
        rows = [[text, *bits_of(labels_of(text))] for text in TEXTS]
        rows[3][2] = cell
        with open("rows.csv", "w", newline="") as file:
            csv.writer(file).writerows([["text", *NAMES], *rows])
        return tapeformer.preview("tasks/classify", SMALL, data="rows.csv", quiet=True)

    for shown in map(preview, ["NaN", "#DIV/0!"]):
        assert shown["rows"] + shown["validation_rows"] == len(TEXTS) - 1 and list(shown["labels"]) == NAMES
    with pytest.raises(tapeformer.InputError, match='rows.csv:5: "cat" holds "about 1"'):
        preview("about 1")


def test_rows_with_no_label_are_counted(capfd):
    rows = [{"text": text, "labels": labels_of(text)} for text in TEXTS]
    held_out = [{"text": "a", "labels": []}, {"text": "b", "labels": NAMES}]
    tapeformer.preview("tasks/classify", SMALL, data=rows, validation=held_out)
    log, count = capfd.readouterr().err, sum(not row["labels"] for row in rows)
    assert f"{count} of the {len(rows)} rows in" in log and "1 of the 2 rows in" in log
    words = [{"tokens": [x, "a"], "tags": ["?", "?"] if n < 3 else ["O", "B-PER"]} for n, x in enumerate(TEXTS)]
    tapeformer.preview("tasks/tag", SMALL | {"model.family": "encoder"}, data=words, validation=words[5:])
    assert "nothing is scored in 3 rows of" in capfd.readouterr().err
