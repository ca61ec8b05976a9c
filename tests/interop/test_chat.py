"""Chat and LoRA, against transformers, PEFT and llama.cpp."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import peft
import pytest
import tapeformer
import torch
import transformers
from conftest import run as run_command
from package import own_folders  # noqa: F401
from readers import error, llama_logits, onnx_logits
from small_models import TEMPLATE, assert_stepped, descend, load, save_small, sentences

WRITER, CLASSIFIER = transformers.AutoModelForCausalLM, transformers.AutoModelForSequenceClassification
TEXTS = sentences(12, longest=4)
ROLES = ["user", "assistant"] * 2
CHATS = [[{"role": r, "content": t} for r, t in zip(ROLES, TEXTS[n : n + 4], strict=True)] for n in (0, 4, 8)]
CHATS[1] = [{"role": "system", "content": "the cat"}, *CHATS[1][:2]]
ROWS = [{"messages": messages} for messages in CHATS]
MARKED = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}{% generation %}"
    "{{ m.content }}<|im_end|>{% endgeneration %}{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\n' }}{% endfor %}"
)


def chat_loss(model, tokenizer):
    """transformers finds the assistant's tokens by tags in the template."""
    options = {"return_assistant_tokens_mask": True, "return_dict": True, "padding": True, "return_tensors": "pt"}
    batch = tokenizer.apply_chat_template(CHATS, chat_template=MARKED, **options)
    labels = batch["input_ids"].where(batch["assistant_masks"] == 1, -100)
    return model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"], labels=labels).loss


@pytest.mark.parametrize("kind", ["qwen2", "llama"])
def test_chat_scores_the_assistants_turns_and_exports_its_end_token(kind, tmp_path):
    tokenizer = save_small(kind, WRITER, template=TEMPLATE)
    theirs = load(WRITER, "base")
    chat_loss(theirs, tokenizer).backward()
    run = descend(ROWS, {"objective.kind": "chat"})
    exported = load(WRITER, tapeformer.export(run, "hf", "hf"))
    assert_stepped(theirs, exported)
    assert tokenizer.convert_tokens_to_ids("<|im_end|>") in exported.generation_config.eos_token_id

    text = " ".join(TEXTS)  # long enough for Llama 3's scaling to matter
    expected = theirs(**tokenizer(text, return_tensors="pt")).logits.detach().numpy()
    assert (
        error(onnx_logits(tapeformer.export("base", "onnx", "m.onnx"), input_ids=[tokenizer.encode(text)]), expected)
        < 1e-4
    )
    assert (
        error(llama_logits(tapeformer.export("base", "gguf", tmp_path / "m.gguf"), tmp_path, text), expected[0, -1])
        < 1e-3
    )


def test_a_template_that_rewrites_earlier_turns_still_scores_each_answer_once():
    forgetful = TEMPLATE.replace("{{ m.content }}", "{{ m.content if loop.last or m.role != 'assistant' else '?' }}")
    tokenizer = save_small("llama", WRITER, template=forgetful)
    run = descend(ROWS, {"objective.kind": "chat"})
    answers = [turn["content"] for messages in CHATS for turn in messages if turn["role"] == "assistant"]
    scored = json.loads(run_command(sys.executable, "-m", "tapeformer", "eval", run.folder, "--json"))["tokens"]
    assert scored == sum(len(tokenizer.encode(answer)) + 1 for answer in answers)


def test_a_model_with_no_template_learns_to_answer_and_to_stop_everywhere():
    save_small("gpt2", WRITER)
    rows = [{"prompt": word, "completion": word + " sat"} for word in ("cat", "dog", "bird")]
    settings = {"init_from": "base", "lora.rank": 0, "optimizer.lr": 1e-2, "train.steps": 150}
    run = tapeformer.train("tasks/chat", settings, data=rows, validation=rows)
    assert run.model.predict(rows) == [{"answer": row["completion"]} for row in rows]
    assert run.model.chat("dog", temperature=0) == "dog sat"
    pipeline = transformers.pipeline("text-generation", str(tapeformer.export(run, "hf", "hf")))
    answered = pipeline([{"role": "user", "content": "bird"}], do_sample=False, max_new_tokens=20)
    assert answered[0]["generated_text"][-1]["content"] == "bird sat"


