"""Whisper, on audio that these tests make: from features, through a gradient, to its exports."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import soundfile
import tapeformer
import torch
import transformers
from package import own_folders, python, weights  # noqa: F401
from readers import error
from small_models import assert_stepped, descend, load, sentences
from test_import import save_random
from tokenizers.implementations import ByteLevelBPETokenizer

WHISPER = transformers.AutoModelForSpeechSeq2Seq
RATE = 16000
SPECIAL = ["endoftext", "startoftranscript", "en", "de", "translate", "transcribe", "notimestamps"]
PITCHES = {"cat": 300, "dog": 900, "bird": 2500}


def tones(words, rate=RATE, seed=0):
    """A quarter of a second of each word's pitch, in a little noise."""
    time = np.arange(rate // 4) / rate
    signal = np.concatenate([np.sin(2 * np.pi * PITCHES[word] * time) * np.hanning(len(time)) for word in words])
    return (0.4 * signal + 0.003 * np.random.default_rng(seed).standard_normal(len(signal))).astype(np.float32)


def save_whisper():
    """A random model whose window is one second. Returns its tokenizer, features, and the ids that start a text."""
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator(sentences(50), vocab_size=320, show_progress=False)
    trained.add_special_tokens([f"<|{name}|>" for name in SPECIAL])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=trained._tokenizer, eos_token="<|endoftext|>")
    end, start, english, _, _, transcribe, plain = (trained.token_to_id(f"<|{name}|>") for name in SPECIAL)
    stack = {"layers": 2, "attention_heads": 2, "ffn_dim": 48}
    config = transformers.WhisperConfig(
        **{f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in stack.items()},
        **{f"{role}_token_id": end for role in ("pad", "bos", "eos")},
        vocab_size=len(tokenizer),
        d_model=32,
        max_source_positions=50,
        max_target_positions=24,
        decoder_start_token_id=start,
        begin_suppress_tokens=[end],
    )
    save_random(WHISPER, config, "base")
    extractor = transformers.WhisperFeatureExtractor(chunk_length=1)
    tokenizer.save_pretrained("base")
    extractor.save_pretrained("base")
    return tokenizer, extractor, [start, english, transcribe, plain]


def features_of(extractor, *clips):
    return extractor(list(clips), sampling_rate=RATE, return_tensors="pt").input_features


def write_clips(count):
    Path("clips").mkdir()
    rows = [(f"{n}.wav", list(PITCHES)[n % 3]) for n in range(count)]
    for n, (name, word) in enumerate(rows):
        soundfile.write(f"clips/{name}", tones([word], seed=n), RATE)
    with open("clips/metadata.csv", "w", newline="") as file:
        csv.writer(file).writerows([("file_name", "transcription"), *rows])
    return {"init_from": "base", "data.path": "clips", "data.validation_fraction": 0.2, "train.batch_size": 6}


def test_features_logits_and_gradients_match_transformers():
    tokenizer, extractor, prefix = save_whisper()
    texts = ["cat dog", "bird", "dog dog cat bird"]
    clips = [tones(text.split()) for text in texts]
    for n, clip in enumerate(clips):
        soundfile.write(f"{n}.wav", clip, RATE, "FLOAT")
    ids = [prefix + tokenizer.encode(" " + text) + [tokenizer.eos_token_id] for text in texts]
    labels = torch.nn.utils.rnn.pad_sequence([torch.tensor(row[1:]) for row in ids], True, -100)
    theirs, features = load(WHISPER, "base").requires_grad_(), features_of(extractor, *clips)
    output = theirs(features, labels=labels)
    output.loss.backward()

    ours = tapeformer.load("base")
    for n, row in enumerate(ids):
        (heard,) = ours.activations(f"{n}.wav", "encoder.stem.input").values()
        assert error(heard[0].T, features[n].numpy()) < 1e-4
        expected = output.logits[n, : len(row) - 1].detach().numpy()
        assert error(ours.logits(f"{n}.wav", decoder_ids=row[:-1])[0], expected) < 1e-3

    rows = [{"file_name": str(Path(f"{n}.wav").resolve()), "transcription": text} for n, text in enumerate(texts)]
    run = descend(rows, {"objective.kind": "transcribe", "train.micro_batch_size": 2})
    assert_stepped(theirs, load(WHISPER, tapeformer.export(run, "hf", "hf")))


@pytest.mark.parametrize(("name", "rate", "channels"), [("a.flac", 44100, 2), ("a.wav", 8000, 1), ("a.mp3", 48000, 2)])
def test_any_rate_and_format_is_heard_alike(name, rate, channels):
    save_whisper()
    soundfile.write("plain.wav", tones(PITCHES), RATE)
    soundfile.write(name, np.stack([tones(PITCHES, rate)] * channels, 1), rate)
    model = tapeformer.load("base")
    plain, other = (next(iter(model.activations(file, "encoder.stem.input").values())) for file in ("plain.wav", name))
    loud = plain > plain.max() - 0.4
    assert loud.sum() > 100 and error(other[loud], plain[loud]) < 0.05


