"""Our reader of tokenizer.json gives the ids of Hugging Face's tokenizers, or leaves the file to it."""

import json
import random
import subprocess
import unicodedata

import pytest
import regex
from conftest import MIXED_TEXT, ROOT, run, tapeformer
from readers import llama_ids
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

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


def test_the_word_tokenizer_is_exported_as_it_is(text_file, tmp_path):
    settings = [f"data.path={text_file}", "data.tokenizer=word", "model.layers=1"]
    tapeformer("train", ROOT / "configs/quickstart.yaml", *settings, "--out", tmp_path / "run", "--stop-after", 1)
    tapeformer("export", tmp_path / "run", "--format", "hf", "--out", tmp_path / "hf")
    theirs = Tokenizer.from_file(str(tmp_path / "hf/tokenizer.json"))
    ours = json.loads(tapeformer("tokenize", tmp_path / "run", "--file", text_file))
    text = text_file.read_text(encoding="utf-8")
    assert ours == theirs.encode(text).ids
    assert theirs.decode(ours).split(" ") == text.split()


def ask(theirs, folder, **request):
    theirs.save(str(folder / "tokenizer.json"))
    (folder / "request.json").write_text(json.dumps(request))
    return json.loads(run(ROOT / "build/tests/encode_texts", folder / "tokenizer.json", folder / "request.json"))


def assert_same_ids(theirs, folder, texts, special=()):
    ours = ask(theirs, folder, texts=texts, special=special)
    theirs.add_special_tokens(list(special))
    expected = [encoding.ids for encoding in theirs.encode_batch_fast(texts)]
    assert [ascii(text) for text, a, b in zip(texts, ours, expected, strict=True) if a != b][:10] == []


def byte_bpe(*steps, without=""):
    """It merges every pair of bytes, so a cut in another place gives other ids."""
    letters = sorted(set(pre_tokenizers.ByteLevel.alphabet()) - set(without))
    merges = [(a, b) for a in letters for b in letters]
    theirs = Tokenizer(models.BPE({token: i for i, token in enumerate(letters + [a + b for a, b in merges])}, merges))
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not steps)
    theirs.pre_tokenizer = pre_tokenizers.Sequence([*steps, last])
    return theirs


def split_by(pattern, behavior="isolated", invert=False):
    return pre_tokenizers.Split(Regex(pattern), behavior, invert)


def bert(characters="covidCOVID", lowercase=True):
    tokens = ["[UNK]", "[CLS]", "[SEP]"] + [start + c for c in dict.fromkeys(characters) for start in ("", "##")]
    theirs = Tokenizer(models.WordPiece({token: i for i, token in enumerate(tokens)}, unk_token="[UNK]"))
    theirs.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    theirs.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return theirs


def random_texts(parts):
    choose = random.Random(1)
    return ["".join(choose.choices(parts, k=choose.randint(0, 12))) for _ in range(1500)]


@pytest.mark.parametrize("normalized", [True, False])
def test_an_added_token_is_matched_before_or_after_the_normalizer(normalized, tmp_path):
    theirs = bert()
    theirs.add_tokens([AddedToken("covid", normalized=normalized), AddedToken("VIC", normalized=not normalized)])
    assert_same_ids(theirs, tmp_path, random_texts(["COVID", "covid", "Cövid", "vic", "VIC", " ", "co", "\u200b"]))


def test_a_special_token_that_is_only_in_the_vocabulary_keeps_its_id(tmp_path):
    assert_same_ids(bert(), tmp_path, ["co [SEP] vid [MASK]"], special=["[SEP]", "[MASK]"])


@pytest.mark.parametrize("side", ["lstrip", "rstrip"])
def test_an_added_token_swallows_every_kind_of_space(side, tmp_path):
    theirs = byte_bpe()
    theirs.add_special_tokens([AddedToken("<m>", **{side: True})])
    assert_same_ids(theirs, tmp_path, random_texts(["<m>", "<m>", "a", *" \n\v\x1c\x85\xa0\u2003\u3000\u180e\u200b"]))


@pytest.mark.parametrize("unknown", [None, "?"])
def test_a_byte_that_the_vocabulary_lacks(unknown, tmp_path):
    theirs = byte_bpe(without="\u0104\u00c3")  # the bytes 0x04 and 0xC3
    theirs.model.unk_token = unknown
    assert_same_ids(theirs, tmp_path, random_texts("ab \x04é!"))


PORTABLE = [
    LLAMA3_PATTERN,
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}{1,2}| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+",
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t)?|[\r\n/]+",
    r"[!#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[一-龥぀-ゟ゠-ヿ]+| ?[\p{P}\p{S}]+",
    r"\d{2}|(?<=a).",
    r"a*",
]
PATTERN_TEXTS = random_texts([*"aabAsSſKt'12345٣ \t\r\n\x85\u180e\u2028$&[-é\u0301你ぁ🙂\U0002ebf0", "'LL", "ß"])


@pytest.mark.parametrize("pattern", PORTABLE)
@pytest.mark.parametrize("behavior", ["isolated", "removed"])
def test_patterns_that_we_run(pattern, behavior, tmp_path):
    assert_same_ids(byte_bpe(split_by(pattern, behavior, invert=True)), tmp_path, PATTERN_TEXTS)


