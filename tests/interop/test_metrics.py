"""The metrics that teams report, against scikit-learn, seqeval and sentence-transformers."""

import json
import random

import numpy as np
import pytest
import seqeval.metrics
import tapeformer
import transformers
from conftest import tapeformer as command
from package import own_folders  # noqa: F401
from scipy.stats import pearsonr
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.cross_encoder.evaluation import CrossEncoderRerankingEvaluator
from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator
from sklearn import metrics
from small_models import save_small, sentences, write_rows

CLASSIFIER = transformers.AutoModelForSequenceClassification
NAMES = ("precision", "recall", "f1", "support")


def distinct_sentences(count, seed):
    return list(dict.fromkeys(sentences(2 * count, seed)))[:count]


def test_each_class_has_scikit_learns_metrics_in_eval_the_summary_and_the_report():
    save_small("bert", transformers.AutoModel)
    choose = random.Random(1)

    def rows(count, seed):
        texts = distinct_sentences(count, seed)
        return [{"text": x, "label": "<i>cat" if "cat" in x else choose.choice("aabbc")} for x in texts]

    held_out = [row | {"text": row["text"] + " ?"} for row in rows(60, 2)]
    settings = {"init_from": "base", "train.epochs": 1}
    run = tapeformer.train("tasks/classify", settings, data=rows(60, 1), validation=held_out, quiet=True)
    wanted, given = [row["label"] for row in held_out], [line["label"] for line in run.model.predict(held_out)]
    columns = metrics.precision_recall_fscore_support(wanted, given, zero_division=0)
    expected = {f"macro_{name}": column.mean() for name, column in zip(NAMES[:3], columns[:3], strict=True)}
    for name, column in zip(NAMES, columns, strict=True):
        expected |= {f"{name}/{label}": value for label, value in zip(sorted({*wanted, *given}), column, strict=True)}
    ours = run.model.evaluate(held_out)
    assert 0 < expected["macro_f1"] < 1
    assert {name: ours[name] for name in expected} == pytest.approx(expected)
    assert {name: run.summary["val_" + name] for name in expected} == pytest.approx(expected, abs=1e-4)
    cells = [f"{expected[name + '/a']:.3f}" for name in NAMES[:3]]
    printed = command("eval", run.folder, "--data", write_rows("test.jsonl", held_out))
    assert ["a", *cells, str(wanted.count("a"))] in [line.split() for line in printed.splitlines()]
    page = (run.folder / "report.html").read_text()
    assert "macro_f1" in page and all(cell in page for cell in cells) and "<i>cat" not in page


def test_each_entity_type_has_seqevals_metrics():
    tags, choose = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"], random.Random(2)
    save_small("bert", transformers.AutoModelForTokenClassification, id2label=dict(enumerate(tags)))
    model, texts, given = tapeformer.load("base"), sentences(40), []
    for text, line in zip(texts, model.predict(texts), strict=True):
        given.append(["O"] * len(text.split()))
        for entity in line["entities"]:
            first, count = len(text[: entity["start"]].split()), len(entity["text"].split())
            given[-1][first : first + count] = ["B-" + entity["label"]] + ["I-" + entity["label"]] * (count - 1)
    wanted = [[tag if choose.random() < 0.6 else choose.choice(tags) for tag in row] for row in given]
    ours = model.evaluate([{"tokens": text.split(), "tags": row} for text, row in zip(texts, wanted, strict=True)])
    theirs = seqeval.metrics.classification_report(wanted, given, output_dict=True, zero_division=0)
    forms = {"PER": "{}/PER", "LOC": "{}/LOC", "micro avg": "{}", "macro avg": "macro_{}"}
    for row, form in forms.items():
        expected = [theirs[row][name] for name in ("precision", "recall", "f1-score")]
        assert [ours[form.format(name)] for name in NAMES[:3]] == pytest.approx(expected)
    assert 0 < ours["f1"] < 1 and ours["support/PER"] == theirs["PER"]["support"]


def test_a_reranker_has_the_errors_and_rankings_of_other_tools():
    save_small("bert", CLASSIFIER, num_labels=1)
    passages, choose = distinct_sentences(90, 3), random.Random(3)
    samples = [{"query": query, "positive": [], "negative": []} for query in distinct_sentences(6, 4)]
    rows = []
    for n, passage in enumerate(passages):
        is_relevant = n < 6 or choose.random() < 0.15
        samples[n % 6]["positive" if is_relevant else "negative"].append(passage)
        rows.append({"query": samples[n % 6]["query"], "passage": passage, "label": int(is_relevant)})
    model = tapeformer.load("base")
    ours, theirs = model.evaluate(rows), CrossEncoderRerankingEvaluator(samples)(CrossEncoder("base"))
    assert (ours["mrr@10"], ours["ndcg@10"]) == pytest.approx((theirs["mrr@10"], theirs["ndcg@10"]))
    wanted, given = np.array([row["label"] for row in rows]), np.array([x["score"] for x in model.predict(rows)])
    assert ours["mae"] == pytest.approx(metrics.mean_absolute_error(wanted, given), abs=1e-4)
    assert ours["pearson"] == pytest.approx(pearsonr(wanted, given).statistic, abs=1e-4)
    grades = np.array([choose.randrange(4) if n >= 6 else 3 for n in range(90)])
    graded = model.evaluate([row | {"label": int(grade)} for row, grade in zip(rows, grades, strict=True)])
    assert graded["ndcg@10"] == pytest.approx(metrics.ndcg_score(grades.reshape(-1, 6).T, given.reshape(-1, 6).T, k=10))


def test_the_passages_of_one_query_are_held_out_together():
    save_small("bert", CLASSIFIER, num_labels=1)
    rows = [{"query": f"cat {'a' * (n // 5)}", "passage": x, "label": n % 5 // 4} for n, x in enumerate(sentences(100))]
    run = tapeformer.train("tasks/rerank", {"init_from": "base", "train.steps": 1}, data=rows, quiet=True)
    held_out = json.loads((run.folder / "review.json").read_text())["mistakes"]
    assert len(held_out) == 10 and len({row["text"] for row in held_out}) == 2 and run.summary["val_mrr@10"] >= 0.2


def test_an_embedder_searches_all_the_passages_as_sentence_transformers_does():
    save_small("bert", transformers.AutoModel)
    queries = distinct_sentences(50, 5)
    rows = [{"query": x, "positive": f"{x} {'dog ' * (n % 7)}?"} for n, x in enumerate(queries + queries[:30])]
    for row, negative in zip(rows, distinct_sentences(80, 6), strict=True):
        row["negative"] = negative + " #"
    corpus = {text: text for row in rows for text in (row["positive"], row["negative"])}
    relevant = {query: {row["positive"] for row in rows if row["query"] == query} for query in queries}
    search = InformationRetrievalEvaluator({query: query for query in queries}, corpus, relevant)
    ours, theirs = tapeformer.load("base").evaluate(rows), search(SentenceTransformer("base"))
    for name in ("accuracy@1", "recall@1", "recall@5", "recall@10", "mrr@10", "ndcg@10"):
        assert 0 < ours[name] == pytest.approx(theirs["cosine_" + name]), name
    assert ours["recall@10"] < 1
