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
    assert (ours["judged_mrr@10"], ours["judged_ndcg@10"]) == pytest.approx((theirs["mrr@10"], theirs["ndcg@10"]))
    for sample in samples:
        sample["negative"] = [passage for passage in passages if passage not in sample["positive"]]
    theirs = CrossEncoderRerankingEvaluator(samples)(CrossEncoder("base"))
    assert (ours["mrr@10"], ours["ndcg@10"]) == pytest.approx((theirs["mrr@10"], theirs["ndcg@10"]))
    assert 0 < ours["ndcg@10"] < ours["judged_ndcg@10"] and (ours["ranked_queries"], ours["ranked_passages"]) == (6, 90)
    wanted, given = np.array([row["label"] for row in rows]), np.array([x["score"] for x in model.predict(rows)])
    assert ours["mae"] == pytest.approx(metrics.mean_absolute_error(wanted, given), abs=1e-4)
    assert ours["pearson"] == pytest.approx(pearsonr(wanted, given).statistic, abs=1e-4)
    grades = np.array([choose.randrange(4) if n >= 6 else 3 for n in range(90)])
    graded = model.evaluate([row | {"label": int(grade)} for row, grade in zip(rows, grades, strict=True)])
    by_query = grades.reshape(-1, 6).T, given.reshape(-1, 6).T
    assert graded["judged_ndcg@10"] == pytest.approx(metrics.ndcg_score(*by_query, k=10))


def judged_rows(seed, queries=5, passages=24):
    """Each query judges some passages of one pool, from 0 to 3. Also the table of all the grades."""
    choose, pool = random.Random(seed), distinct_sentences(passages, seed)
    rows = [
        {"query": query + " ?", "passage": passage, "label": choose.randrange(4) if n else 3}
        for query in distinct_sentences(queries, seed + 100)
        for n, passage in enumerate(choose.sample(pool, 7))
    ]
    asked, pool = (list(dict.fromkeys(row[name] for row in rows)) for name in ("query", "passage"))
    grades = np.zeros((len(asked), len(pool)))
    for row in rows:
        grades[asked.index(row["query"]), pool.index(row["passage"])] = row["label"]
    return rows, asked, pool, grades


def rankings_of(grades, scores):
    hits = np.take_along_axis(grades >= grades.max() / 2, np.argsort(-scores), 1)
    result = {f"recall@{k}": (hits[:, :k].sum(1) / hits.sum(1)).mean() for k in (1, 5, 10)}
    result["mrr@10"] = (hits[:, :10].any(1) / (hits.argmax(1) + 1)).mean()
    return result | {"ndcg@10": metrics.ndcg_score(grades, scores, k=10)}


def test_a_reranker_ranks_passages_that_queries_share_and_those_of_a_file_of_right_answers():
    save_small("bert", CLASSIFIER, num_labels=1)
    rows, asked, pool, grades = judged_rows(1)
    scores = CrossEncoder("base").predict([(query, passage) for query in asked for passage in pool]).reshape(5, -1)
    ours, expected = tapeformer.load("base").evaluate(rows), rankings_of(grades, scores)
    assert {name: ours[name] for name in expected} == pytest.approx(expected)

    right = [{"query": query, "passage": pool[n], "label": 1} for n, query in enumerate(asked)]
    ours, expected = tapeformer.load("base").evaluate(right), rankings_of(np.eye(5), scores[:, :5])
    assert {name: ours[name] for name in expected} == pytest.approx(expected)

    one = tapeformer.load("base", {"train.ranked_queries": 1})
    sampled, each = one.evaluate(rows), [metrics.ndcg_score(grades[[n]], scores[[n]], k=10) for n in range(5)]
    assert sampled["ranked_queries"] == 1 and np.isclose(each, sampled["ndcg@10"]).any()
    assert one.evaluate(rows[::-1])["ndcg@10"] == pytest.approx(sampled["ndcg@10"])
    assert "ndcg@10" not in tapeformer.load("base", {"train.ranked_queries": 0}).evaluate(rows)


def test_a_run_ranks_once_and_for_no_more_queries_than_its_training_affords(capfd):
    save_small("bert", CLASSIFIER, num_labels=1)
    held_out, _, pool, _ = judged_rows(2)
    rows, held_out = ([row | {"label": row["label"] / 3} for row in x] for x in (judged_rows(3)[0], held_out))
    settings = {"init_from": "base", "train.steps": 2}
    run = tapeformer.train("tasks/rerank", settings, "short", data=rows, validation=held_out)
    assert run.summary["val_ranked_queries"] == (count := 2 * 2 * 16 // len(pool)) < 5
    assert capfd.readouterr().err.count(f"ranking all {len(pool)} passages for {count} of the 5 queries") == 1
    assert "val_judged_ndcg@10" in run.metrics[0] and not any("val_ndcg@10" in line for line in run.metrics)
    again = json.loads(command("eval", run.folder, f"train.ranked_queries={count}", "--json"))
    assert again["ndcg@10"] == pytest.approx(run.summary["val_ndcg@10"])
    assert "recall@10" in (run.folder / "report.html").read_text() and run.model.evaluate()["ranked_queries"] == 5


def test_an_embedder_on_scored_pairs_searches_all_the_passages():
    save_small("bert", transformers.AutoModel)
    rows, asked, pool, grades = judged_rows(4)
    theirs = SentenceTransformer("base")
    expected = rankings_of(grades, theirs.similarity(theirs.encode(asked), theirs.encode(pool)).numpy())
    ours = tapeformer.load("base").evaluate(rows)
    assert {name: ours[name] for name in expected} == pytest.approx(expected)
    assert ours["ndcg@10"] < ours["judged_ndcg@10"]


def test_the_passages_of_one_query_are_held_out_together():
    save_small("bert", CLASSIFIER, num_labels=1)
    rows = [{"query": f"cat {'a' * (n // 5)}", "passage": x, "label": n % 5 // 4} for n, x in enumerate(sentences(100))]
    run = tapeformer.train("tasks/rerank", {"init_from": "base", "train.steps": 1}, data=rows, quiet=True)
    held_out = json.loads((run.folder / "review.json").read_text())["mistakes"]
    assert len(held_out) == 10 and len({row["text"] for row in held_out}) == 2
    assert run.summary["val_judged_mrr@10"] >= 0.2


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


def test_eval_reads_a_long_row_as_far_as_predict_does():
    save_small("bert", CLASSIFIER, num_labels=1)
    rows = [{"text": text, "label": n / 7} for n, text in enumerate(distinct_sentences(20, 7))]
    settings = {"init_from": "base", "model.context": 16, "train.steps": 1}
    model = tapeformer.train("tasks/classify", settings, data=rows, quiet=True).model
    long = [row | {"text": rows[0]["text"] * 2 + row["text"]} for row in rows]
    given = [result["score"] for result in model.predict(long)]
    assert len(set(given)) > 1
    wanted = [row["label"] for row in long]
    assert model.evaluate(long)["mae"] == pytest.approx(metrics.mean_absolute_error(wanted, given), abs=1e-6)
