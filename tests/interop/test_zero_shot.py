"""Zero-shot scores, against a plain implementation with transformers and against lm-evaluation-harness."""

import json
import math
import random
import site
import sys
from pathlib import Path

import conftest
import numpy as np
import pandas as pd
import pytest
import tapeformer
import torch
import transformers
from package import own_folders, train  # noqa: F401
from readers import load_transformers
from small_models import WORDS, save_small, sentences, write_rows
from tapeformer import nn
from tokenizers import processors

CHOICE = {"context": "the cat", "choices": ["sat", "ran"], "gold": 0}


def trained(tokenizer="bpe", steps=2, **model):
    """It has a context of 32 tokens."""
    book = write_rows("book.jsonl", [{"text": text + "\n"} for text in sentences(60, longest=30)])
    data = {"tokenizer": tokenizer} | ({"vocab_size": 290} if tokenizer == "bpe" else {})
    settings = {"train": {"steps": steps, "eval_every": steps, "threads": 1}, "schedule.warmup_steps": 0}
    run = train(book, settings | {"data": data, "model": model, "optimizer.lr": 0.01})
    return tapeformer.load(run.folder, {"train.threads": 1}, quiet=True)


def shaken(model):
    """With large random weights, every token of a context matters."""
    draw = np.random.default_rng(1)
    weights = model.parameters()
    model.assign({name: x + 0.2 * draw.standard_normal(x.shape, np.float32) for name, x in weights.items()})
    return model


def exported(model):
    tapeformer.export(model, "hf", "hf", quiet=True)
    return "hf"


def choice_rows(count, longest=4):
    """Contexts are empty, short or too long, and may end in white space. Choices may start alike, or be equal."""
    choose = random.Random(2)

    def words(least, most):
        return " ".join(choose.choices(WORDS, k=choose.randint(least, most)))

    rows = []
    for i in range(count):
        context = "" if i % 6 == 0 else words(1, choose.choice([3, 8, 40])) + choose.choice(["", "", " ", "\n"])
        start = choose.choice(["", words(1, 2) + " "])
        choices = [start + words(1, longest) for _ in range(choose.choice([2, 3, 10]))]
        choices += choices[:1] if i % 5 == 0 else []
        rows.append({"context": context, "choices": choices, "gold": choose.randrange(len(choices))})
    return rows


class Reference:
    """One sequence at a time, with all its logits."""

    def __init__(self, folder):
        self.model, self.tokenizer = load_transformers(folder), transformers.AutoTokenizer.from_pretrained(folder)
        self.room = self.model.config.max_position_embeddings
        declared = [self.tokenizer.bos_token_id, self.tokenizer.eos_token_id]
        self.start = next(token for token in [*declared, *self.tokenizer.encode("\n"), 0] if token is not None)

    def score(self, context, answer):
        """The log-probability, and whether greedy decoding gives the answer."""
        if context:
            before = self.tokenizer.encode(context.rstrip())
            after = self.tokenizer.encode(context + " " + answer)[len(before) :]
        else:
            before, after = [self.start], self.tokenizer.encode(" " + answer, add_special_tokens=False)
        stride = self.room if len(after) <= self.room else self.room // 2
        total, greedy = 0.0, True
        for end in range(len(after), 0, -stride):
            ids, scored = torch.tensor((before + after[:end])[-self.room - 1 :]), min(stride, end)
            with torch.no_grad():
                log_probs = self.model(ids[None, :-1]).logits[0, -scored:].double().log_softmax(-1)
            total += log_probs[range(scored), ids[-scored:]].sum().item()
            greedy &= bool((log_probs.argmax(-1) == ids[-scored:]).all())
        return total, greedy


def assert_same_choices(model, rows, scores):
    """Every row has the same best choice as `scores` give, by both measures."""
    per_character = [
        np.divide(own, [len(text) for text in row["choices"]]) for row, own in zip(rows, scores, strict=True)
    ]
    for key, values in (("accuracy", scores), ("accuracy_normalised", per_character)):
        best = [row | {"gold": int(np.argmax(own))} for row, own in zip(rows, values, strict=True)]
        assert model.evaluate(task=best)[key] == 1
        right = [row["gold"] == np.argmax(own) for row, own in zip(rows, values, strict=True)]
        assert model.evaluate(task=rows)[key] == pytest.approx(np.mean(right))


def assert_agrees(model, reference, rows):
    scores = [[reference.score(row["context"], choice)[0] for choice in row["choices"]] for row in rows]
    assert_same_choices(model, rows, scores)
    alone = [{"context": row["context"], "continuation": row["choices"][0]} for row in rows]
    for row, own in zip(alone, scores, strict=True):
        assert -math.log(model.evaluate(task=row)["perplexity"]) == pytest.approx(own[0], rel=1e-4), row
    mean = np.mean([own[0] for own in scores])
    assert -math.log(model.evaluate(task=alone)["perplexity"]) == pytest.approx(mean, rel=1e-4)


