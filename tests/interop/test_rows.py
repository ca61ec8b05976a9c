"""Rows as people have them: the role of each column, the labels, the split, and what `predict` makes of them."""

import csv
import json
import math
import random
from collections import Counter
from pathlib import Path

import numpy as np
import pandas
import pyarrow
import pyarrow.parquet
import pytest
import tapeformer
from conftest import tapeformer as command
from package import own_folders  # noqa: F401

SMALL = {"model": {"layers": 1, "width": 16, "heads": 2}, "data.tokenizer": "byte", "train.threads": 1}
SHORT = {"train.steps": 1, "train.eval_at_start": False}
PAIRS = {"objective.kind": "pairs", "model.family": "encoder_decoder"}


def text(number):
    return f"note {number} of the day"


def table(name, header, rows, **dialect):
    with open(name, "w", newline="", encoding="utf-8") as file:
        csv.writer(file, **dialect).writerows([header.split(","), *rows] if header else rows)
    return name


def filled(name, header, count=40):
    """A table with two classes under the names that a label might have, and a text of its own in every other cell."""
    classes = {"label", "score", "category", "team", "class_id", "is_duplicate", "similarity"}
    rows = [[n % 2 if c.lower() in classes else f"{c} {text(n)}" for c in header.split(",")] for n in range(count)]
    return table(name, header, rows)


def labelled(labels, column="label"):
    return table("rows.csv", f"text,{column}", [[text(n), label] for n, label in enumerate(labels * 12)])


def preview(task, data, settings=None, **more):
    return tapeformer.preview(f"tasks/{task}", SMALL | (settings or {}), data=data, quiet=True, **more)


def train(task, data, settings=None, **more):
    return tapeformer.train(f"tasks/{task}", SMALL | SHORT | (settings or {}), data=data, quiet=True, **more)


@pytest.mark.parametrize(
    ("task", "header", "roles", "settings"),
    [
        ("classify", "id,date,text,category", "- - text label", {}),
        ("classify", "Ticket ID,created_at,Text,team", "- - text label", {}),
        ("classify", "ref,text,team,remarks", "- text label -", {}),
        ("classify", "id,text,class_id", "- text label", {}),
        ("classify", "qid1,question1,question2,is_duplicate", "- text pair label", {}),
        ("classify", "question,sentence,label", "text pair label", {}),
        ("classify", "Sentence 1,sentence_2,similarity", "text pair label", {}),
        ("classify", "subject,body,label", "text text label", {"data.text_field": ["subject", "body"]}),
        ("classify", "text,document,label", "text - label", {"data.pair_field": "none"}),
        ("rerank", "query,text,label", "text pair label", {}),
        ("rerank", "prompt,response,label", "text pair label", {}),
        ("embed", "query,pos,negative_1,negative_2,url", "text pair negative negative -", {}),
        ("embed", "id,question,answer", "- text pair", {}),
        ("embed", "question1,question2,is_duplicate", "text pair label", {}),
        ("embed", "id,text,category", "- text class", {}),
        ("embed", "text,team", "text class", {"data.label_field": "team"}),
    ],
)
def test_each_column_gets_its_role(task, header, roles, settings):
    shown = preview(task, filled("rows.csv", header), settings)
    wanted = {name: None if role == "-" else role for name, role in zip(header.split(","), roles.split(), strict=True)}
    assert shown["columns"] == wanted and (shown["rows"], shown["validation_rows"]) == (36, 4)
    for name, role in wanted.items():
        assert role in ("label", "class") or (f"{name} note" in shown["examples"][0]) == (role is not None)


@pytest.mark.parametrize(
    ("task", "header", "message"),
    [
        ("classify", "text,label,score", '"label", "score". Name the right one in data.label_field'),
        ("classify", "text,sentence,label", '"text", "sentence"'),
        ("classify", "premise,text,label", '"premise", "text"'),
        ("rerank", "query,text,passage,label", '"text", "passage"'),
        ("classify", "text,category,team", "no column for the label"),
        ("classify", "id,date,text", "no column for the label"),
        ("classify", "text,author", '"author" has 40 different values in 40 rows'),
    ],
)
def test_columns_that_could_mean_two_things_are_refused(task, header, message):
    with pytest.raises(tapeformer.InputError, match=message):
        preview(task, filled("rows.csv", header))


