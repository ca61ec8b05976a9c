"""With few rows, a new head starts from the fit that scikit-learn finds on the frozen model's mean states."""

import numpy as np
import pytest
import tapeformer
import torch
import transformers
from package import own_folders  # noqa: F401
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from sklearn.linear_model import LogisticRegression, Ridge
from small_models import load, save_small, sentences

TEXTS, OTHERS = list(dict.fromkeys(sentences(60))), [text + " ?" for text in sentences(30, 2)]
CLASSIFIER = transformers.AutoModelForSequenceClassification


def started(task, label_of, settings=None, out="run"):
    """A run whose steps change nothing."""
    rows, held_out = ([{"text": text, "label": label_of(text)} for text in texts] for texts in (TEXTS, OTHERS))
    settings = {"init_from": "base", "optimizer": {"lr": 0, "head_lr": 0}, "train.epochs": 1} | (settings or {})
    return tapeformer.train(f"tasks/{task}", settings, out, data=rows, validation=held_out, quiet=True)


def features(tokenizer, pool):
    """Those of TEXTS and of OTHERS, centred, with a mean length of 1."""
    body = transformers.AutoModel.from_pretrained("base").eval()
    with torch.no_grad():
        states = [pool(body(**tokenizer(x, return_tensors="pt")).last_hidden_state[0]) for x in TEXTS + OTHERS]
    known, new = np.split(np.array(states), [len(TEXTS)])
    return known, new, np.sqrt(((known - known.mean(0)) ** 2).sum(1).mean())


def animal(text):
    return next((name for name in ("cat", "dog") if name in text), "other")


@pytest.mark.parametrize("kind", ["bert", "distilbert"])
def test_an_encoder_starts_from_logistic_regression_on_its_mean_state_and_stays_a_stock_model(kind):
    tokenizer = save_small(kind, transformers.AutoModel)
    run = started("classify", lambda text: ["cat", "dog", "other"].index(animal(text)))
    ours = np.array([list(line["scores"].values()) for line in run.model.predict(OTHERS)])
    exported, read = load(CLASSIFIER, tapeformer.export(run, "hf", "hf")), []
    assert exported.config.model_type == kind and exported.config.num_hidden_layers == 3
    exported.classifier.register_forward_pre_hook(lambda _, given: read.append(given[0].detach().numpy()))
    theirs = exported(**tokenizer(TEXTS + OTHERS, padding=True, return_tensors="pt")).logits.softmax(-1)
    np.testing.assert_allclose(ours, theirs[len(TEXTS) :].detach().numpy(), atol=1e-4)

    known, new = np.split(read[0] - read[0][: len(TEXTS)].mean(0), [len(TEXTS)])
    means, _, _ = features(tokenizer, lambda states: torch.layer_norm(states.mean(0), [32]).numpy())
    assert np.corrcoef(known.ravel(), (means - means.mean(0)).ravel())[0, 1] > 0.97
    length = np.sqrt((known**2).sum(1).mean())
    fit = LogisticRegression(C=100, tol=1e-7, max_iter=1000).fit(known / length, list(map(animal, TEXTS)))
    np.testing.assert_allclose(ours, fit.predict_proba(new / length), atol=0.01)


def test_a_decoders_score_starts_from_ridge_regression():
    tokenizer = save_small("llama", transformers.AutoModelForCausalLM)
    known, new, length = features(tokenizer, lambda states: states[-1].numpy())
    fit = Ridge(alpha=1, fit_intercept=False).fit(known / length, [len(text) / 7 for text in TEXTS])
    run = started("classify", lambda text: len(text) / 7, {"objective.loss": "squared_error"})
    np.testing.assert_allclose([x["score"] for x in run.model.predict(OTHERS)], fit.predict(new / length), atol=0.02)


def test_a_head_that_has_learnt_is_kept_and_many_rows_need_no_fit():
    save_small("bert", transformers.AutoModel)
    first = started("classify", animal)
    further = started("classify", lambda text: animal(text[::-1] + text[:3]), {"init_from": "run"}, "further")
    assert further.model.predict(OTHERS) == first.model.predict(OTHERS)
    assert first.summary["fitted_head"] and "fitted_head" not in further.summary
    plain = started("classify", animal, {"train.fit_head_below": len(TEXTS)}, "plain").model.config
    assert (plain["model.layers"], plain["objective.label_smoothing"]) == (2, 0.1)


