"""DPO, distillation and GRPO as users run them, on a toy task: to write three digits backwards."""

import csv
import json
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tapeformer
from conftest import ROOT
from package import own_folders, weights  # noqa: F401
from tapeformer import InputError

NUMBERS = [str(number) for number in range(100, 1000) if number // 100 != number % 10]
random.Random(1).shuffle(NUMBERS)
SEEN, UNSEEN = NUMBERS[:700], NUMBERS[700:]
QUICK = {"train.threads": 1, "train.precision": "f32", "train.eval_windows": 8}
SHORT = QUICK | {"train.steps": 4, "train.log_every": 1, "optimizer.lr": 3e-3}
ROWS = {
    "dpo": [{"prompt": number, "chosen": number[::-1], "rejected": number} for number in SEEN],
    "distill": [{"prompt": number, "completion": number[::-1]} for number in SEEN],
    "grpo": [{"prompt": number, "answer": number[::-1]} for number in SEEN],
}


def message(role, content):
    return {"role": role, "content": content}


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    """A chat model whose teachers mostly copied the number, in place of reversing it."""
    rows = [{"prompt": n, "completion": n[::-1] if i % 5 < 2 else n} for i, n in enumerate(SEEN)]
    settings = QUICK | {"model": {"layers": 2, "heads": 4, "width": 32, "context": 48}, "lora.rank": 0}
    settings |= {
        "optimizer": {"name": "muon", "lr": 1e-2},
        "train.steps": 400,
        "train.batch_size": 16,
        "train.eval_every": 0,
    }
    return tapeformer.train("tasks/chat", settings, tmp_path_factory.mktemp("chat") / "run", data=rows, quiet=True)


@pytest.fixture
def tune(chat):
    own = {"distill": {"objective.teacher": chat.folder}, "grpo": {"objective.max_tokens": 5}}

    def train(kind, settings=None, out=None, rows=None, **options):
        if kind == "grpo" and "objective.reward" not in (settings or {}):
            options.setdefault("reward", "exact")
        given = SHORT | {"init_from": chat.folder} | own.get(kind, {}) | (settings or {})
        return tapeformer.train(f"tasks/{kind}", given, out, data=rows or ROWS[kind][:60], **{"quiet": True} | options)

    return train


def share_right(model):
    """Of its answers to unseen numbers, sampled at a temperature of 1."""
    answers = [model.chat(number, 5, temperature=1, seed=seed) for seed, number in enumerate(UNSEEN)]
    return sum(answer == number[::-1] for answer, number in zip(answers, UNSEEN, strict=True)) / len(UNSEEN)


def test_dpo_prefers_the_chosen_answer_to_unseen_prompts(chat, tune):
    run = tune("dpo", {"train.steps": 60, "optimizer.lr": 1e-3}, rows=ROWS["dpo"])
    scores = run.model.evaluate([{"prompt": n, "chosen": n[::-1], "rejected": n} for n in UNSEEN])
    assert scores["accuracy"] >= 0.9 and scores["chosen_log_prob"] > scores["rejected_log_prob"]
    assert run.summary["outcome"] == "trained"


def test_grpo_raises_the_reward_on_unseen_prompts(chat, tune, capfd):
    run = tune("grpo", {"train.steps": 40, "optimizer.lr": 2e-3}, rows=ROWS["grpo"], quiet=False)
    assert share_right(run.model) >= share_right(chat.model) + 0.3 and run.summary["outcome"] == "trained"
    assert re.search(r"\nstep +\d+/40  reward \d\.\d+ .* val_reward", capfd.readouterr().err)
    assert "its validation reward went from" in (run.folder / "report.html").read_text()


def test_dpo_is_judged_by_accuracy_and_keeps_no_ruined_model(tune, capfd):
    gentle = tune("dpo", {"train.steps": 30, "optimizer.lr": 1e-4}, "gentle", ROWS["dpo"], quiet=False).summary
    assert gentle["outcome"] == "trained" and gentle["val_loss"] > 0.9 * gentle["frequency_loss"]
    assert re.search(r"\nstep .* val_margin .* val_chosen_log_prob", capfd.readouterr().err)
    settings = {"train.steps": 20, "train.eval_every": 10, "optimizer.lr": 0.1}
    ruined = tune("dpo", settings, "ruined", ROWS["dpo"], quiet=False).summary
    assert ruined["outcome"] == "diverged" and "the chosen answers had lost" in capfd.readouterr().err
    assert ruined["best_step"] == 0 and ruined["last_val_accuracy"] > ruined["val_accuracy"]
    lost = ruined["val_chosen_log_prob"] - ruined["last_val_chosen_log_prob"]
    assert ruined["last_val_chosen_drop"] == pytest.approx(lost / 4, rel=1e-3)  # three digits and the end


def test_a_student_is_judged_by_its_teacher_where_the_data_disagrees(tune, capfd):
    teacher = tune("dpo", {"train.steps": 30, "optimizer.lr": 1e-3, "objective.sft_weight": 1}, "teacher", ROWS["dpo"])
    settings = {"objective.teacher": teacher.folder, "train.steps": 30, "train.eval_every": 10}
    run = tune("distill", settings, "run", [{"prompt": n, "completion": n} for n in SEEN], quiet=False)
    assert run.summary["val_loss"] > run.metrics[0]["val_loss"]
    assert run.summary["outcome"] == "trained" and run.summary["best_step"] > 0
    assert re.search(r"\nstep .* val_divergence", capfd.readouterr().err)
    page = (run.folder / "report.html").read_text()
    assert "it has a divergence of" in page and "Cross-entropy on the data" in page


def test_the_verdict_on_rewards_ignores_an_offset_and_names_a_collapse(tune):
    def train(out, offset, lr):
        def right(completions, answer):
            return [offset + (text == own) for text, own in zip(completions, answer, strict=True)]

        return tune("grpo", {"train.steps": 12, "optimizer.lr": lr}, out, ROWS["grpo"], reward=right).summary

    plain, shifted = train("plain", 0, 2e-3), train("shifted", 100, 2e-3)
    assert plain["outcome"] == shifted["outcome"] == "trained"
    assert plain["val_reward_gain"] == pytest.approx(shifted["val_reward_gain"], rel=0.1)
    assert train("collapsed", 100, 0.3)["outcome"] == "diverged"


def test_a_step_with_no_scored_answer_has_no_reward_and_resuming_asks_for_the_function(tune):
    def fading(completions, trainer_state):
        return [None if trainer_state.global_step == 1 else -len(text) for text in completions]

    run = tune("grpo", out="run", reward=fading, stop_after=3)
    assert ["reward" in line for line in run.metrics[1:]] == [True, False, True]
    with pytest.raises(InputError, match="its reward 'fading'. Pass the function again"):
        tune("grpo", out="run", reward=None, resume=True)


def test_a_base_teacher_of_chats_is_refused_with_a_remedy_that_works():
    small = SHORT | {"model.layers": 1, "model.width": 16, "model.context": 48}
    tapeformer.train(small | {"data.tokenizer": "byte"}, out="base", data=["123 " * 900], quiet=True)
    given = {"data": ROWS["distill"][:60], "quiet": True}
    with pytest.raises(InputError, match="first tune it on chats, with tasks/chat"):
        tapeformer.train("tasks/distill", small | {"objective.teacher": "base"}, "run", **given)
    tapeformer.train("tasks/chat", SHORT | {"init_from": "base"}, "tuned", **given)
    run = tapeformer.train("tasks/distill", small | {"objective.teacher": "tuned"}, "run", **given)
    assert run.summary["status"] == "completed"


@pytest.mark.parametrize("rank", [0, 4])
@pytest.mark.parametrize("kind", ROWS)
def test_it_resumes_exactly_and_exports_and_shows_samples(tune, kind, rank):
    own = {
        "dpo": {},
        "distill": {"objective.on_policy": 0.5, "objective.temperature": 2},
        "grpo": {"objective.beta": 0.1},
    }
    settings = own[kind] | {"lora.rank": rank, "model.dropout": 0.1, "train.micro_batch_size": 3}
    whole = tune(kind, settings, "whole")
    tune(kind, settings, "parts", stop_after=2)
    assert weights(tune(kind, settings, "parts", resume=True)) == weights(whole)
    prompts = {sample["prompt"] for sample in whole.samples}
    assert len(prompts) == 3 and prompts <= set(SEEN)
    assert all(prompt in (whole.folder / "report.html").read_text() for prompt in prompts)
    tapeformer.export("whole", "hf", "hf", quiet=True)
    assert tapeformer.load("hf").predict(UNSEEN[:3], 5) == whole.model.predict(UNSEEN[:3], 5)


def test_the_reference_of_a_tuned_adapter_is_that_adapter_and_no_second_model(tune):
    first = tune("dpo", {"optimizer.lr": 1e-2}, "first")
    tapeformer.export("first/last.ckpt", "hf", "merged", quiet=True)
    settings = {"init_from": "first/last.ckpt"}
    second = tune("dpo", settings, "second", stop_after=2)
    assert second.metrics[1]["margin"] == 0 and abs(first.metrics[-1]["margin"]) > 1e-3
    merged = tune("dpo", {"init_from": "merged"}, "third", stop_after=2)
    assert second.metrics[2]["margin"] == pytest.approx(merged.metrics[2]["margin"], abs=1e-5)
    shutil.rmtree("first")
    assert tune("dpo", settings, "second", resume=True).summary["status"] == "completed"


@pytest.mark.parametrize("kind", ["dpo", "grpo"])
def test_two_ranks_take_the_steps_of_one(chat, kind):
    if not shutil.which("mpirun"):
        pytest.skip("there is no MPI")
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS[kind][:60]))
    start = [sys.executable, "-m", "tapeformer", "train", f"tasks/{kind}", f"init_from={chat.folder}"]
    start += ["data.path=rows.jsonl", "train.batch_size=5", *(f"{key}={value}" for key, value in SHORT.items())]
    start += ["objective.reward=exact", "objective.max_tokens=5"] if kind == "grpo" else []
    launcher = "mpirun --allow-run-as-root --oversubscribe --bind-to none -n 2 --mca pml ob1 --mca btl self,vader"
    for command in ([*start, "--out", "one"], [*launcher.split(), *start, "--out", "two"]):
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    for one, two in zip(tapeformer.Run("one").metrics, tapeformer.Run("two").metrics, strict=True):
        assert one | {"tokens_per_s": 0} == pytest.approx(two | {"tokens_per_s": 0}, rel=1e-3, abs=1e-4)