def test_a_header_is_told_from_a_title_and_from_data():
    table("a.csv", "message,intent", [[text(n), intent] for n, intent in enumerate(["praise", "question"] * 20)])
    with pytest.raises(tapeformer.InputError, match='it has "message", "intent"'):
        preview("classify", "a.csv")
    Path("b.csv").write_text("Exported on,Monday\n" + Path(filled("b.csv", "text,team")).read_text())
    assert preview("classify", "b.csv")["labels"] == {"0": 20, "1": 20}
    scored = [[text(n), text(-n), n / 8] for n in range(40)]
    shown = preview("classify", table("c.csv", "", [*scored, ["Total", "", 97.5]]))
    assert sorted(shown["columns"].values()) == ["label", "pair", "text"] and shown["validation_rows"] == 4


def test_stray_quotes_and_a_footer_cost_no_row_and_add_no_class():
    texts = ['"big screen', *map(text, range(38)), 'of 27"']
    lines = ["text\tlabel", *(f"{each}\t{n % 2}" for n, each in enumerate(texts)), "Total\t20", "Exported on Monday"]
    Path("a.tsv").write_text("\n".join(lines))
    assert preview("classify", "a.tsv")["labels"] == {"0": 20, "1": 20}


def test_a_field_counts_wherever_it_first_appears_and_files_must_agree():
    rows = [{"text": text(n), "label": n % 2} | ({"text_pair": "late"} if n > 1500 else {}) for n in range(1600)]
    assert preview("classify", rows)["columns"]["text_pair"] == "pair"
    files = [filled("a.csv", "text,category"), filled("b.csv", "text,team")]
    with pytest.raises(tapeformer.InputError, match=r'"category".*b.csv.*"team"'):
        preview("classify", None, {"data.path": files})


@pytest.mark.parametrize(
    ("column", "labels", "classes"),
    [
        ("label", ["billing", "Billing.", "billing", "LOGIN", "login", "login"], {"billing": 3, "login": 3}),
        ("label", ["caf\u00e9", "caf\u00e9", "cafe\u0301", "tea"], {"caf\u00e9": 3, "tea": 1}),
        ("label", ["a", "b", "N/A", "", "nan", "?", "#REF!"], {"a": 1, "b": 1}),
        ("label", [0, 1, 2, -1, "None"], {"0": 1, "1": 1, "2": 1}),
        ("label", [-1, 1], {"-1": 1, "1": 1}),
        ("sentiment", [-1, 0, 1], {"-1": 1, "0": 1, "1": 1}),
        ("label", ["none", "mild", "severe"], {"mild": 1, "none": 1, "severe": 1}),
        ("region", ["NA", "EU", "APAC"], {"APAC": 1, "EU": 1, "NA": 1}),
        ("label", ["+", "-"], {"+": 1, "-": 1}),
        ("label", ["Cards, debit or credit", "Cards"], {"Cards": 1, "Cards, debit or credit": 1}),
        ("category", [1.1, 1.2, 2.1], {"1.1": 1, "1.2": 1, "2.1": 1}),
        ("score", [0, 1, 2, 5], {}),
        ("rating", ["2,5", "3", "4,25", "n/a"], {}),
        ("label", [0.5, 1, "NaN"], {}),
    ],
)
def test_labels_are_decided_from_the_whole_column(column, labels, classes):
    assert preview("classify", labelled(labels, column))["labels"] == {name: 12 * n for name, n in classes.items()}


def test_a_cell_with_a_comma_is_one_class_if_the_config_lists_it():
    classes = ["a", "b", "a,b"]
    assert list(preview("classify", labelled(classes), {"model.labels": classes})["labels"]) == classes
    assert preview("classify", "rows.csv")["labels"] == {"a": 24, "b": 24}


@pytest.mark.parametrize(
    ("column", "labels", "message", "remedy"),
    [
        ("label", ["a", "b", "a/b"], '"a/b" is a list of several labels', {"model.labels": ["a", "b", "a/b"]}),
        ("label", ["a", "b", "a + b"], "several labels", {"objective.loss": "multi_label"}),
        ("label", [-1, 0, 1], "-1 could be a class", {"model.labels": [0, 1]}),
        ("priority", [1, 2, 3], "classes or scores", {"objective.loss": "cross_entropy"}),
        ("label", ["1,5", "2"], "decimal number or several labels", {"objective.loss": "squared_error"}),
        ("score", ["10%", "40%", "90%"], "not a plain number", {"objective.loss": "cross_entropy"}),
        ("score", [0.5, 1.5, "high"], r'rows.csv:\d+: the label "high" is not a number', None),
    ],
)
def test_ambiguous_labels_are_refused_with_a_remedy_that_works(column, labels, message, remedy):
    with pytest.raises(tapeformer.InputError, match=message):
        preview("classify", labelled(labels, column))
    assert remedy is None or preview("classify", "rows.csv", remedy)["rows"] > 0


