"""The losses and gradients of DPO, distillation and GRPO, against PyTorch on a small model of transformers'."""

import random

import pytest
import tapeformer
import torch
import transformers
from package import own_folders  # noqa: F401
from small_models import TEMPLATE, assert_stepped, descend, load, save_small, sentences

CAUSAL = transformers.AutoModelForCausalLM
ONE_THREAD = {"train.threads": 1, "train.log_every": 1}
PAIRS = [
    {"prompt": prompt, "chosen": chosen, "rejected": rejected}
    for prompt, chosen, rejected in zip(sentences(5, 1), sentences(5, 2), sentences(5, 3), strict=True)
]


@pytest.fixture
def tokenizer():
    return save_small("llama", CAUSAL, template=TEMPLATE)


def exported(checkpoint):
    return load(CAUSAL, tapeformer.export(checkpoint, "hf", checkpoint.replace("/", "-") + "-hf", quiet=True))


def asked(tokenizer, prompt):
    messages = [{"role": "user", "content": prompt}]
    return tokenizer.encode(tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True))


def answer_log_probs(model, prompt, answer, temperature=1.0):
    """[answer, vocabulary], and those of the answer's own tokens."""
    logits = model(torch.tensor([prompt + answer[:-1]])).logits[0, len(prompt) - 1 :]
    everything = (logits / temperature).log_softmax(-1)
    return everything, everything[range(len(answer)), answer]


@pytest.mark.parametrize(
    ("loss_type", "beta", "sft_weight", "more"),
    [
        ("sigmoid", 0.1, 0, {}),
        ("sigmoid", 0.3, 0.5, {"train.micro_batch_size": 2}),
        ("hinge", 0.02, 0, {"train.micro_batch_tokens": 150}),
        ("ipo", 2.0, 0, {"train.recompute": True}),
    ],
)
def test_dpo(tokenizer, loss_type, beta, sft_weight, more):
    """The second step, since the model is its own reference in the first."""
    keys = {"kind": "dpo", "loss_type": loss_type, "beta": beta, "sft_weight": sft_weight}
    run = descend(PAIRS, ONE_THREAD | more | {"objective": keys, "train.keep_every": 1}, 2)
    reference, model = load(CAUSAL, "base"), exported("run/step-1.ckpt")

    def side(name):
        now, ratios = [], []
        for row in PAIRS:
            ids = asked(tokenizer, row["prompt"]), tokenizer.encode(row[name] + "<|im_end|>")
            now.append(answer_log_probs(model, *ids)[1])
            ratio = now[-1] - answer_log_probs(reference, *ids)[1].detach()
            ratios.append(ratio.mean() if loss_type == "ipo" else ratio.sum())
        return torch.cat(now), torch.stack(ratios)

    (tokens, chosen), (_, rejected) = side("chosen"), side("rejected")
    gap = chosen - rejected
    losses = {
        "sigmoid": -torch.nn.functional.logsigmoid(beta * gap),
        "hinge": (1 - beta * gap).relu(),
        "ipo": (gap - 1 / (2 * beta)) ** 2,
    }
    loss = losses[loss_type].mean() - sft_weight * tokens.mean()
    loss.backward()
    wanted = {
        "loss": loss,
        "chosen_reward": beta * chosen.mean(),
        "margin": beta * gap.mean(),
        "accuracy": (gap > 0).float().mean(),
        "chosen_log_prob": tokens.sum() / len(PAIRS),
    }
    for name, value in wanted.items():
        assert run.metrics[-1][name] == pytest.approx(value.item(), rel=1e-3, abs=1e-4), name
    if sft_weight == 0:
        assert run.summary["first_loss"] == pytest.approx(run.summary["frequency_loss"], abs=1e-4)
    assert_stepped(model, exported("run/last.ckpt"))


@pytest.mark.large
def test_dpo_takes_the_steps_of_trl(tokenizer):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    # TRL would also score the line end that this template puts after an answer's end token.
    tokenizer = save_small("llama", CAUSAL, template=TEMPLATE.replace("<|im_end|>\n", "<|im_end|>"))
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    rows = [{name: [{"role": roles[name], "content": text}] for name, text in row.items()} for row in PAIRS]
    ours = descend(rows, ONE_THREAD | {"objective.kind": "dpo", "optimizer.lr": 0.05}, 3)
    plain = {"optim": "sgd", "learning_rate": 0.05, "lr_scheduler_type": "constant", "max_grad_norm": 0, "bf16": False}
    settings = trl.DPOConfig("trl", max_steps=3, per_device_train_batch_size=5, logging_steps=1, use_cpu=True, **plain)
    trainer = trl.DPOTrainer(
        load(CAUSAL, "base"),
        load(CAUSAL, "base"),
        args=settings,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer,
    )
    trainer.train()
    for our_line, theirs in zip(ours.metrics[-3:], trainer.state.log_history, strict=False):
        for name, their_name in {"loss": "loss", "grad_norm": "grad_norm", "margin": "rewards/margins"}.items():
            assert our_line[name] == pytest.approx(theirs[their_name], rel=1e-3, abs=1e-4), name
    start = load(CAUSAL, "base").state_dict()
    for name, value in exported("run/last.ckpt").state_dict().items():
        moved = trainer.model.state_dict()[name] - start[name]
        assert (value - start[name] - moved).norm() <= 2e-3 * moved.norm() + 1e-6, name