def test_the_names_of_the_classes_join_the_fit_only_if_they_agree_with_the_rows():
    save_small("bert", transformers.AutoModel)
    names = ["cat", "Paris", "roof"]

    def scores(shift, spelt, out):
        rows = [{"text": " ".join([names[n % 3]] * (1 + n // 3)), "label": spelt[(n + shift) % 3]} for n in range(9)]
        settings = {"init_from": "base", "model.labels": spelt, "optimizer": {"lr": 0, "head_lr": 0}, "train.steps": 1}
        run = tapeformer.train("tasks/classify", settings, out, data=rows, validation=rows, quiet=True)
        return np.array([list(line["scores"].values()) for line in run.model.predict(OTHERS)])

    codes = ["é", "ü", "ñ"]  # which are all one unknown token
    assert np.abs(scores(0, names, "a") - scores(0, codes, "b")).max() > 0.01
    np.testing.assert_array_equal(scores(1, names, "c"), scores(1, codes, "d"))


def test_a_tagger_starts_from_a_fit_to_its_words():
    save_small("bert", transformers.AutoModel)
    rows = [{"tokens": x.split(), "tags": ["B-PER" if w == "Ada" else "O" for w in x.split()]} for x in sentences(200)]
    settings = {"init_from": "base", "optimizer": {"lr": 0, "head_lr": 0}, "train.steps": 1}
    assert tapeformer.train("tasks/tag", settings, data=rows, quiet=True).summary["val_f1"] > 0.7


@pytest.mark.parametrize(
    ("settings", "first_rate"), [({}, 3e-5 / 2), ({"schedule.warmup_steps": 15, "optimizer.lr": 1e-3}, 1e-3 / 15)]
)
def test_the_rate_and_the_warm_up_suit_a_short_run_unless_they_are_set(settings, first_rate):
    save_small("bert", transformers.AutoModel)
    rows = [{"text": text, "label": animal(text)} for text in TEXTS]
    settings = {"init_from": "base", "train.steps": 20} | settings
    run = tapeformer.train("tasks/classify", settings, data=rows, stop_after=1, quiet=True)
    assert run.metrics[1]["lr"] == pytest.approx(first_rate, 1e-3)


@pytest.mark.parametrize(("rate", "best_step"), [(1e-4, 6), (1.0, 0)])
def test_the_last_step_is_kept_unless_it_is_clearly_worse(rate, best_step):
    save_small("bert", transformers.AutoModel)
    rows = [{"text": text, "label": animal(text)} for text in TEXTS]
    settings = {"init_from": "base", "optimizer.lr": rate, "train": {"steps": 6, "eval_every": 2}}
    run = tapeformer.train("tasks/classify", settings, data=rows, validation=rows, quiet=True)
    assert run.summary["best_step"] == best_step


def test_a_head_is_fitted_through_a_transform_with_dynamic_tanh():
    """Its tokenizer also lacks the name of the class "other"."""
    shape = {"family": "encoder", "layers": 1, "width": 32, "heads": 2, "norm": "dyt", "pooler": "transform"}
    first = {"model": shape | {"pooling": "mean"}, "data.tokenizer": "word", "train.steps": 1, "optimizer.lr": 0}
    others = [{"text": text, "label": "ab"[len(text) % 2]} for text in TEXTS + OTHERS]
    tapeformer.train("tasks/classify", first, "base", data=others, quiet=True)
    rows = [{"text": text, "label": animal(text)} for text in TEXTS]
    assert started("classify", animal).model.evaluate(rows)["accuracy"] > 0.9


MANY = {"init_from": "base", "train": {"fit_head_below": 10, "steps": 1}}


@pytest.mark.parametrize(
    ("pooling", "settings", "layers"),
    [
        ("mean", {}, 3),
        ("cls", {}, 2),
        ("mean", {"model.pooling": "first"}, 2),
        ("mean", {"train.keep_mean_pooling": False}, 2),
        ("mean", {"lora.rank": 2}, 2),
    ],
)
def test_with_many_rows_a_model_that_was_trained_on_its_mean_state_goes_on_reading_that(pooling, settings, layers):
    tokenizer = save_small("bert", transformers.AutoModel, "body")
    SentenceTransformer(modules=[modules.Transformer("body"), modules.Pooling(32, pooling)]).save("base")
    rows = [{"text": text, "label": animal(text)} for text in TEXTS]
    run = tapeformer.train("tasks/classify", MANY | settings, data=rows, quiet=True)
    assert run.config["model.layers"] == layers and "fitted_head" not in run.summary
    theirs = load(CLASSIFIER, tapeformer.export(run, "hf", "hf"))(**tokenizer(TEXTS[0], return_tensors="pt")).logits
    np.testing.assert_allclose(run.model.logits(TEXTS[0]), theirs.detach().numpy(), atol=1e-4)


@pytest.mark.parametrize(
    ("rows", "settings", "held_out"),
    [(4000, {}, 400), (7000, {}, 500), (12000, {}, 600), (7000, {"data.validation_fraction": 0.1}, 700)],
)
def test_a_large_file_holds_out_a_smaller_share_unless_that_is_set(rows, settings, held_out):
    data = [{"text": str(n), "label": "ab"[n % 2]} for n in range(rows)]
    settings = {"model": {"layers": 1, "width": 16, "heads": 2}, "data.tokenizer": "byte"} | settings
    assert tapeformer.preview("tasks/classify", settings, data=data, quiet=True)["validation_rows"] == held_out


@pytest.mark.parametrize(("rate", "is_noise"), [(1e-4, True), (1.0, False)])
def test_with_many_rows_an_earlier_step_must_lead_by_a_standard_error(rate, is_noise):
    """Step 0 agrees with two thirds of the validation rows, and the rest have a class that it ranks last."""
    save_small("bert", CLASSIFIER, id2label=dict(enumerate(["cat", "dog", "other"])))
    texts = [text + " ?" for text in dict.fromkeys(sentences(300, 2))]
    scores = [line["scores"] for line in tapeformer.load("base").predict(texts)]
    held_out = [{"text": texts[n], "label": (max if n % 3 else min)(x, key=x.get)} for n, x in enumerate(scores)]
    rows = [{"text": text, "label": animal(text)} for text in TEXTS]
    settings = {"init_from": "base", "optimizer": {"lr": rate, "head_lr": rate}, "train.steps": 1}
    run = tapeformer.train("tasks/classify", settings, data=rows, validation=held_out, quiet=True)
    first, last = (line["val_accuracy"] for line in run.metrics)
    assert first > last and (first - last < (last * (1 - last) / len(texts)) ** 0.5) == is_noise
    assert run.summary["best_step"] == int(is_noise)