def test_class_ids_get_the_names_that_parquet_keeps():
    names = {"_type": "ClassLabel", "names": ["O", "B-LOC"]}
    features = {"label": names | {"names": ["z", "a"]}, "ner_tags": {"_type": "List", "feature": names}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    texts = [text(n) for n in range(40)]
    rows = pyarrow.table({"text": texts, "label": [0, 0, 1, -1] * 10}, metadata=metadata)
    pyarrow.parquet.write_table(rows, "rows.parquet")
    assert preview("classify", "rows.parquet")["labels"] == preview("classify", rows)["labels"] == {"a": 10, "z": 20}
    tags = pyarrow.table({"tokens": [[t, "x", "y"] for t in texts], "ner_tags": [[0, 1, 0]] * 40}, metadata=metadata)
    pyarrow.parquet.write_table(tags, "tags.parquet")
    assert preview("tag", "tags.parquet")["labels"] == {"B-LOC": 40, "O": 80}
    with pytest.raises(tapeformer.InputError, match="trained on their names"):
        train("classify", "rows.parquet").model.evaluate([{"text": "a", "label": 0}])


def test_further_training_keeps_the_classes_and_their_weights():
    first = train("classify", labelled(["billing", "login", "shipping"]), out="first")
    frozen = {"init_from": "first", "optimizer.lr": 0, "optimizer.head_lr": 0}
    more = train("classify", labelled(["Shipping", "fraud"]), frozen)
    assert more.model.config["model.labels"] == ["billing", "login", "shipping", "fraud"]
    np.testing.assert_allclose(more.model.logits("a text")[:, :3], first.model.logits("a text"), atol=1e-6)
    assert train("classify", labelled(["yes", "no"]), frozen).model.config["model.labels"] == ["no", "yes"]


def test_further_training_keeps_the_columns_and_validates_on_new_rows():
    rows = [{"title": f"{n:03}", "body": "b", "score": n / 7, "team": n % 2} for n in range(140)]
    keys = {"data.text_field": ["title", "body"], "data.label_field": "team"}
    learnt = {example[:3] for example in preview("classify", rows[:100], keys, rows=100)["examples"]}
    train("classify", rows[:100], keys, out="first")
    shown = preview("classify", rows, {"init_from": "first"}, rows=140)
    assert shown["columns"] == {"title": "text", "body": "text", "score": None, "team": "label"}
    assert shown["validation_rows"] == 14 and learnt <= {example[:3] for example in shown["examples"]}
    assert preview("classify", rows[100:], {"init_from": "first"}, validation=rows[:100])["validation_rows"] == 10
    more = {"init_from": "first", "train.steps": 2}
    train("classify", rows, more, out="second", stop_after=1)
    second = train("classify", rows, more, out="second", resume=True)
    assert second.model.evaluate()["loss"] == pytest.approx(second.summary["val_loss"])


@pytest.mark.parametrize(
    ("line", "example"),
    [
        ("{n}\t{word}\t{tag}", "⟦O⟧in ⟦B-LOC⟧Oslo"),
        ("{word} NN B-NP {tag}", "⟦O⟧in ⟦B-LOC⟧Oslo"),
        ("{n} {word} {tag} O", None),
    ],
)
def test_conll_finds_its_words_and_its_tags(line, example):
    sentence = [line.format(n=1, word="in", tag="O"), line.format(n=2, word="Oslo", tag="B-LOC")]
    Path("a.conll").write_text(("\n".join(sentence) + "\n\n") * 20)
    if example is None:
        with pytest.raises(tapeformer.InputError, match="a.conll:2: the entities could be in column 3"):
            preview("tag", "a.conll")
    else:
        assert preview("tag", "a.conll")["examples"][0].strip() == example


def test_other_tag_schemes_are_learnt_as_bio():
    rows = [{"tokens": [str(n), "San", "Jose", "Ada"], "tags": ["O", "B-LOC", "E-LOC", "S-PER"]} for n in range(20)]
    assert preview("tag", rows)["labels"] == {"B-LOC": 20, "B-PER": 20, "I-LOC": 20, "O": 20}


def test_a_new_model_can_tell_where_the_second_text_starts():
    model = train("rerank", filled("rows.csv", "query,passage,label")).model
    first, second = model.predict([{"query": "ab", "passage": "cd"}, {"query": "a", "passage": "bcd"}])
    assert first != second


def test_later_files_are_read_by_the_roles_of_training():
    model = train("classify", filled("rows.csv", "premise,hypothesis,category"), out="run").model
    wanted = model.predict({"premise": "a", "hypothesis": "b"})
    assert model.predict({"text": "no", "Hypothesis": "b", "premise": "a", "document": "no"}) == wanted
    assert model.predict({"sentence1": "a", "sentence2": "b"}) == wanted
    for rows in ("a", {"premise": "a", "claim": "b"}, {"premise": "a", "passage": "b"}):
        with pytest.raises(tapeformer.InputError, match='trained with "hypothesis"'):
            model.predict(rows)
    with pytest.raises(tapeformer.InputError, match='trained with "category"'):
        model.evaluate(filled("later.csv", "premise,hypothesis,team"))
    with pytest.raises(tapeformer.InputError, match='trained with "hypothesis"'):
        preview("classify", "rows.csv", validation=filled("later.csv", "premise,claim,category"))
    assert tapeformer.load("run", {"data.pair_field": "claim"}).predict({"premise": "a", "claim": "b"}) == wanted


def test_result_n_answers_row_n_of_every_kind_of_input():
    model = train("embed", filled("pairs.csv", "anchor,positive"), out="run").model
    texts = ["one", "", "two, three", "", "x" * 100]
    wanted = model.embed(texts)
    frame = pandas.DataFrame({"id": [1, None, 3, None, 5], "text": [t or None for t in texts]})
    frame.to_csv("frame.csv", index=False)
    frame.to_json("frame.jsonl", orient="records", lines=True)
    frame.to_parquet("frame.parquet")
    Path("lines.txt").write_text("\n".join(texts))
    Path("column.csv").write_text("\r\n".join(["text", *texts, "", ""]))
    for given in (frame, frame["text"], *Path().glob("frame.*"), Path("lines.txt"), Path("column.csv")):
        np.testing.assert_allclose(model.embed(given), wanted, atol=1e-6)
    assert ["truncated" in row for row in model.predict(frame)] == [False] * 4 + [True]
    command("embed", "run", "--input", "frame.csv", "--out", "vectors.npy")
    np.testing.assert_allclose(np.load("vectors.npy"), wanted, atol=1e-6)
    many = [text(n % 7) for n in range(2100)]
    np.testing.assert_allclose(model.embed(many), np.tile(model.embed(many[:7]), (300, 1)), atol=1e-5)
    with pytest.raises(tapeformer.InputError, match="no column for the text"):
        model.embed({"a": "one", "b": "two"})


def held_out(run):
    """The classes of the validation rows."""
    counts = Counter()
    for wanted, _, count in json.loads((run.folder / "review.json").read_text())["confusion"]:
        counts[wanted] += count
    return counts


def test_validation_has_its_share_of_rare_classes():
    labels = ["other"] * 200 + [f"topic{n}" for n in range(100)] * 2
    counts = held_out(train("classify", [{"text": text(n), "label": label} for n, label in enumerate(labels)]))
    assert counts.pop("other") == 20 and list(counts.values()) == [1] * 20


@pytest.mark.parametrize("task", ["classify", "embed", "tag", "chat", "pairs"])
def test_copies_of_a_row_stay_on_one_side(task):
    def row(words, n):
        return {
            "classify": {"text": words, "label": n % 2},
            "embed": {"anchor": words, "positive": "b"},
            "tag": {"tokens": [words, "b"], "tags": ["O", "B-X"]},
            "chat": {"prompt": words, "completion": "b"},
            "pairs": {"source": words, "target": "b"},
        }[task]

    rows = [row(spell(f"{n}x"), n) for spell in (str, str.upper, "{} ".format) for n in range(100, 160)]
    random.Random(1).shuffle(rows)
    config, settings = ("classify", PAIRS) if task == "pairs" else (task, {"lora.rank": 0})
    shown = preview(config, rows, settings | {"data.validation_fraction": 0.1}, rows=180)
    copies = Counter("".join(filter(str.isdigit, example))[:3] for example in shown["examples"])
    assert shown["validation_rows"] == 18 and list(copies.values()) == [3] * 54
    assert preview(config, rows, settings, validation=[rows[0], row("new", 0)])["validation_rows"] == 1


def test_pairs_hold_out_the_end_of_each_file():
    files = [table(f"{name}.csv", "source,target", [[f"{name}{n}", "t"] for n in range(10, 30)]) for name in "ab"]
    shown = preview("classify", None, PAIRS | {"data.path": files}, rows=40)
    assert {example[:3] for example in shown["examples"]} == {f"{name}{n}" for name in "ab" for n in range(10, 28)}


def test_an_embedder_gets_no_credit_for_ties_or_repeats():
    alike = [{"query": text(n), "passage": "the same long notice " + text(n)} for n in range(200)]
    summary = train("embed", alike, {"model.context": 16}).summary
    assert summary["val_accuracy"] == 0 and summary["outcome"] == "stalled"
    assert summary["val_loss"] == pytest.approx(math.log(20), abs=1e-4) == summary["frequency_loss"]
    repeats = [{"query": f"new {n}", "passage": "rare" if n < 2 else "usual"} for n in range(10)]
    entropy = -0.2 * math.log(0.2) - 0.8 * math.log(0.8)
    assert train("embed", alike, validation=repeats).summary["frequency_loss"] == pytest.approx(entropy)


def test_a_new_model_gets_a_context_for_its_rows_and_keeps_it():
    rows = [{"text": "x" * 110 + str(n), "label": n % 2} for n in range(40)]
    assert "x" * 110 in preview("classify", rows)["examples"][0]
    train("classify", rows, {"train.steps": 2}, out="run", stop_after=1)
    assert train("classify", rows, {"train.steps": 2}, out="run", resume=True).config["model.context"] == 256
    pairs = [{"source": "x" * 70 + str(n), "target": "y"} for n in range(40)]
    train("classify", pairs, PAIRS | {"train.steps": 2}, out="pairs", stop_after=1)
    assert train("classify", pairs, PAIRS | {"train.steps": 2}, out="pairs", resume=True).config["model.context"] == 128
    with pytest.raises(tapeformer.InputError, match="36 of the 36 pairs"):
        preview("classify", pairs, PAIRS | {"model.context": 64})
    with pytest.raises(tapeformer.InputError, match=r"jsonl:41: this row has over 16,384 tokens"):
        preview("classify", [*rows, {"text": "x" * 20_000, "label": 0}])


def test_a_long_source_is_a_miss_in_eval_and_is_translated_whole():
    words = ["ab.", "ba.", "aa.", "bb."]
    rows = [{"source": word, "target": word.upper()} for word in words] * 8
    settings = PAIRS | {"model.context": 6, "model.width": 32, "model.dropout": 0, "data.tokenizer": "char"}
    learning = {"train.steps": 150, "train.eval_every": 0, "optimizer.lr": 0.01, "optimizer.head_lr": 0.01}
    model = train("classify", [*rows, {"source": " ", "target": " "}], settings | learning, validation=rows[:4]).model
    line = " ".join(words * 3)
    assert model.evaluate([*rows[:3], {"source": line, "target": line.upper()}])["exact_match"] == 0.75
    assert model.translate(["", line]) == ["", line.upper()]
    assert model.predict({"source": "ab."}, tokens=2) == [{"answer": "AB", "truncated": True}]


def test_preview_marks_the_scored_tokens():
    chats = [{"prompt": f"say {n}", "completion": "hi"} for n in range(20)]
    assert preview("chat", chats)["examples"][0].endswith("### assistant\n⟦hi<|endoftext|>⟧")
    table("notes.csv", "id,text", [[n, text(n)] for n in range(200)])
    shown = json.loads(command("preview", "quickstart", "data.path=notes.csv", "--rows", 1, "--json"))
    assert shown["columns"] == {"id": None, "text": "text"} and shown["examples"][0].startswith("n⟦ote 0 of the day")
    printed = command("preview", "tasks/classify", "data.path=" + labelled(["a\x1b[2J", "b"]))
    assert "\x1b" not in printed and "21 for training and 3 for validation" in printed
    assert not Path("runs").exists()


def test_predict_keeps_columns_and_writes_csv_in_which_no_text_is_a_formula():
    run = train("classify", labelled(["=A1", "b"]))
    ids = ["007", "=1+1", " @SUM(A1)", "-2+3", "-1.5e-05", 'a "b", c\nd', "", "12345678901234567890123"]
    rows = [[name, text(n) * (1 + 9 * (n == 2)), "b"] for n, name in enumerate(ids)]
    asked = ["predict", "--keep", "Ticket ID", run.folder, "--keep", "label"]
    asked += ["--input", table("new.csv", "ticket_id,text,label", rows)]
    lines = [json.loads(line) for line in command(*asked).splitlines()]
    assert [line["Ticket ID"] or "" for line in lines] == ids
    assert list(lines[0]) == ["Ticket ID", "input_label", "label", "scores"]
    assert lines == run.model.predict(Path("new.csv"), keep=["Ticket ID", "label"])
    cells = list(csv.DictReader(command(*asked, "--format", "csv").splitlines(keepends=True)))
    assert [row["Ticket ID"] for row in cells] == [("'" if 1 <= n <= 3 else "") + name for n, name in enumerate(ids)]
    assert [row["label"].removeprefix("'") for row in cells] == [line["label"] for line in lines]
    assert [float(row["score_=A1"]) for row in cells] == [line["scores"]["=A1"] for line in lines]
    assert [row["truncated"] for row in cells] == [json.dumps(n == 2) for n in range(len(ids))]

    frame = pandas.DataFrame({"id": [2**60 + 1, 2], "text": ["a", "b"]})
    frame.to_parquet("new.parquet")
    for given in (frame, Path("new.parquet")):
        assert [line["id"] for line in run.model.predict(given, keep="id")] == [2**60 + 1, 2]
    assert run.model.predict(["a"], keep="text")[0]["text"] == "a"
    for given in (frame, ["a"]):
        with pytest.raises(tapeformer.InputError, match='"key" to keep'):
            run.model.predict(given, keep="key")


@pytest.mark.parametrize("ending", ["\r\n", "\n"])
def test_a_kept_cell_has_its_own_line_ends_and_the_model_reads_the_same_text(ending):
    run = train("classify", labelled(["billing", "login"]), {"data.tokenizer": "byte"})
    # The long one has a CRLF across two of the blocks that a file is read in.
    texts = ["one\r\ntwo\nthree\r", "\r\n", "plain", *(x + "\r\n" * 40_000 for x in ("", "a"))]
    Path("new.csv").write_bytes(("text,id" + "".join(f'{ending}"{x}","{x}"' for x in texts) + ending).encode())
    plain = run.model.predict([x.replace("\r\n", "\n") for x in texts])
    assert run.model.predict(Path("new.csv")) == plain
    expected = [{"id": x, "text": x} | line for x, line in zip(texts, plain, strict=True)]
    assert run.model.predict(Path("new.csv"), keep=["id", "text"]) == expected
    assert '"one\r\ntwo\nthree\r"' in command("predict", run.folder, "--input", "new.csv", "--keep=id", "--format=csv")


def test_the_limit_that_cut_an_answer_is_named(capfd):
    rows = [{"source": text(n), "target": text(n)} for n in range(20)]
    train("classify", rows, PAIRS | {"model.context": 32, "optimizer.lr": 0, "optimizer.head_lr": 0}, out="run")
    model = tapeformer.load("run")
    for tokens, named, other in ((2, "after 2 tokens, which --tokens", "model's limits"), (99, "limits", "--tokens")):
        assert list(model.predict({"source": "note"}, tokens)[0]) == ["answer", "truncated"]
        log = capfd.readouterr().err
        assert named in log and other not in log


def test_a_kept_column_does_not_take_the_name_of_a_classs_score():
    model = train("classify", labelled(["spam", "ham"])).model
    (result,) = model.predict([{"text": "a", "score_spam": 1, "score_eggs": 2}], keep=["score_spam", "score_eggs"])
    assert (result["input_score_spam"], result["score_eggs"]) == (1, 2) and "score_spam" not in result


def test_a_reranker_refuses_to_learn_from_relevant_passages_alone():
    rows = [{"query": text(n), "passage": text(-n), "label": 1} for n in range(40)]
    with pytest.raises(tapeformer.InputError, match="every row has the score 1.*tasks/embed"):
        train("rerank", rows)