def test_the_chat_command_gives_with_its_cache_what_reading_afresh_does():
    save_small("llama", WRITER, template=TEMPLATE)
    settings = {"init_from": "base", "lora.rank": 0, "optimizer.lr": 1e-2, "train.steps": 150}
    run = tapeformer.train("tasks/chat", settings, data=ROWS, validation=ROWS)
    command = [sys.executable, "-m", "tapeformer", "chat", str(run.folder), "--temperature", "0"]
    typed = f"{TEXTS[0]}\n\n{TEXTS[2]}\r\n"
    assert subprocess.run(command, input=typed, capture_output=True, text=True).stdout == f"{TEXTS[1]}\n{TEXTS[3]}\n"
    assert run.model.chat(CHATS[0][:3], temperature=0) == TEXTS[3]
    assert run_command(*command, "--system", "the cat", "--prompt", TEXTS[4]) == TEXTS[5] + "\n"


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_lora_has_pefts_gradients_and_exports_both_ways(kind, tmp_path):
    tokenizer = save_small(kind, WRITER, template=TEMPLATE, eos_token_id=[2, 4])
    settings = {"objective.kind": "chat", "lora": {"rank": 3, "alpha": 5}, "optimizer.lr": 0.1}
    adapted = []
    for steps in (1, 2):
        run = descend(ROWS, settings, steps, f"run{steps}")
        adapted.append(peft.AutoPeftModelForCausalLM.from_pretrained(tapeformer.export(run, "peft", f"peft{steps}")))
    first, second = (dict(model.eval().requires_grad_().named_parameters()) for model in adapted)
    chat_loss(adapted[0], tokenizer).backward()
    for name, parameter in first.items():
        # The layers that we pack into one matrix share their A.
        group = next(
            (g for g in (["q_proj", "k_proj", "v_proj"], ["gate_proj", "up_proj"]) if any(x in name for x in g)), []
        )
        own = next((x for x in group if x in name and "lora_A" in name), None)
        gradient = sum(first[name.replace(own, other)].grad for other in group) if own else parameter.grad
        expected = 0.1 * gradient * ("lora_" in name)
        assert (parameter - second[name] - expected).norm() <= 1e-3 * expected.norm(), name

    ids = tokenizer.encode(TEXTS[0])
    expected = adapted[1](torch.tensor([ids])).logits.detach().numpy()
    assert error(tapeformer.load("base").logits(ids), expected) > 1e-2
    for logits in (
        run.model.logits(ids),
        tapeformer.load("peft2").logits(ids),
        load(WRITER, tapeformer.export(run, "hf", "hf"))(torch.tensor([ids])).logits.detach().numpy(),
        onnx_logits(tapeformer.export(run, "onnx", "m.onnx"), input_ids=[ids]),
    ):
        assert error(logits, expected) < 1e-4


def test_a_lora_run_keeps_its_frozen_weights_once():
    save_small("llama", WRITER, template=TEMPLATE)
    run = descend(ROWS, {"objective.kind": "chat", "lora.rank": 1, "train.eval_every": 1}, 3)
    table = run.model.parameters()["embedding.weight"].tobytes()
    assert [file.name for file in run.folder.iterdir() if table in file.read_bytes()] == ["frozen.weights"]
    shutil.copy(run.folder / "best.ckpt", "alone.ckpt")
    with pytest.raises(tapeformer.InputError, match="needs frozen.weights beside it"):
        tapeformer.load("alone.ckpt")
    other = descend(ROWS, {"init_from": run.folder, "lora.rank": 1}, out="other")
    shutil.copy(other.folder / "frozen.weights", ".")
    with pytest.raises(tapeformer.InputError, match="from another run"):
        tapeformer.load("alone.ckpt")
    with pytest.raises(tapeformer.InputError, match="needs a Hugging Face model as its base"):
        tapeformer.export(other, "peft", "peft")
    with pytest.raises(tapeformer.InputError, match="'q_proj' names no linear layer"):
        descend(ROWS, {"objective.kind": "chat", "lora": {"rank": 1, "targets": "q_proj"}}, out="none")


@pytest.mark.parametrize("kind", ["bert", "distilbert", "roberta"])
def test_a_classifiers_adapter_carries_its_head(kind):
    tokenizer = save_small(kind, transformers.AutoModelForMaskedLM)
    rows = [{"text": text, "label": "xyz"[n % 3]} for n, text in enumerate(TEXTS)]
    run = descend(rows, {"objective.kind": "classify", "lora": {"rank": 2, "targets": ["qkv", "ffn.down"]}}, 3)
    theirs = peft.AutoPeftModelForSequenceClassification.from_pretrained(
        tapeformer.export(run, "peft", "peft"), num_labels=3
    )
    expected = theirs.eval()(**tokenizer(TEXTS[0], return_tensors="pt")).logits.detach().numpy()
    assert error(run.model.logits(TEXTS[0]), expected) < 1e-4
    again = tapeformer.load("peft")
    assert error(again.logits(TEXTS[0]), expected) < 1e-4 and again.config["model.labels"] == ["x", "y", "z"]


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj", "v_proj"], "use_rslora": True},
        {"target_modules": "all-linear", "rank_pattern": {"k_proj": 2}},
    ],
)
def test_pefts_own_adapters_are_imported(options):
    save_small("qwen2", WRITER)
    theirs = peft.get_peft_model(load(WRITER, "base"), peft.LoraConfig(r=4, init_lora_weights=False, **options)).eval()
    theirs.save_pretrained("peft")
    ids = np.arange(5, 15)[None]
    assert error(tapeformer.load("peft").logits(ids), theirs(torch.tensor(ids)).logits.detach().numpy()) < 1e-4
    file = Path("peft/adapter_config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"use_qalora": True}))
    with pytest.raises(tapeformer.InputError, match="use_qalora: true is not supported"):
        tapeformer.load("peft")
