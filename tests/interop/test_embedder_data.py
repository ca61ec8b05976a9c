"""Embedders that learn from scored pairs, and from texts with classes."""

import numpy as np
import pytest
import sentence_transformers
import tapeformer
import torch
import transformers
from package import own_folders, weights  # noqa: F401
from small_models import assert_stepped, descend, save_small, sentences, write_rows


def test_scored_pairs_have_pytorchs_gradient_at_any_scale_and_in_any_micro_batches():
    save_small("bert", transformers.AutoModel)
    theirs = sentence_transformers.SentenceTransformer("base").eval()
    sides, scores = (sentences(6, 1), sentences(6, 2)), torch.tensor([0, 5, 2.5, 2.5, 1, 4])
    cosines = 20 * torch.cosine_similarity(*(theirs(theirs.preprocess(side))["sentence_embedding"] for side in sides))
    signs = (scores[:, None] - scores).sign()
    losses = torch.nn.functional.softplus(-signs * (cosines[:, None] - cosines)) * signs.abs()
    expected = (losses.sum(1) / signs.abs().sum(1)).mean()
    expected.backward()
    for size, scale in ((6, 1), (4, 20)):
        rows = zip(*sides, (scale * scores).tolist(), strict=True)
        rows = [{"sentence1": a, "sentence2": b, "similarity": score} for a, b, score in rows]
        run = descend(rows, {"objective.kind": "contrastive", "train.micro_batch_size": size}, out=f"run{size}")
        assert run.metrics[0]["loss"] == pytest.approx(expected.item(), 1e-4)
        assert run.summary["main_metric"] == "spearman" and run.summary["frequency_loss"] == pytest.approx(0.693, 1e-3)
        exported = sentence_transformers.SentenceTransformer(str(tapeformer.export(run, "hf", "hf")))
        assert_stepped(theirs[0].auto_model, exported[0].auto_model)


def test_texts_of_one_class_come_together_and_the_run_resumes_to_the_same_bits():
    save_small("bert", transformers.AutoModel)
    animals = ["cat", "dog", "bird"]
    texts = [text for text in dict.fromkeys(sentences(500)) if sum(name in text for name in animals) == 1]
    rows = [{"id": n, "text": x, "intent": next(a for a in animals if a in x)} for n, x in enumerate(texts)]
    file = write_rows("rows.jsonl", [*rows[:120], {"id": 0, "text": "alone", "intent": "other"}])
    settings = {"init_from": "base", "data.path": file, "optimizer.lr": 3e-3, "train": {"epochs": 6, "batch_size": 16}}
    run = tapeformer.train("tasks/embed", settings, "whole", quiet=True)
    before, after = (model.evaluate(rows[120:]) for model in (tapeformer.load("base"), run.model))
    assert after["ndcg@10"] > before["ndcg@10"] + 0.1
    vectors, classes = run.model.embed(texts[120:]), np.array([row["intent"] for row in rows[120:]])
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    nearest = (vectors @ vectors.T - 9 * np.eye(len(vectors))).argmax(1)
    assert after["accuracy@1"] == pytest.approx((classes[nearest] == classes).mean())
    tapeformer.train("tasks/embed", settings, "cut", stop_after=10, quiet=True)
    assert weights(tapeformer.train("tasks/embed", settings, "cut", resume=True, quiet=True)) == weights(run)


@pytest.mark.parametrize(("rate", "outcome"), [(1e-3, "trained"), (1e-7, "stalled")])
def test_an_embedder_that_improves_in_a_few_steps_has_trained_even_if_it_is_surer_than_it_should_be(rate, outcome):
    save_small("bert", transformers.AutoModel)
    rows = [{"anchor": a, "positive": b} for a, b in zip(sentences(12, 1), sentences(12, 2), strict=True)]
    settings = {"init_from": "base", "optimizer.lr": rate, "model.dropout": 0, "objective.similarity_scale": 100}
    summary = tapeformer.train("tasks/embed", settings, data=rows, validation=rows, quiet=True).summary
    assert summary["steps"] == 2 and summary["last_val_loss"] > summary["frequency_loss"]
    assert summary["outcome"] == outcome
