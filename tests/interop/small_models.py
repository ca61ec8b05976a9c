"""Small random models with tokenizers, saved by transformers, and rows to train them on."""

import json
import random
from pathlib import Path

import tapeformer
import torch
import transformers
from test_import import SIZES, save_random
from tokenizers import processors
from tokenizers.implementations import BertWordPieceTokenizer, ByteLevelBPETokenizer

WORDS = [
    "the",
    "cat",
    "dog",
    "bird",
    "sat",
    "ran",
    "flew",
    "on",
    "under",
    "over",
    "mat",
    "tree",
    "roof",
    "Ada",
    "Paris",
    "quickly",
    "today",
]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SETTINGS = {
    "bert": SIZES,
    "distilbert": {"dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 48},
    "roberta": SIZES | {"type_vocab_size": 1, "layer_norm_eps": 1e-5, "pad_token_id": 1},
    "xlm-roberta": SIZES | {"type_vocab_size": 1, "pad_token_id": 1},
    "mpnet": SIZES,
    "modernbert": SIZES
    | {"num_hidden_layers": 3, "global_attn_every_n_layers": 2, "local_attention": 6, "classifier_pooling": "mean"}
    | {"pad_token_id": 1, "bos_token_id": 0, "cls_token_id": 0, "eos_token_id": 2, "sep_token_id": 2},
    "gpt_neox": SIZES | {"num_attention_heads": 2, "pad_token_id": 1},
    "bart": {"d_model": 32, "encoder_layers": 2, "decoder_layers": 1, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48}
    | {"encoder_attention_heads": 4, "decoder_attention_heads": 4},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2},
    "qwen2": SIZES | {"num_key_value_heads": 2, "pad_token_id": 1, "eos_token_id": 2},
    "llama": SIZES | {"pad_token_id": 1, "rope_scaling": LLAMA3_ROPE | {"original_max_position_embeddings": 32}},
}


def sentences(count, seed=1, longest=7):
    choose = random.Random(seed)
    return [" ".join(choose.choices(WORDS, k=choose.randint(2, longest))) for _ in range(count)]


def make_tokenizer(kind, template):
    texts = [*sentences(50), "user assistant system ? #"]
    if kind in ("bert", "distilbert"):
        pieces = sorted({*"".join(texts).replace(" ", ","), *(word[:3] for word in WORDS)})
        vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *pieces, *("##" + piece for piece in pieces)]
        inner = BertWordPieceTokenizer({piece: n for n, piece in enumerate(vocabulary)}, lowercase=False)._tokenizer
        names = ["input_ids", "attention_mask"] + ["token_type_ids"] * (kind == "bert")
        return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="[PAD]", model_input_names=names)
    trained = ByteLevelBPETokenizer()
    special = ["<s>", "<pad>", "</s>", "<|im_start|>", "<|im_end|>"]
    trained.train_from_iterator(texts, vocab_size=290, special_tokens=special, show_progress=False)
    if kind in ("roberta", "xlm-roberta", "mpnet", "modernbert", "bart"):
        trained.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=trained._tokenizer, pad_token="<pad>", eos_token="</s>", chat_template=template
    )


def save_small(kind, auto, folder="base", template=None, **more):
    tokenizer = make_tokenizer(kind, template)
    settings = json.loads(json.dumps(SETTINGS[kind])) | {"vocab_size": len(tokenizer), "max_position_embeddings": 130}
    save_random(auto, transformers.AutoConfig.for_model(kind, **settings | more), folder)
    tokenizer.save_pretrained(folder)
    return tokenizer


def load(auto, folder):
    model, info = auto.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()), info
    return model.eval()


def write_rows(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def descend(rows, settings, steps=1, out="run"):
    """Plain gradient descent at a rate of 1 on all the rows, so that a step subtracts the gradient."""
    file = write_rows("rows.jsonl", rows)
    plain = {
        "optimizer": {"name": "sgd", "lr": 1, "momentum": 0, "weight_decay": 0, "clip_norm": 0},
        "schedule": {"warmup_steps": 0, "decay": "constant"},
        "train": {"steps": steps, "batch_size": len(rows), "precision": "f32"},
    }
    return tapeformer.train(plain, {"init_from": "base"} | settings, out, data=file, validation=file, quiet=True)


def assert_stepped(before, after):
    """`before` holds PyTorch's gradients, and `after` is our export one step later."""
    stepped = dict(after.named_parameters())
    for name, parameter in before.named_parameters():
        gradient = parameter.grad if parameter.grad is not None else torch.zeros_like(parameter)
        difference = parameter.data - stepped[name].data - gradient
        if "position" in name and before.config.model_type in ("roberta", "xlm-roberta", "mpnet", "bart"):
            difference = difference[2:]  # no real token reads the first two rows
        assert difference.norm() <= 1e-3 * gradient.norm() + 1e-5, name