@pytest.mark.parametrize(("beta", "temperature", "label_weight"), [(0, 1, 0), (0.3, 2, 0.25), (1, 1, 0)])
def test_distillation_from_a_teacher_with_a_padded_table(tokenizer, beta, temperature, label_weight):
    save_small("llama", CAUSAL, "teacher", TEMPLATE, num_hidden_layers=1, vocab_size=len(tokenizer) + 30)
    rows = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in PAIRS]
    keys = {"kind": "distill", "teacher": "teacher", "beta": beta, "temperature": temperature}
    run = descend(rows, ONE_THREAD | {"objective": keys | {"label_weight": label_weight}, "train.micro_batch_size": 2})
    teacher, model = load(CAUSAL, "teacher"), load(CAUSAL, "base")
    teacher.resize_token_embeddings(len(tokenizer))

    def kl(p, q):
        return torch.nn.functional.kl_div(q, p, reduction="none", log_target=True).sum(-1)

    losses = []
    for row in rows:
        ids = asked(tokenizer, row["prompt"]), tokenizer.encode(row["completion"] + "<|im_end|>")
        wanted, given = (
            answer_log_probs(teacher, *ids, temperature)[0].detach(),
            answer_log_probs(model, *ids, temperature)[0],
        )
        mixture = (beta * wanted.exp() + (1 - beta) * given.exp()).log()
        ends = {0: kl(wanted, given), 1: kl(given, wanted)}
        soft = ends.get(beta, beta * kl(wanted, mixture) + (1 - beta) * kl(given, mixture))
        losses.append((1 - label_weight) * soft - label_weight * answer_log_probs(model, *ids)[1])
    loss = torch.cat(losses).mean()
    loss.backward()
    assert run.metrics[-1]["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert_stepped(model, exported("run/last.ckpt"))


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"loss_type": "grpo", "beta": 0.2, "temperature": 1.5, "scale_rewards": "batch"},
        {"loss_type": "dr_grpo", "scale_rewards": "none"},
        {"mask_truncated": True, "beta": 0.1},
    ],
)
def test_grpo(tokenizer, keys):
    """Of three groups, one scores alike and one has an answer that the reward passes over."""
    ends = list(range(2, len(tokenizer), 6))  # so that answers differ in length
    transformers.GenerationConfig(eos_token_id=ends).save_pretrained("base")
    seen = []

    @tapeformer.reward
    def arbitrary(prompts, completion_ids, kind, trainer_state, **_):
        scores = [
            0.1 if own == "alike" else random.Random(sum(ids)).random()
            for own, ids in zip(kind, completion_ids, strict=True)
        ]
        if "gap" in kind:
            scores[kind.index("gap")] = None
        seen.append((trainer_state.global_step, prompts, completion_ids, scores))
        return scores

    rows = [
        {"prompt": prompt, "kind": kind} for prompt, kind in zip(sentences(3), ("alike", "gap", "plain"), strict=True)
    ]
    objective = {"kind": "grpo", "reward": "arbitrary", "group_size": 4, "max_tokens": 6} | keys
    run = descend(rows, ONE_THREAD | {"objective": objective, "train.keep_every": 1}, 2)
    reference, model = load(CAUSAL, "base"), exported("run/step-1.ckpt")
    ((_, prompts, answers, scores),) = [call for call in seen if call[0] == 1]
    assert len({len(ids) for ids in answers}) > 2 and len({tuple(ids) for ids in answers}) > 9

    rewards = torch.tensor([torch.nan if score is None else score for score in scores], dtype=torch.float64).view(3, 4)
    known = ~rewards.isnan()
    deviations = {
        "group": torch.stack([group[~group.isnan()].std() for group in rewards])[:, None] + 1e-4,
        "batch": rewards[known].std() + 1e-4,
        "none": 1,
    }
    advantages = ((rewards - rewards.nanmean(1, True)) / deviations[keys.get("scale_rewards", "group")]).nan_to_num()
    losses = []
    for prompt, answer, advantage in zip(prompts, answers, advantages.flatten(), strict=True):
        ids = asked(tokenizer, prompt), answer, keys.get("temperature", 1)
        now = answer_log_probs(model, *ids)[1]
        gap, ratio = answer_log_probs(reference, *ids)[1].detach() - now, (now - now.detach()).exp()
        own = -torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage) + keys.get("beta", 0) * (
            gap.exp() - gap - 1
        )
        if answer[-1] in [*ends, tokenizer.convert_tokens_to_ids("<|im_end|>")] or not keys.get("mask_truncated"):
            losses.append(own)
    assert (len(losses) < 12) == ("mask_truncated" in keys)
    loss = {
        "dapo": torch.cat(losses).mean(),
        "grpo": sum(own.mean() for own in losses) / 12,
        "dr_grpo": torch.cat(losses).sum() / (12 * 6),
    }[keys.get("loss_type", "dapo")]
    loss.backward()
    line = run.metrics[-1]
    assert line["surrogate_loss"] == pytest.approx(loss.item(), rel=1e-3, abs=1e-5)
    assert (line["reward"], -line["loss"]) == pytest.approx([rewards.nanmean().item()] * 2)
    assert line["alike_groups"] == pytest.approx(1 / 3)
    assert_stepped(model, exported("run/last.ckpt"))
