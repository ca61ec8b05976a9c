"""A recording is read to its end, or refused."""

import io
import random
from pathlib import Path

import numpy as np
import pytest
import soundfile
from tapeformer._audio import audio_blocks

RATE = 16000
# Noise, silence and then a tone, so that an MP3's first frames say nothing of its length.
SOUND = np.concatenate(
    [np.random.default_rng(1).normal(0, 0.2, RATE), np.zeros(11 * RATE), 0.3 * np.sin(np.arange(RATE) * 0.1)]
)
COVER = b"ID3\3\0\0\0\1\0\0" + random.Random(1).randbytes(1 << 14)


def saved_as(kind):
    soundfile.write(file := io.BytesIO(), SOUND, RATE, format=kind)
    return file.getvalue()


def without_length(mp3):
    return mp3[mp3.index(mp3[:2], 4) :]


def with_size(wav, size):
    return wav[:40] + size.to_bytes(4, "little") + wav[44:]


def heard(contents, folder):
    file = Path(folder, "sound")
    file.write_bytes(contents)
    return np.frombuffer(b"".join(audio_blocks(file, RATE)), np.float32)


MP3, WAV = saved_as("MP3"), saved_as("WAV")
WHOLE = {
    "plain": (MP3, 1),
    "streamed": (without_length(MP3), 1),
    "tagged": (COVER + without_length(MP3) + b"TAG" + bytes(125), 1),
    "joined": (COVER + MP3 + COVER + MP3 + without_length(MP3), 3),
    "piped wav": (with_size(WAV, 0xFFFFFFFF), 1),
    "tagged wav": (WAV + COVER, 1),
}


@pytest.mark.parametrize("name", WHOLE)
def test_the_end_is_heard(name, tmp_path):
    contents, parts = WHOLE[name]
    samples = heard(contents, tmp_path)
    assert abs(len(samples) - parts * len(SOUND)) < RATE / 5
    assert samples[-RATE // 2 : -RATE // 4].std() == pytest.approx(0.3 / 2**0.5, rel=0.1)


@pytest.mark.parametrize("kind", ["MP3", "WAV", "FLAC", "OGG", "AIFF", "RF64", "W64", "AU"])
def test_a_file_that_was_cut_short_is_refused(kind, tmp_path):
    contents = saved_as(kind)
    assert len(heard(contents, tmp_path)) == len(SOUND)
    with pytest.raises(ValueError, match=r"cut short|damaged"):
        heard(contents[: len(contents) * 9 // 10], tmp_path)


def test_sound_that_the_header_leaves_out_is_refused(tmp_path):
    for contents in (saved_as("FLAC") * 2, saved_as("OGG") * 2, with_size(WAV, 2000)):
        with pytest.raises(ValueError, match=r"several recordings|leaves out"):
            heard(contents, tmp_path)


def test_a_fuzzed_file_is_read_or_refused(tmp_path):
    choose, outcomes = random.Random(1), set()
    for contents in (WHOLE["joined"][0], saved_as("OGG"), with_size(WAV[:9044], 9000)) * 20:
        changed = bytearray(contents)
        place = choose.randrange(choose.choice([64, len(changed)]))
        changed[place : place + choose.randrange(9)] = choose.choice([b"ID3\3", b"APETAGEX", b"OggS\0", b"\xff", b""])
        try:
            outcomes.add(heard(changed, tmp_path).dtype.name)
        except ValueError:
            outcomes.add("refused")
    assert outcomes == {"float32", "refused"}