UNPORTABLE = [r"\s+$", "^a", "[a-z&&[^b]]+", "[a&&b]", r"\p{N}{1,3}+", "a{2}?", "a{,2}", r"\w+", r"\p{Han}+", "(?i:ss)"]
UNPORTABLE += ["(?m:.)", "[a[b]]", "[[:alpha:]]", r"\h", "\\p{N}|[\U00020000-\U0002ffff]+"]


@pytest.mark.parametrize("pattern", UNPORTABLE)
def test_other_patterns_are_left_to_the_library(pattern, tmp_path):
    with pytest.raises(AssertionError, match=r"a tokenizer with the pattern .* pip install dist/"):
        ask(byte_bpe(split_by(pattern)), tmp_path, texts=[], special=[])


def characters():
    """Each assigned one, but only a sample of the ideographs and syllables."""
    every = "".join(chr(code) for code in range(0x110000) if not 0xD800 <= code <= 0xDFFF)
    plain = set(regex.findall(r"[\p{Han}\p{Hangul}\p{Cn}\p{Co}]", every))
    return [c for c in every if c not in plain or ord(c) % 97 == 0]


def in_rows(texts):
    return ["".join(texts[i : i + 20]) for i in range(0, len(texts), 20)]


@pytest.mark.parametrize("pipeline", ["gpt2", "digits", "categories", "nfc"])
def test_every_character_in_a_bpe(pipeline, tmp_path):
    categories = r"a\p{Lu}|\p{Ll}1|a\p{M}1|\p{Lo}1!|a\p{P}1!|\p{S}|\p{Cn}1! "
    steps = {"digits": [pre_tokenizers.Digits(individual_digits=True)], "categories": [split_by(categories)]}
    theirs = byte_bpe(*steps.get(pipeline, []))
    if pipeline == "nfc":
        theirs.normalizer = normalizers.NFC()
    texts = [f"a{c}\u0323{c}\u0301 " if pipeline == "nfc" else f"a{c}1! " for c in characters()]
    assert_same_ids(theirs, tmp_path, in_rows(texts))


@pytest.mark.parametrize("lowercase", [True, False])
def test_every_character_in_bert(lowercase, tmp_path):
    known = characters()
    theirs = bert(["a", *known], lowercase)
    assert_same_ids(theirs, tmp_path, in_rows([f"a{c}a " for c in known]))


FRAMES = {
    "none": None,
    "bytes": processors.ByteLevel(),
    "bert": processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1)),
    "roberta": processors.RobertaProcessing(("[SEP]", 2), ("[CLS]", 1)),
    "template": processors.Sequence(
        [
            processors.ByteLevel(),
            processors.TemplateProcessing("[CLS] $A", "$B:1 [SEP]:1 [SEP] $A [CLS]:2", [("[CLS]", 1), ("[SEP]", 2)]),
        ]
    ),
}


@pytest.mark.parametrize("frame", FRAMES)
@pytest.mark.parametrize("foreign", [False, True])
def test_a_pair_is_framed_with_its_types(frame, foreign, tmp_path):
    theirs = bert()
    if foreign:
        theirs = Tokenizer(models.Unigram([(token, -1.0) for token in ["?", "[CLS]", "[SEP]", *"covid "]], 0))
    if FRAMES[frame]:
        theirs.post_processor = FRAMES[frame]
    texts = "covid", "do i"
    expected = theirs.encode(*texts)
    pair = [theirs.encode(text, add_special_tokens=False).ids for text in texts]
    assert ask(theirs, tmp_path, pair=pair) == [expected.ids, expected.type_ids]


@pytest.mark.parametrize("swallows_spaces", [False, True])
def test_a_gguf_export_gives_our_ids_for_text_in_nfc_or_is_refused(swallows_spaces, text_file, tmp_path):
    theirs = Tokenizer(models.BPE())
    theirs.normalizer, theirs.pre_tokenizer = normalizers.NFC(), PIPELINES["gpt2"][0]
    theirs.train([str(text_file)], trainers.BpeTrainer(vocab_size=400))
    theirs.add_special_tokens([AddedToken("<m>", lstrip=swallows_spaces)])
    theirs.save(str(tmp_path / "tokenizer.json"))
    settings = [f"data.path={text_file}", f"data.tokenizer={tmp_path / 'tokenizer.json'}", "model.layers=1"]
    tapeformer("train", "llama-tiny", *settings, "train.batch_size=1", "--out", tmp_path / "run", "--stop-after", 1)
    export = [ROOT / "build/tapeformer", "export", tmp_path / "run", "--format", "gguf", "--out", tmp_path / "m.gguf"]
    done = subprocess.run(export, capture_output=True, text=True)
    if swallows_spaces:
        assert done.returncode == 2 and "<m> swallows the spaces" in done.stderr
        return
    assert "NFC" in done.stderr
    prepared = unicodedata.normalize("NFC", MIXED_TEXT) + "<m>"
    assert llama_ids(tmp_path / "m.gguf", tmp_path, prepared) == theirs.encode(MIXED_TEXT + "<m>").ids
