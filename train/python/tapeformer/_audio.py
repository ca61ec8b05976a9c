"""Recordings, decoded by libsndfile. Each is read to its end, or else refused with a ValueError.

That library believes a file's header, and stops without an error where the header and the sound disagree.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import re
import threading
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import soundfile

REWRITE = "If it plays, write it again, as with: ffmpeg -i FILE new.wav"
# What a format has once, at its start.
SIGNATURES = {"WAV": slice(8, 16), "WAVEX": slice(8, 16), "FLAC": slice(0, 8), "OGG": slice(0, 14)}
UNKNOWN_LENGTH = 2**63 - 1
MP3_FRAME_SAMPLES, MP3_FRAME_BYTES = 1152, 2881  # at most
# The start of a tag or of a frame: 11 set bits, a version and a layer, and then a bit rate and a sample rate.
MP3_RATES = re.escape(bytes(byte for byte in range(0xF0) if byte & 0x0C != 0x0C))
MP3_LANDMARK = re.compile(rb"ID3[\2-\4]|APETAGEX|\xff[\xe2-\xe7\xf2-\xf7\xfa-\xff][" + MP3_RATES + rb"]")


def audio_blocks(path: Path, rate: int) -> Iterator[bytes]:
    """The mean of its channels, as 32-bit floats at `rate` samples a second."""
    try:
        import soundfile
        import soxr  # noqa: F401
    except ImportError as error:
        raise ValueError("reading audio needs soundfile and soxr: pip install soundfile soxr") from error
    try:
        with soundfile.SoundFile(os.fsencode(path)) as file:
            _check_log(file.extra_info)
            if not path.is_file():  # a pipe can be read only once
                yield from _decoded(file, rate)
                return
            with open(path, "rb") as raw, mmap.mmap(raw.fileno(), 0, access=mmap.ACCESS_READ) as contents:
                if file.format == "MP3":
                    yield from _mp3_parts(contents, rate)
                else:
                    _check_contents(file, contents)
                    yield from _decoded(file, rate)
    except soundfile.LibsndfileError as error:
        cause = f"it is damaged, or is not audio such as WAV, FLAC or MP3: {error.error_string.rstrip('.')}"
        raise ValueError(f"{cause}. {REWRITE}") from error


def _decoded(file: soundfile.SoundFile, rate: int) -> Generator[bytes, None, int]:
    """Returns how many samples the file gave, at its own rate."""
    import soxr

    resampler = soxr.ResampleStream(file.samplerate, rate, 1)
    count, ended = 0, False
    while not ended:
        block = file.read(10 * file.samplerate, "float32", always_2d=True).mean(axis=1)
        count, ended = count + len(block), len(block) == 0
        if file.samplerate != rate:
            block = resampler.resample_chunk(block, last=ended)
        if len(block):
            yield block.tobytes()
    return count


def _check_log(log: str) -> None:
    """libsndfile reads what is left of a file that was cut short, and only logs the rest."""
    sizes = re.search(r"^ *(?:data|SSND|Data Size|riff|Riff size) *: (\d+) \(should be (\d+)\)", log, re.MULTILINE)
    # A file that was written to a pipe declares a huge size.
    if sizes and int(sizes[2]) < int(sizes[1]) < 0x7F000000:
        raise ValueError(f"it is cut short, with {sizes[2]} of its {sizes[1]} bytes of sound")


def _check_contents(file: soundfile.SoundFile, contents: mmap.mmap) -> None:
    if file.format == "OGG":  # a page has a header of 27 bytes, a table of its segments' sizes, and those segments
        page = contents[contents.rfind(b"OggS\0") :]
        if len(page) < 27 or len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]]):
            raise ValueError("it is cut short, in the middle of a page")
    if (place := SIGNATURES.get(file.format)) and contents.find(contents[place], place.stop) >= 0:
        raise ValueError(f"it is several recordings joined, of which only the first can be read. {REWRITE}")
    # A recorder that was interrupted leaves sound where the next chunk should be.
    if unknown := re.search(r"Unknown chunk marker \(\w+\) at position (\d+)\. Exiting", file.extra_info):
        rest = contents[int(unknown[1]) :].lstrip(b"\0")
        if len(rest) > 1024 and not rest.startswith((b"ID3", b"APETAGEX")):
            raise ValueError(f"its header leaves out its last {len(rest)} bytes of sound. {REWRITE}")


def _mp3_parts(contents: mmap.mmap, rate: int) -> Iterator[bytes]:
    """An MP3 file may be several joined, and each may or may not start with its length.

    In a file, libsndfile guesses a missing length and stops there. In a pipe, it reads on.
    """
    import soundfile

    class Stream(soundfile.SoundFile):
        def seekable(self) -> bool:
            return False  # or else soundfile seeks after each read

    start = _next_mp3_frame(contents, 0)
    is_first = True
    # What follows the last part may be a frame of padding.
    while is_first or len(contents) - start > MP3_FRAME_BYTES or re.search(b"Xing|Info", contents[start : start + 40]):
        with _Pipe(contents, start) as pipe:
            with Stream(pipe.descriptor, closefd=False) as part:
                count = yield from _decoded(part, rate)
                if count + 2 * MP3_FRAME_SAMPLES < part.frames < UNKNOWN_LENGTH:
                    seconds = [samples / part.samplerate for samples in (count, part.frames)]
                    raise ValueError("it is cut short, with {:.1f} of its {:.1f} seconds".format(*seconds))
            start = _next_mp3_frame(contents, max(start + 1, pipe.finish()))
        is_first = False


def _next_mp3_frame(contents: mmap.mmap, place: int) -> int:
    """Or the end. Tags are passed over by their sizes, since a picture in one has bytes that look like frames."""
    while found := MP3_LANDMARK.search(contents, place):
        place = found.start()
        if found[0].startswith(b"ID3"):  # its size has 7 bits in each byte
            place += 10 + sum(byte << 7 * n for n, byte in enumerate(contents[place + 6 : place + 10][::-1]))
        elif found[0] == b"APETAGEX":
            place += 32 + int.from_bytes(contents[place + 12 : place + 16], "little")
        else:
            return place
    return len(contents)


class _Pipe(contextlib.AbstractContextManager["_Pipe"]):
    """A pipe that a thread fills with `contents`, from `start` on."""

    def __init__(self, contents: mmap.mmap, start: int) -> None:
        self.descriptor, inlet = os.pipe()
        self._written_to = start
        self._stop = threading.Event()
        threading.Thread(target=self._fill, args=(contents, inlet), daemon=True).start()

    def _fill(self, contents: mmap.mmap, inlet: int) -> None:
        try:
            while not self._stop.is_set() and (block := contents[self._written_to : self._written_to + 65536]):
                self._written_to += os.write(inlet, block)
        finally:
            os.close(inlet)

    def finish(self) -> int:
        """Stops the thread. Returns the place in `contents` that the pipe's reader had reached."""
        self._stop.set()
        unread = sum(map(len, iter(lambda: os.read(self.descriptor, 65536), b"")))
        return self._written_to - unread

    def __exit__(self, *error: object) -> None:
        self.finish()
        os.close(self.descriptor)
