import contextlib
import io
import os
import socket
import struct

import numpy as np
import pytest
import soundfile
import soxr

import asyncloader as al
from asyncloader.errors import DataError, OptionError, OptionTypeError
from tests.codecs import sounds
from tests.codecs.sounds import KINDS, encoded, reference, signal


def decode(data, *arguments, **options):
    return al.transforms.DecodeAudio(*arguments, **options)((data,))[0]


def check_windows(data, rate, length, places=(0, 0.002, 0.03, 0.22, 0.5, 0.9, 0.97, 0.9999999)):
    full = decode(data, rate, mono=False)
    decoder = al.transforms.DecodeAudio(rate, length / rate, "random", mono=False)._decoder
    for place in places:
        start = int(place * (full.shape[1] - length + 1))
        window = decoder.audio(io.BytesIO(data), place)
        np.testing.assert_allclose(window, full[:, start : start + length], rtol=0, atol=2e-6)


@pytest.mark.parametrize("kind", KINDS)
def test_a_whole_file_equals_its_librarys_decode(kind):
    samples, expected = decode(encoded(kind), mono=False), reference(kind, encoded(kind))
    assert samples.dtype == np.float32
    # MP4 states its length in milliseconds, and the rest of the last packet is padding.
    wanted = {"m4a": 144_096, "fragments.m4a": 145_147}.get(kind, expected.shape[1])
    np.testing.assert_allclose(samples, expected[:, :wanted], rtol=0, atol=1e-6)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("rate", [48000, 44100])
def test_a_window_equals_that_part_of_the_whole(kind, rate):
    check_windows(encoded(kind), rate, 3000)


@pytest.mark.parametrize(("stored", "rate"), [(44100, 16000), (8000, 48000), (22051, 1000)])
def test_resampling_equals_soxrs_at_any_ratio(stored, rate):
    data = encoded("wav", 70_001, stored)
    expected = soxr.resample(reference("wav", data).T, stored, rate).T
    np.testing.assert_allclose(decode(data, rate, mono=False), expected, rtol=0, atol=1e-6)
    check_windows(data, rate, 500)


@pytest.mark.parametrize("kind", ["mp3", "ffmpeg.mp3", "m4a", "ogg", "opus", "webm"])
@pytest.mark.parametrize("frames", [700, 80_000])
def test_short_and_narrow_files_have_exact_windows(kind, frames):
    check_windows(encoded(kind, frames, 16000, 1), 16000, 300)


@pytest.mark.parametrize("muxer", ["ogg", "webm"])
def test_opus_at_the_rates_of_speech_has_exact_windows(muxer):
    data = sounds.with_ffmpeg(signal(130_000, 1), 16000, muxer, "libopus", b="12000")
    check_windows(data, 48000, 500)