@pytest.mark.parametrize("more", [{}, {"lora.rank": 8, "train.freeze": []}, {"train.freeze": []}])
def test_a_fine_tune_learns_resumes_and_exports(more):
    tokenizer, extractor, prefix = save_whisper()
    settings = write_clips(30) | {"optimizer.lr": 1e-2, "train.epochs": 40, "train.eval_every": 80} | more
    whole = tapeformer.train("tasks/transcribe", settings, "whole", quiet=True)
    assert whole.metrics[0]["val_wer"] >= 1 and whole.summary["val_wer"] == 0
    tapeformer.train("tasks/transcribe", settings, "cut", stop_after=7, quiet=True)
    assert weights(tapeformer.train("tasks/transcribe", settings, "cut", resume=True, quiet=True)) == weights(whole)

    main = "from tapeformer.__main__ import main; main()"
    assert python(main, "transcribe", "whole", *(f"clips/{n}.wav" for n in range(3))).split() == list(PITCHES)
    exported = load(WHISPER, tapeformer.export(whole, "hf", "hf"))
    ids = prefix + tokenizer.encode(" dog") + [tokenizer.eos_token_id]
    logits = exported(features_of(extractor, tones(["dog"])), decoder_input_ids=torch.tensor([ids[:-1]])).logits
    assert logits[0].argmax(-1).tolist() == ids[1:]
    assert json.loads(Path("hf/preprocessor_config.json").read_text())["chunk_length"] == 1

    # Longer than the window, with pauses, in which alone it may be cut.
    words = ["cat", "dog", "bird", "dog", "cat"]
    pause = np.zeros(RATE * 6 // 10, np.float32)
    soundfile.write("long.wav", np.concatenate([part for word in words for part in (tones([word]), pause)]), RATE)
    assert len(whole.model.transcribe("long.wav").split()) == len(words)


def test_a_tuned_model_keeps_to_its_language():
    save_whisper()
    base = load(WHISPER, "base")
    for layer in base.model.decoder.layers:  # so that what it writes depends on its language token
        layer.self_attn.v_proj.weight.data *= 100
    base.save_pretrained("base")
    settings = write_clips(4) | {"train.steps": 1, "train.threads": 1}
    for code, other in ("en", "de"), ("de", "en"):
        model = tapeformer.train("tasks/transcribe", settings | {"objective.language": code}, code, quiet=True).model
        heard = model.transcribe("clips/0.wav")
        assert heard == model.transcribe("clips/0.wav", language=code)
        assert heard != model.transcribe("clips/0.wav", language=other)
        assert model.predict([{"file_name": "clips/0.wav"}])[0]["text"] == heard


def test_a_long_clip_is_scored_whole_and_is_not_trained_on():
    save_whisper()
    settings = write_clips(4) | {"data.validation_path": "clips", "train.steps": 2, "train.threads": 1}
    soundfile.write("clips/3.wav", tones(["cat", "dog"] * 3), RATE)
    with pytest.raises(tapeformer.InputError, match=r"1 clip of over 1 seconds.*3.wav \(.*metadata.csv:5"):
        tapeformer.train("tasks/transcribe", settings, "long")

    model = tapeformer.load("base")
    (heard,) = model.predict([{"file_name": "clips/3.wav"}])
    assert heard["truncated"]  # a random model never ends its text
    for text, is_right in (heard["text"], True), (heard["text"] + " bird", False):
        with open("clips/held.csv", "w", newline="") as file:
            csv.writer(file).writerows([("file_name", "transcription"), ("3.wav", text)])
        scores = model.evaluate("clips/held.csv")
        assert (scores["wer"] == 0) == is_right == scores["exact_match"]

    # A new model gets a window that suits its clips.
    del settings["init_from"]
    settings |= {"model.layers": 1, "model.width": 32, "model.heads": 2, "data.tokenizer": "byte"}
    tapeformer.train("tasks/transcribe", settings, "new", stop_after=1, quiet=True)
    new = tapeformer.train("tasks/transcribe", settings, "new", resume=True, quiet=True).model
    assert new.config["model.encoder_context"] == 100


def test_bad_clips_are_named_with_their_row():
    save_whisper()
    settings = write_clips(10) | {"train.steps": 1}
    clip = Path("clips/4.wav")
    for spoil, message in [
        (lambda: clip.write_bytes(clip.read_bytes()[:30]), "damaged"),
        (lambda: clip.write_text("these are words, and not a recording"), "not audio"),
        (lambda: clip.write_bytes(b""), "empty"),
        (clip.unlink, "no file"),
    ]:
        spoil()
        with pytest.raises(tapeformer.InputError, match=f"metadata.csv:6: .*{message}"):
            tapeformer.train("tasks/transcribe", settings, "bad")
    with pytest.raises(tapeformer.InputError, match="Its codes are: de en"):
        tapeformer.load("base").transcribe("clips/0.wav", language="xx")


@pytest.mark.large
def test_the_published_tiny_model():
    name, clip = "openai/whisper-tiny", tones(list(PITCHES) * 4)
    soundfile.write("a.wav", clip, RATE, "FLOAT")
    ours, theirs = tapeformer.load("hf:" + name), WHISPER.from_pretrained(name).eval()
    processor = transformers.AutoProcessor.from_pretrained(name)
    features, ids = features_of(processor.feature_extractor, clip), [50258, 50259, 50359, 50363, 400]
    expected = theirs(features, decoder_input_ids=torch.tensor([ids])).logits.detach().numpy()
    assert error(ours.logits("a.wav", decoder_ids=ids), expected) < 1e-3
    (text,) = processor.batch_decode(theirs.generate(features, language="en"), skip_special_tokens=True)
    assert ours.transcribe("a.wav", language="en") == text.strip()