def test_every_layout_of_preferences_gives_the_same_examples(chat):
    def examples(rows):
        return tapeformer.preview(
            "tasks/dpo", {"init_from": chat.folder, "model.context": 48}, data=rows, rows=9, quiet=True
        )["examples"]

    rows = ROWS["dpo"][:30]
    wanted = examples(rows)
    assert re.fullmatch(r"[^⟦]*(\d{3})[^⟦]*⟦\d{3}[^⟦]+⟧ \| [^⟦]*\1[^⟦]*⟦\1[^⟦]+⟧", wanted[0])

    def layout(prompt, answer):
        return [
            prompt(row["prompt"]) | {side: answer(row["prompt"], row[side]) for side in ("chosen", "rejected")}
            for row in rows
        ]

    def exchange(prompt, text):
        return [message("user", prompt), message("assistant", text)]

    with open("rows.csv", "w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, delimiter=";").writerows([["Question", "Chosen", "Rejected"], *(row.values() for row in rows)])
    layouts = [
        "rows.csv",
        layout(lambda prompt: {"prompt": [message("user", prompt)]}, lambda _, text: [message("assistant", text)]),
        layout(lambda prompt: {"source": "web"}, exchange),
        layout(lambda prompt: {"prompt": prompt, "messages": exchange(prompt, "?")}, exchange),
        layout(
            lambda prompt: {"conversations": [{"from": "human", "value": prompt}]},
            lambda _, text: {"from": "gpt", "value": text},
        ),
    ]
    for other in layouts:
        assert examples(other) == wanted
    assert "system" in examples([row | {"system": "1"} for row in rows])[0]
    with pytest.raises(InputError, match=r":\d+: with no column for the prompt"):
        examples(layout(lambda prompt: {}, lambda prompt, text: prompt + text))


def test_a_prompt_is_on_one_side_of_the_split_and_equal_answers_are_skipped(chat, capfd):
    rows = [{"prompt": n, "chosen": n[::-1], "rejected": other} for n in SEEN[:40] for other in (n, "1", n[::-1])]
    settings = {"init_from": chat.folder, "data.validation_fraction": 0.25}
    shown = tapeformer.preview("tasks/dpo", settings, data=rows, rows=99)
    assert (shown["rows"], shown["validation_rows"]) == (60, 20) and "skipped 30 rows" in capfd.readouterr().err
    assert len({example.split("⟦")[0] for example in shown["examples"]}) == 30


def test_a_new_student_of_running_text_takes_its_teachers_tokenizer_and_then_needs_no_teacher():
    Path("book.txt").write_text(" ".join(f"{number} is {number[::-1]}." for number in SEEN))
    small = SHORT | {"model": {"layers": 1, "heads": 2, "width": 16, "context": 16}}
    teacher = tapeformer.train(small, {"data.tokenizer": "bpe", "data.vocab_size": 280}, "teacher", data="book.txt")

    def student(**options):
        settings = {key: value for key, value in small.items() if key != "model"} | {"objective.teacher": "teacher"}
        return tapeformer.train("tasks/distill", settings | {"model.layers": 1}, "student", data="book.txt", **options)

    student(stop_after=2)
    shutil.copytree("student", "stopped")
    run = student(resume=True)
    assert run.model.encode("123 is") == teacher.model.encode("123 is") and run.config["model.context"] == 16
    assert run.summary["val_divergence"] > 0 and run.samples
    shutil.rmtree("teacher")
    assert run.model.evaluate()["loss"] == pytest.approx(run.summary["val_loss"], abs=1e-4)
    tapeformer.train(small, {"data.tokenizer": "bpe", "data.vocab_size": 280, "seed": 2}, "teacher", data="book.txt")
    shutil.rmtree("student")
    shutil.move("stopped", "student")
    with pytest.raises(InputError, match="objective.teacher: this model has changed since the run began"):
        student(resume=True)


@pytest.mark.parametrize(
    ("kind", "settings", "error"),
    [
        ("dpo", {"objective.beta": 0}, "objective.beta must be above 0"),
        ("dpo", {"objective.loss_type": "hing"}, "Did you mean 'hinge'"),
        ("dpo", {"objective.label_smoothing": 0.1}, "never reads objective.label_smoothing"),
        ("dpo", {"train.freeze": ["*"]}, "no parameter to train"),
        ("dpo", {"objective.reward": "exact"}, "only under objective.kind: grpo"),
        ("distill", {"objective.teacher": None}, "objective.teacher: it is not set"),
        ("distill", {"objective.beta": 2}, "objective.beta must be from 0 to 1"),
        ("grpo", {"objective.group_size": 1}, "objective.group_size must be from 2"),
        ("grpo", {"objective.temperature": 0}, "objective.temperature must be above 0"),
        ("grpo", {"objective.reward": None}, "objective.reward is not set. Choose exact"),
        ("grpo", {"objective.reward": "pattern"}, "objective.pattern must be set"),
        ("grpo", {"objective.reward": "pattern", "objective.pattern": "("}, "not a regular expression"),
        ("grpo", {"objective.pattern": "1"}, "never reads objective.pattern"),
        ("grpo", {"data.pair_field": "result"}, r":\d+: objective.reward: exact needs the right answer"),
    ],
)
def test_a_mistake_is_refused_before_there_is_a_run(tune, kind, settings, error):
    with pytest.raises(InputError, match=error):
        tune(kind, settings, "run")
    assert not Path("run").exists()


def test_a_teacher_with_other_tokens_is_refused(tune):
    tapeformer.train(SHORT | {"model.layers": 1, "model.width": 16}, out="other", data=["abc " * 400], quiet=True)
    with pytest.raises(InputError, match="objective.teacher: the other model has 4 tokens"):
        tune("distill", {"objective.teacher": "other"}, "run")
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("reward", "error"),
    [
        (lambda completions, **_: [1.0], "for each of the .* It gave 1"),
        (lambda completions, **_: 1.0, "must return a list"),
        (lambda completions, **_: [float("inf")] * len(completions), "infinite"),
        (lambda completions, **_: [1.0, float("nan")] * (len(completions) // 2), "the reward 'lambda' gave nan"),
        (lambda completions, solution: [], "takes `solution`, which is no column"),
    ],
)
def test_a_faulty_reward_is_refused(tune, reward, error):
    with pytest.raises(InputError, match=error):
        tune("grpo", reward=reward)


@pytest.mark.parametrize(
    ("settings", "answer", "same"),
    [
        ({"objective.reward": "exact"}, " {} ".format, lambda text, right: text.strip() == right),
        (
            {"objective.reward": "number"},
            "1 + 1 is 2\n#### {}.0".format,
            lambda text, right: re.findall(r"\d+", text)[-1:] == [right],
        ),
        (
            {"objective.reward": "pattern", "objective.pattern": r"^[1-4]\d+$"},
            str,
            lambda text, _: bool(re.match(r"[1-4]\d+$", text.strip())),
        ),
    ],
)
def test_a_shipped_reward_scores_as_one_in_python(tune, settings, answer, same):
    rows = [{"question": number, "Answer": answer(number[::-1]), "right": number[::-1]} for number in SEEN[:60]]
    ours = tune("grpo", settings, rows=rows)
    theirs = tune("grpo", rows=rows, reward=lambda completions, right: list(map(same, completions, right)))
    assert weights(ours) == weights(theirs) and 0 < ours.metrics[1]["reward"] < 1


def test_rewards_are_called_as_trl_calls_them_and_a_changed_one_does_not_resume(tune):
    calls = []

    def length(completions, **given):
        calls.append(given | {"completions": completions})
        return [len(completion[0]["content"]) for completion in completions]

    def first_digit(completions, note):
        return [
            None if own is None else int(each[0]["content"][:1] == "1")
            for each, own in zip(completions, note, strict=True)
        ]

    rows = [{"prompt": [message("user", n)], "note": [i] if i % 2 else None} for i, n in enumerate(SEEN[:60])]
    run = tune("grpo", out="run", rows=rows, reward=[(length, 0.5), first_digit], stop_after=2)
    call = next(call for call in calls if call["trainer_state"].global_step == 1)
    assert call.keys() == {"prompts", "completions", "completion_ids", "note", "trainer_state"}
    assert len(call["prompts"]) == 64 and call["prompts"][:8] == [call["prompts"][0]] * 8
    assert {"prompt": call["prompts"][0], "note": call["note"][0]} in rows
    assert run.model.decode(call["completion_ids"][0]).startswith(call["completions"][0][0]["content"])
    line, noted = run.metrics[-1], 1 - call["note"].count(None) / 64
    assert line["reward"] == pytest.approx(0.5 * line["reward_length"] + noted * line["reward_first_digit"])
    with pytest.raises(InputError, match="the code of the reward 'length.first_digit' has changed"):
        tune("grpo", out="run", rows=rows, reward=[length, first_digit], resume=True)


def test_a_run_whose_groups_all_score_alike_stops_and_says_why(tune, capfd):
    settings = {"objective.reward": "pattern", "objective.pattern": "never", "train.steps": 12, "train.batch_size": 2}
    tune("grpo", settings, "run", stop_after=6)
    summary = tune("grpo", settings, "run", resume=True, quiet=False).summary
    assert (summary["status"], summary["steps"]) == ("abandoned", 10)
    for text in (summary["stop_reason"], capfd.readouterr().err, Path("run/report.html").read_text()):
        assert "all the answers got the same reward" in text
    assert tune("grpo", settings, "run", resume=True).summary["steps"] == 10
    summary = tune("grpo", settings | {"train.stop_on_failure": False}, "run", resume=True).summary
    assert (summary["status"], summary["steps"], summary["outcome"]) == ("completed", 12, "stalled")


def test_a_sweep_takes_a_reward_to_its_workers(chat):
    settings = SHORT | {"init_from": chat.folder, "objective.max_tokens": 5}
    plan = {"base": "tasks/grpo", "set": settings, "grid": {"objective.group_size": [2, 4]}}

    def large(completions):
        return [text > "5" for text in completions]

    sweep = tapeformer.sweep(plan, data=ROWS["grpo"][:60], reward=large, quiet=True)
    assert [run.summary["status"] for run in sweep.runs] == ["completed"] * 2 and "val_reward" in repr(sweep)


@pytest.mark.parametrize(("kind", "key"), [("dpo", "objective.beta"), ("distill", "optimizer.lr")])
def test_a_sweep_ranks_by_what_its_runs_optimise(chat, kind, key):
    own = {"objective.teacher": chat.folder} if kind == "distill" else {"init_from": chat.folder}
    small = {"model": {"layers": 1, "heads": 2, "width": 16}} if kind == "distill" else {"optimizer.lr": 3e-4}
    plan = {"base": f"tasks/{kind}", "set": SHORT | own | small, "grid": {key: [0.001, 0.02]}}
    sweep = tapeformer.sweep(plan, data=ROWS[kind][:100], quiet=True)
    scores = [1 - run.summary["val_accuracy"] if kind == "dpo" else run.summary["val_objective"] for run in sweep.runs]
    page = (sweep.folder / "report.html").read_text()
    found = re.search(r"The lowest (share of validation pairs|val_objective).*? is ([\d.]+), with .*?(0\.0\d+)", page)
    assert float(found[2]) == pytest.approx(min(scores), abs=1e-3)
    assert float(found[3]) == sweep.runs[scores.index(min(scores))].config[key]
    assert ("The lowest validation loss" in page) == (kind == "distill")


def test_the_python_objective_of_the_docs_samples_and_learns_and_stops(chat):
    text = (ROOT / "docs/extending.md").read_text().split("### A loss that samples")[1]
    exec(re.search(r"```python\n(.*?)```", text, re.S)[1], {"__name__": "docs"})

    def train(out, rows, steps, **options):
        settings = SHORT | {"init_from": chat.folder, "objective.kind": "reinforce", "train.steps": steps}
        return tapeformer.train("tasks/chat", settings, out, data=rows, quiet=True, **options)

    whole = train("whole", ROWS["grpo"], 30)
    assert whole.summary["val_reward"] > whole.summary["start_reward"] + 0.2
    train("parts", ROWS["grpo"], 30, stop_after=28)
    assert weights(train("parts", ROWS["grpo"], 30, resume=True)) == weights(whole)
    summary = train("never", [row | {"answer": "-"} for row in ROWS["grpo"][:60]], 30).summary
    assert (summary["status"], summary["steps"], summary["stop_reason"]) == ("abandoned", 10, "no answer was right")