@pytest.mark.parametrize("kind", ["ogg", "opus", "flac"])
def test_damage_under_a_checksum_is_an_error(kind):
    data = bytearray(encoded(kind))
    data[len(data) // 2] ^= 1
    for seconds in (None, 2):
        with pytest.raises(DataError, match="damaged"):
            decode(data, None, seconds)


def test_mp3_inside_a_wav_file_has_exact_windows():
    check_windows(sounds.with_ffmpeg(signal(90_000), 44100, "wav", "libmp3lame"), 44100, 500)


def test_a_vorbis_window_is_exact_in_a_long_last_page():
    tone = np.sin(np.arange(400_000) * 0.05) * 0.1
    soundfile.write(file := io.BytesIO(), tone, 44100, format="OGG")
    check_windows(file.getvalue(), 44100, 100, np.linspace(0, 0.99999, 40))


@pytest.mark.parametrize("kind", ["ffmpeg.mp3", "m4a", "webm"])
def test_ffmpeg_decodes_little_more_than_the_window(kind, monkeypatch):
    from asyncloader._codecs.audio.ffmpeg import Track

    counts, frames = [], Track._frames
    monkeypatch.setattr(Track, "_frames", lambda t, p: counts.append(len(p)) or frames(t, p))
    decode(encoded(kind, 480_000, 48000, 1), 16000, 0.1, "center")
    assert 0 < sum(counts) < 60  # of over 400


def test_the_window_is_at_the_start_or_the_centre_and_a_short_file_is_padded():
    data = encoded("flac", 1000, 1000)
    full = reference("flac", data)
    np.testing.assert_array_equal(decode(data, None, 0.2, mono=False), full[:, :200])
    np.testing.assert_array_equal(decode(data, None, 0.2, "center", mono=False), full[:, 400:600])
    padded = np.pad(full.mean(0, keepdims=True), ((0, 0), (0, 500)))
    np.testing.assert_array_equal(decode(data, None, 1.5, "random"), padded)


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_that_is_cut_short_is_an_error_wherever_the_window_is(kind):
    data = encoded(kind)
    for size in (len(data) // 2 + 1, len(data) * 9 // 10 + 1, len(data) * 98 // 100):
        for seconds in (None, 0.1):
            with pytest.raises(DataError, match=r"Cannot decode field 0: it is cut short"):
                decode(data[:size], 16000, seconds)


@pytest.mark.parametrize("length", [0, 0xFFFFFFFF, 0x7FFFFFFF, 0x7FFFF000, 0x80000000])
def test_a_streamed_wav_with_an_unset_length_is_an_ordinary_file(length):
    data, unset = encoded("wav"), struct.pack("<I", length)
    streamed = data[:4] + unset + data[8:40] + unset + data[44:]
    np.testing.assert_array_equal(decode(streamed), decode(data))
    np.testing.assert_array_equal(
        decode(streamed, 8000, 1, "center"), decode(data, 8000, 1, "center")
    )


@pytest.mark.parametrize(
    ("muxer", "codec"),
    [
        ("wav", "pcm_s16le"),
        ("flac", "flac"),
        ("aiff", "pcm_s16be"),
        ("au", "pcm_s16be"),
        ("caf", "pcm_s16le"),
        ("ogg", "flac"),
        ("matroska", "pcm_u8"),
    ],
)
def test_what_ffmpeg_writes_to_a_pipe_is_read(muxer, codec):
    data = sounds.with_ffmpeg(signal(9000), 8000, muxer, codec, file=sounds.Pipe())
    error = 0.01 if codec == "pcm_u8" else 1e-4
    np.testing.assert_allclose(decode(data, mono=False), signal(9000).T, rtol=0, atol=error)


ID3V2 = b"ID3\3\0\0\0\0\x40\0" + bytes(8192)
ID3V1 = b"TAG" + b"caf\xe9".ljust(125)
APE = b"APETAGEX" + struct.pack("<4I8x", 2000, 32, 0, 0)


@pytest.mark.parametrize(
    ("kind", "before", "after"),
    [("mp3", ID3V2, ID3V1), ("bare.mp3", b"", APE + ID3V1), ("mp3", b"", bytes(3000))]
    + [(kind, b"", ID3V1) for kind in ("wav", "flac", "ogg", "m4a", "aac")]
    + [("flac", ID3V2, b""), ("aac", ID3V2, b"")],
    ids=lambda value: value if isinstance(value, str) else len(value),
)
def test_tags_and_padding_around_a_file_change_nothing(kind, before, after):
    for options in ((), (16000, 0.2, "center")):
        tagged = decode(before + encoded(kind) + after, *options)
        np.testing.assert_array_equal(tagged, decode(encoded(kind), *options))


def test_every_stream_of_a_chained_ogg_file_is_read():
    parts = [encoded("opus", frames) for frames in (48000, 96000)]
    assert decode(b"".join(parts)).shape[1] >= 144_000


def test_an_absurd_header_is_refused():
    flac = bytearray(encoded("flac"))
    flac[21] |= 15  # 64 billion samples
    with pytest.raises(DataError, match="the limit is 1,073,741,824"):
        decode(flac)
    with pytest.raises(DataError, match="cut short"):
        decode(flac, 16000, 1)
    caf = bytearray(encoded("caf"))
    caf[44:48] = (10**9).to_bytes(4)
    with pytest.raises(DataError, match="claims 1,000,000,000 channels"):
        decode(caf)
    wav = bytearray(encoded("wav"))
    for rate, message in ((2_000_000_000, "sample rate is 2,000,000,000"), (1, "the limit is")):
        wav[24:28] = struct.pack("<I", rate)
        with pytest.raises(DataError, match=message):
            decode(wav, 16000)


@pytest.mark.parametrize(
    ("data", "message"),
    [(b"", "it is empty"), (b"<html>", "starts with b'<html>'"), (encoded("wav", 0), "no samples")],
)
def test_a_file_without_audio_is_an_error(data, message):
    with pytest.raises(DataError, match=message):
        decode(data, 16000, 1)


@pytest.mark.parametrize("disguise", [b"", b"ID3\3\0\0\0\0\0\0"])
def test_a_playlist_is_not_followed(tmp_path, monkeypatch, disguise):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.aac").write_bytes(encoded("aac"))
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/other.aac"
        playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\n{}\n#EXT-X-ENDLIST\n".format
        for text in (
            "ffconcat version 1.0\nfile other.aac\n",
            playlist("other.aac"),
            playlist(url),
        ):
            (tmp_path / "list.m3u8").write_bytes(disguise + text.encode())
            with pytest.raises(DataError, match=r"list\.m3u8"):
                decode("list.m3u8", root=tmp_path)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize("kind", KINDS)
def test_a_damaged_file_gives_samples_or_a_data_error(kind):
    data, rng = encoded(kind, 72_000), np.random.default_rng(0)
    for _ in range(int(os.environ.get("ASYNCLOADER_DAMAGED_FILES", 20))):
        damaged = np.frombuffer(data, np.uint8).copy()
        places = rng.integers(rng.choice([64, 600, len(data)]), size=rng.integers(1, 6))
        damaged[places * rng.choice([1, 1, -1])] = rng.integers(256, size=len(places))
        with contextlib.suppress(DataError):
            assert decode(damaged, 16000, 0.25, "center").shape == (1, 4000)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sample_rate": 0}, "sample_rate must be at least 1"),
        ({"sample_rate": 16e3}, "sample_rate must be an integer"),
        ({"seconds": 0}, "seconds must make from 1"),
        ({"sample_rate": 16000, "seconds": 160_000}, "seconds must make from 1"),
        ({"crop": "random"}, "needs seconds="),
        ({"seconds": 1, "crop": "middle"}, "crop must be"),
        ({"mono": "no"}, "mono must be"),
    ],
)
def test_a_wrong_option_is_refused(options, message):
    with pytest.raises((OptionError, OptionTypeError), match=message):
        al.transforms.DecodeAudio(**options)