@pytest.mark.parametrize("tokenizer", ["bpe", "byte", "char", "word"])
def test_our_models_score_as_in_transformers(tokenizer):
    model = shaken(trained(tokenizer))
    rows = choice_rows(18, longest=9 if tokenizer == "char" else 4)  # some answers then pass the context
    if tokenizer == "char":
        rows[1]["context"] = "the cät ☃ sat"
    assert_agrees(model, Reference(exported(model)), rows)


@pytest.mark.parametrize("start", [None, "<s>"])
def test_a_published_model_gets_the_start_token_of_its_tokenizer(start):
    """config.json names a start token in both cases."""
    auto, settings = transformers.AutoModelForCausalLM, {"bos_token_id": 0, "eos_token_id": 2}
    tokenizer = save_small("llama", auto, max_position_embeddings=48, **settings)
    if start:
        tokenizer.bos_token = start
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
        tokenizer.save_pretrained("base")
    reference = Reference("base")
    assert (reference.tokenizer.encode("the")[0] == 0) == bool(start)
    assert_agrees(tapeformer.load("base", {"train.threads": 1}), reference, choice_rows(12))


@pytest.mark.parametrize("cache", [False, True])
def test_a_block_of_ones_own_scores_as_the_built_in_one(cache):
    tapeformer.block("scored", cache=cache)(nn.Block)
    model, rows = shaken(trained(block="scored")), choice_rows(12)

    def score(context, choice):
        return -math.log(model.evaluate(task={"context": context, "continuation": choice})["perplexity"])

    assert_same_choices(model, rows, [[score(row["context"], choice) for choice in row["choices"]] for row in rows])
    assert model.evaluate(task=rows) == shaken(trained()).evaluate(task=rows)


def test_a_continuation_counts_if_every_token_is_the_greedy_one():
    Path("book.txt").write_text("one two three four five " * 200)
    settings = {"train": {"steps": 60, "eval_every": 60, "threads": 1}, "optimizer.lr": 0.01}
    settings |= {"schedule.warmup_steps": 0, "data.tokenizer": "word"}
    model = tapeformer.load(train("book.txt", settings).folder, quiet=True)

    def scores(context, continuation):
        return model.evaluate(task={"context": context, "continuation": continuation})

    answers = ["three", " three", "three four five", "three five", "four four"]
    assert [scores("one two", answer)["accuracy"] for answer in answers] == [1, 1, 1, 0, 0]
    assert scores("one two " + "three four five one two " * 9, "three")["rows_truncated"] == 1
    # Unknown words are left out of a context, but an answer that has one cannot be written.
    assert scores("one zero two", "three") == scores("one two", "three") | {"rows_with_unknown_text": 1}
    assert scores("one two", "three zero") == {"rows": 1, "accuracy": 0, "rows_with_unknown_text": 1}
    assert model.evaluate(task={"context": "one", "choices": ["zero", "five"], "gold": 1})["accuracy"] == 1
    assert model.evaluate(task={"context": "one", "choices": ["zero", "nil"], "gold": 0})["accuracy"] == 0


def test_sentence_pairs_are_choices_with_no_context():
    model = shaken(trained())
    reference = Reference(exported(model))
    pairs = [sorted(sentences(2, seed), key=lambda text: -reference.score("", text)[0]) for seed in range(8)]
    rows = [{"sentence_good": good, "sentence_bad": bad} for good, bad in [*pairs, ("the cat", "the cat")]]
    assert model.evaluate(task=rows) == {"rows": 9, "accuracy": 1}  # the first wins a tie
    assert model.evaluate(task=[{"sentence_good": bad, "sentence_bad": good} for good, bad in pairs])["accuracy"] == 0


def test_every_format_gives_the_same_scores():
    model, rows = shaken(trained()), choice_rows(12)
    rows[2]["choices"][0] = 'it\'s "é" \\ \x7f\u200b,\n'
    wanted = model.evaluate(task=rows)
    frame = pd.DataFrame(rows).assign(id=7)
    frame.to_parquet("task.parquet")
    frame.to_csv("python.csv")
    frame.assign(choices=frame.choices.map(json.dumps)).rename(columns=str.title).to_csv("json.csv", index=False)
    pd.read_parquet("task.parquet").to_csv("numpy.csv")
    Path("parts").mkdir()
    write_rows("parts/a.jsonl", rows[:5])
    write_rows("parts/b.jsonl", rows[5:])
    for task in (frame, "task.parquet", "python.csv", "json.csv", "numpy.csv", Path("parts")):
        assert model.evaluate(task=task) == wanted, task
    model.save("model.ckpt")
    assert json.loads(conftest.tapeformer("eval", "model.ckpt", "--task", "python.csv", "--json")) == wanted


