"""Files as people record, export and mangle them."""

import io
import socket
import struct

import av
import numpy as np
import pytest
from speech import AUDIO, encode, reading, silence, upload

from engines.audio import RATE
from engines.audio.decode import decode
from engines.errors import InputError, TooLargeError

CLIP = AUDIO[0]


def samples(data, name="", **limits):
    return np.concatenate(list(decode(upload(data, name), **limits)))


def assert_same_sound(result, expected=CLIP):
    """Allowing for a lossy codec and its delay."""
    assert len(result) == pytest.approx(len(expected), abs=0.2 * RATE)
    size = 2 * max(len(result), len(expected))
    correlation = np.fft.irfft(np.fft.rfft(result, size) * np.fft.rfft(expected, size).conj())
    assert np.abs(correlation).max() > 0.9 * np.linalg.norm(result) * np.linalg.norm(expected)
    assert result.std() == pytest.approx(expected.std(), rel=0.2)


@pytest.mark.parametrize(
    ("container", "codec", "rate"),
    [
        ("mp3", "mp3", 44100),
        ("ogg", "libopus", 48000),
        ("wav", "pcm_s24le", 96000),
        ("wav", "pcm_mulaw", 8000),
        ("aiff", "pcm_s16be", 22050),
        ("mpegts", "aac", 32000),
    ],
)
def test_formats_are_known_by_content(container, codec, rate):
    assert_same_sound(samples(encode(CLIP, container, codec, rate), "misnamed.flac"))


@pytest.mark.parametrize(
    ("name", "format"),
    [
        ("call.g722", ("g722", "g722")),
        ("call.ulaw", ("mulaw", "pcm_mulaw", 8000)),
        ("CALL.AL", ("alaw", "pcm_alaw", 8000)),
    ],
)
def test_a_headerless_call_recording_is_known_by_its_extension(name, format):
    assert_same_sound(samples(encode(CLIP, *format), name))


def test_a_speaker_on_each_track_is_heard_and_a_dub_is_not():
    file, sides = io.BytesIO(), [np.r_[AUDIO[1], 0 * AUDIO[4]], np.r_[0 * AUDIO[1], AUDIO[4]]]
    with av.open(file, "w", "matroska") as output:
        tracks = [output.add_stream("pcm_f32le", RATE, layout="mono") for _ in range(3)]
        tracks[2].metadata["language"] = "fra"
        for track, sound in zip(tracks, [*sides, CLIP], strict=True):
            frame = av.AudioFrame.from_ndarray(sound[None], "flt", "mono")
            frame.rate = RATE
            output.mux(track.encode(frame))
    np.testing.assert_allclose(samples(file.getvalue()), sum(sides), atol=1e-4)


@pytest.mark.parametrize(("container", "codec"), [("webm", "libopus"), ("wav", "pcm_s16le"), ("flac", "flac")])
def test_a_file_with_no_duration_in_its_header(container, codec):
    assert_same_sound(samples(encode(CLIP, container, codec, seekable=False), max_seconds=60))


@pytest.mark.parametrize("gains", [(1, 1), (1, -1), (0, 1), (0, 0, 1, 0, 0, 0), (1, -1) * 4])
def test_channels_never_cancel_or_dilute_the_speech(gains):
    assert_same_sound(samples(encode(np.outer(gains, CLIP))))


def test_a_speaker_on_each_channel():
    left, right = np.r_[AUDIO[1], 0 * AUDIO[4]], np.r_[0 * AUDIO[1], AUDIO[4]]
    result = samples(encode([left, right]))
    assert np.corrcoef(result, left + right)[0, 1] > 0.99


def test_m4a_with_its_index_at_the_end():
    long, _ = reading([0, 1, 2, 3, 4] * 3)
    data = encode(long, "ipod", "aac")
    assert data.index(b"moov") > data.index(b"mdat")
    assert_same_sound(samples(data), long)


@pytest.mark.parametrize("stated", [0, 0xFFFFFFFF, 32000, 10**9, len(CLIP) * 2 - 1])
def test_wav_with_a_wrong_size(stated):
    data = bytearray(encode(CLIP))
    struct.pack_into("<I", data, data.index(b"data") + 4, stated)
    np.testing.assert_allclose(samples(bytes(data), max_seconds=60)[: len(CLIP) - 1], CLIP[:-1], atol=1e-4)


def test_wav_cut_off_inside_a_sample():
    np.testing.assert_allclose(samples(encode(CLIP)[:-101]), CLIP[:-51], atol=1e-4)


def test_wav_with_tags_after_the_samples_in_an_old_encoding():
    tags = b"INFOINAM" + struct.pack("<I", 8) + "Réunion".encode("latin-1") + b"\0"
    assert len(samples(encode(CLIP) + b"LIST" + struct.pack("<I", len(tags)) + tags)) == len(CLIP)


def test_files_joined_end_to_end():
    bare = {"id3v2_version": "0", "write_xing": "0"}
    data = encode(CLIP, "mp3", "mp3", 44100, options=bare) + encode([CLIP, CLIP], "mp3", "mp3", 22050, options=bare)
    for joined in (data, encode(CLIP) * 2):
        assert len(samples(joined)) == pytest.approx(2 * len(CLIP), abs=0.3 * RATE)


def test_damage_in_the_middle_keeps_later_times():
    data = bytearray(encode(CLIP, "flac", "flac"))
    data[len(data) // 2 : len(data) // 2 + 12_000] = bytes(12_000)
    result = samples(bytes(data))
    assert len(result) == pytest.approx(len(CLIP), abs=0.25 * RATE)
    np.testing.assert_allclose(result[-RATE:], CLIP[-RATE:], atol=1e-4)


def test_samples_that_are_not_numbers():
    spoilt = CLIP.copy()
    spoilt[1000:1003] = np.nan, np.inf, -np.inf
    assert_same_sound(samples(encode(spoilt, "wav", "pcm_f32le")))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"meeting notes\n" * 50, "could not be read as audio"),
        (encode(CLIP, "ipod", "aac")[:20_000], "never finished"),
        (b"YUV4MPEG2 W2 H2 F1:1 Cmono\nFRAME\nabcd", "no audio track"),
    ],
    ids=["empty", "text", "m4a without its index", "silent film"],
)
def test_what_is_not_audio_is_refused_with_the_cause(data, cause):
    with pytest.raises(InputError, match=cause) as error:
        samples(data)
    assert error.value.param == "file"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:20\n#EXTINF:20,\n{}\n#EXT-X-ENDLIST\n"),
        ("list.ffconcat", "ffconcat version 1.0\nfile {}\n"),
    ],
)
def test_an_upload_opens_no_file_and_no_url(tmp_path, monkeypatch, name, text):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.ts").write_bytes(encode(CLIP, "mpegts", "aac"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        for target in ("other.ts", tmp_path / "other.ts", f"http://127.0.0.1:{listener.getsockname()[1]}/other.ts"):
            with pytest.raises(InputError):
                samples(text.format(target).encode(), name)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize("seekable", [True, False])
def test_too_long_is_refused_before_any_decoding(seekable):
    blocks = decode(upload(encode(silence(600), "flac", "flac", seekable=seekable)), max_seconds=300)
    with pytest.raises(TooLargeError, match=r"limits\.audio_hours"):
        next(blocks)


def test_too_long_is_refused_even_if_the_header_says_short():
    data = bytearray(encode(silence(600), "flac", "flac"))
    struct.pack_into(">I", data, 22, RATE)
    with pytest.raises(TooLargeError):
        samples(bytes(data), max_seconds=300)
