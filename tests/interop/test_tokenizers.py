"""A BPE trained by Hugging Face's tokenizers gives the same ids here."""

import json

import pytest
from conftest import MIXED_TEXT, ROOT, tapeformer
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
PIPELINES = {
    "gpt2": [pre_tokenizers.ByteLevel(add_prefix_space=False)],
    "prefix space": [pre_tokenizers.ByteLevel(add_prefix_space=True)],
    "smollm": [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)],
    "llama3": [
        pre_tokenizers.Split(Regex(LLAMA3_PATTERN), "isolated"),
        pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
    ],
}


@pytest.mark.parametrize("pipeline", PIPELINES)
def test_ids_match(pipeline, text_file, tmp_path):
    theirs = Tokenizer(models.BPE(ignore_merges=pipeline == "llama3"))
    theirs.pre_tokenizer = pre_tokenizers.Sequence(PIPELINES[pipeline])
    if pipeline == "llama3":
        theirs.normalizer = normalizers.NFC()
        theirs.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    alphabet, specials = pre_tokenizers.ByteLevel.alphabet(), ["<|endoftext|>", "<s>"]
    theirs.train(
        [str(text_file)], trainers.BpeTrainer(vocab_size=700, initial_alphabet=alphabet, special_tokens=specials)
    )
    theirs.save(str(tmp_path / "tokenizer.json"))

    settings = [f"data.path={text_file}", f"data.tokenizer={tmp_path / 'tokenizer.json'}", "model.layers=1"]
    tapeformer("train", ROOT / "configs/quickstart.yaml", *settings, "--out", tmp_path / "run", "--stop-after", 1)
    text = f"{MIXED_TEXT}unseen: 한국어 ٣٤ \0 IT'S<|endoftext|>{text_file.read_text(encoding='utf-8')}"
    (tmp_path / "input.txt").write_text(text, encoding="utf-8")
    ours = json.loads(tapeformer("tokenize", tmp_path / "run", "--file", tmp_path / "input.txt"))
    assert ours == theirs.encode(text).ids