def test_bad_rows_are_refused_by_their_place():
    model = trained()
    for row, cause in [
        (CHOICE | {"gold": 2}, "gold must be .* from 0 to 1"),
        (CHOICE | {"gold": "B"}, "gold must be"),
        (CHOICE | {"gold": 0.5}, "gold must be"),
        (CHOICE | {"gold": None}, "gold must be"),
        (CHOICE | {"choices": ["sat"]}, "two or more texts"),
        (CHOICE | {"choices": ["sat", None]}, "two or more texts"),
        (CHOICE | {"choices": "['sat', 'ran]"}, "two or more texts"),
        (CHOICE | {"context": ["the"]}, "not text"),
        ({"query": "the", "choices": ["sat", "ran"], "gold": 0}, 'has "query", "choices", "gold"'),
        ({"context": "the", "continuation": " "}, "continuation is empty"),
        ({"context": "the", "continuation": "cat"}, "not of the same kind"),
    ]:
        with pytest.raises(tapeformer.InputError, match=f"task.jsonl:2: .*{cause}"):
            model.evaluate(task=write_rows("task.jsonl", [CHOICE, row]))
        with pytest.raises(tapeformer.InputError, match=f"row 1: .*{cause}"):
            model.evaluate(task=[CHOICE, row])
    for task, cause in [([], "no rows"), (write_rows("task.txt", [CHOICE]), "data.format")]:
        with pytest.raises(tapeformer.InputError, match=cause):
            model.evaluate(task=task)
    with pytest.raises(tapeformer.InputError, match="either"):
        model.evaluate("book.jsonl", task=[CHOICE])


def test_only_a_decoder_of_tokens_is_scored():
    save_small("bert", transformers.AutoModelForMaskedLM, "encoder")
    save_small("gpt2", transformers.AutoModelForSequenceClassification, "classifier")
    for folder, cause in (("encoder", "is an encoder"), ("classifier", "gives labels")):
        with pytest.raises(tapeformer.InputError, match=f"needs a decoder .* {cause}"):
            tapeformer.load(folder).evaluate(task=[CHOICE])


HARNESS = """
import json, sys
import lm_eval
from lm_eval.tasks import TaskManager

def task(name, **more):
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": name + ".jsonl"}}, "test_split": "test"}
    return {"task": name, "doc_to_text": "context", **data, **more}

def metrics(*names):
    return [{"metric": name} for name in names]

tasks = [
    task("choices", output_type="multiple_choice", doc_to_choice="choices", doc_to_target="gold",
         metric_list=metrics("acc", "acc_norm")),
    task("continuations", output_type="loglikelihood", doc_to_target=lambda row: " " + row["continuation"],
         metric_list=metrics("acc", "perplexity")),
    task("pairs", output_type="multiple_choice", doc_to_text="", doc_to_target=0,
         doc_to_choice="{{[sentence_good, sentence_bad]}}", metric_list=metrics("acc")),
]
found = lm_eval.simple_evaluate("hf", "pretrained=hf,dtype=float32", tasks=tasks, device="cpu", bootstrap_iters=0,
                                task_manager=TaskManager(include_defaults=False))
rows = {name: [row["filtered_resps"] for row in rows] for name, rows in found["samples"].items()}
json.dump({"results": found["results"], "rows": rows}, open(sys.argv[1], "w"), default=str)
"""


@pytest.mark.large
def test_each_row_scores_as_in_lm_evaluation_harness(tmp_path, monkeypatch):
    """It installs the harness into an environment of its own, which sees our packages too."""
    conftest.run(sys.executable, "-m", "venv", "--without-pip", "env")
    (next(Path("env/lib").glob("*/site-packages")) / "ours.pth").write_text("\n".join(site.getsitepackages()))
    conftest.run("env/bin/python", "-m", "pip", "install", "--no-compile", "lm-eval==0.4.13")
    model = trained(steps=100)
    exported(model)
    choices = choice_rows(200)
    continuations = [{"context": row["context"], "continuation": row["choices"][0]} for row in choices[:60]]
    for context in sentences(30):  # some that the model gets right
        written = model.generate(context, 2, temperature=0)
        if written.startswith(" ") and written[1:].isalpha():
            continuations.append({"context": context, "continuation": written[1:]})
    pairs = [dict(zip(("sentence_good", "sentence_bad"), sentences(2, seed), strict=True)) for seed in range(100)]
    for name, rows in (("choices", choices), ("continuations", continuations), ("pairs", pairs)):
        write_rows(name + ".jsonl", rows)
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "datasets"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    conftest.run("env/bin/python", "-c", HARNESS, "theirs.json")
    theirs = json.loads(Path("theirs.json").read_text())

    assert_same_choices(model, choices, [[score for score, _ in row] for row in theirs["rows"]["choices"]])
    for row, ((score, greedy),) in zip(continuations, theirs["rows"]["continuations"], strict=True):
        ours = model.evaluate(task=row)
        assert (-math.log(ours["perplexity"]), ours["accuracy"]) == (pytest.approx(score, rel=1e-4), greedy), row
    for row, ((good, _), (bad, _)) in zip(pairs, theirs["rows"]["pairs"], strict=True):
        assert model.evaluate(task=row)["accuracy"] == (good >= bad), row
    for name, results in theirs["results"].items():
        ours = model.evaluate(task=name + ".jsonl")
        assert 0 < ours["accuracy"] < 1
        for key, their_key in (("accuracy", "acc"), ("accuracy_normalised", "acc_norm"), ("perplexity", "perplexity")):
            assert ours.get(key) == pytest.approx(results.get(their_key + ",none"), rel=1e-3), (name, key)
