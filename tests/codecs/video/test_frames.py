"""A clip is the same part of a full decode."""

import io
import itertools

import av
import numpy as np
import pytest
from PIL import Image

from asyncloader._codecs.images import geometry
from asyncloader._codecs.video import frames
from asyncloader._codecs.video.decoder import MAX_PIXELS, Decoder

from .clips import COUNT, HEIGHT, WIDTH, decode, decode_all, encode, numbers, remux

UNEVEN = tuple(itertools.accumulate([1, 1, 7, 2, 1, 30, 1, 3] * 5))
LUMA = [0.299, 0.587, 0.114]
EVERYWHERE = ["mp4", "mov", "matroska", "avi", "mpegts"]


def check_every_window(data, shown):
    whole = decode_all(data)
    assert numbers(whole) == list(shown)
    for length, stride in [(1, 1), (7, 4), (len(whole), 1)]:
        decoder = Decoder(length, stride, None, None, "random", MAX_PIXELS)
        starts = len(whole) - (length - 1) * stride
        for start in range(starts):
            clip = decoder.decode(io.BytesIO(data), [(start + 0.5) / starts])
            assert np.array_equal(clip, whole[start::stride][:length]), (start, numbers(clip))
    assert np.array_equal(decode(data, 2, clip="uniform"), whole[[0, -1]])


@pytest.mark.parametrize(
    ("container", "codec"),
    [
        *itertools.product(EVERYWHERE, ["h264", "h264 open GOP", "h264 without B-frames", "mpeg4"]),
        *itertools.product(["mp4", "mov", "matroska", "mpegts"], ["hevc", "mpeg2"]),
        *itertools.product(["mp4", "mpegts"], ["h264 interlaced", "h264 intra refresh"]),
        *itertools.product(["mp4", "matroska", "webm", "avi"], ["vp9"]),
        ("webm", "vp8"),
    ],
)
def test_every_window_equals_a_full_decode(container, codec):
    check_every_window(encode(container, codec), range(COUNT))


@pytest.mark.parametrize("times", [UNEVEN, range(125, 125 + COUNT)], ids=["uneven", "late"])
@pytest.mark.parametrize("container", [*EVERYWHERE, "webm"])
def test_times_do_not_change_which_frames_are_read(container, times):
    codec = "vp9" if container == "webm" else "h264 open GOP"
    check_every_window(encode(container, codec, times), range(COUNT))


@pytest.mark.parametrize("container", EVERYWHERE)
def test_sound_is_passed_over(container):
    check_every_window(encode(container, sound=True), range(COUNT))


@pytest.mark.parametrize(
    ("container", "muxing"),
    [
        ("mp4", {"movflags": "frag_keyframe+empty_moov"}),
        ("matroska", {"live": "1"}),
        ("mpegts", {"mpegts_m2ts_mode": "1"}),
    ],
)
def test_files_that_were_written_as_streams(container, muxing):
    check_every_window(encode(container, **muxing), range(COUNT))


@pytest.mark.parametrize("hidden", [5, 14])
@pytest.mark.parametrize(("container", "codec"), [("mp4", "h264 open GOP"), ("mov", "hevc")])
def test_an_edit_list_hides_frames(container, codec, hidden):
    data = encode(container, codec, range(-hidden, COUNT - hidden))
    check_every_window(data, range(hidden, COUNT))


@pytest.mark.parametrize("codec", ["h264", "h264 open GOP", "hevc"])
def test_a_recording_that_begins_between_keyframes_starts_at_the_next(codec):
    check_every_window(remux(encode("mpegts", codec), "mpegts", lambda p: p[3:]), range(12, COUNT))


def test_recordings_that_were_joined_are_one_video():
    check_every_window(encode("mpegts", times=range(15)) * 2, [*range(15)] * 2)


def test_a_frame_that_is_never_shown_is_not_counted_but_serves_the_others():
    def hide(packets):
        packets[13].update(bytes([bytes(packets[13])[0] & ~0x10]) + bytes(packets[13])[1:])
        return packets

    check_every_window(remux(encode("webm", "vp8"), "webm", hide), [*range(13), *range(14, COUNT)])


@pytest.mark.parametrize("container", ["mp4", "matroska"])
def test_b_frames_that_were_stamped_in_stored_order(container):
    def stamp(packets):
        for number, packet in enumerate(packets):
            packet.pts = packet.dts = number * packet.duration
        return packets

    check_every_window(remux(encode(), container, stamp), range(COUNT))


@pytest.mark.parametrize("codec", ["h264", "h264 open GOP", "hevc", "mpeg4"])
@pytest.mark.parametrize("container", ["mp4", "matroska", "mpegts"])
def test_only_the_packets_that_a_clip_needs_are_decoded(container, codec, monkeypatch):
    sent, original = [], frames.Track._decode

    def record(self, run, *rest):
        sent.extend(run)
        return original(self, run, *rest)

    monkeypatch.setattr(frames.Track, "_decode", record)
    data = encode(container, codec, range(100))
    assert numbers(decode(data, 4, 2)) == [46, 48, 50, 52]
    assert set(sent) <= set(range(33, 56)) and len(sent) == len(set(sent))
    sent.clear()
    assert numbers(decode(data, 3, clip="uniform")) == [0, 50, 99]
    assert len(sent) < 20


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("container", ["mp4", "mov", "matroska"])
def test_frames_are_turned_upright_before_they_are_cropped(container, degrees, mirrored):
    data = encode(container, times=range(3), rotation=(degrees, mirrored))
    upright = np.rot90(decode_all(data), degrees // 90, axes=(2, 3))
    upright = upright[..., ::-1] if mirrored else upright
    assert np.array_equal(decode(data, 3), upright)
    height, width = upright.shape[2:]
    middle = upright[..., width // 2 - 8 : width // 2 + 8]
    assert np.array_equal(decode(data, 3, size=(height, 16), crop="center"), middle)


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_a_random_crop_is_that_of_an_image_and_serves_all_frames(degrees):
    data = encode(times=range(3), rotation=(degrees, False))
    decoder = Decoder(3, 1, (24, 20), "random", "center", MAX_PIXELS)
    for seed in range(4):
        randoms = np.random.default_rng(seed).random(1 + geometry.DRAWS).tolist()
        clip = decoder.decode(io.BytesIO(data), randoms)
        for frame, whole in zip(clip, decode(data, 3), strict=True):
            box = geometry.random_resized(
                (whole.shape[1] / 24) / (whole.shape[2] / 20), randoms[1:]
            )
            grey = Image.fromarray(box.of(np.tensordot(LUMA, whole, 1).astype(np.float32)))
            expected = grey.resize((20, 24), Image.Resampling.BILINEAR)
            assert np.abs(np.tensordot(LUMA, frame, 1) - expected).mean() < 2


def test_a_stream_that_changes_size_is_resized_to_the_first_frame():
    file = io.BytesIO()
    with av.open(file, "w", "mpegts") as output:
        stream = output.add_stream("libx264", 25, width=2 * WIDTH, height=2 * HEIGHT)
        frame = av.VideoFrame.from_ndarray(np.full((8, 8, 3), 255, np.uint8), format="rgb24")
        frame.pts = 100
        output.mux([*stream.encode(frame), *stream.encode()])

    def join(packets):
        with av.open(io.BytesIO(file.getvalue())) as source:
            return [*packets, next(source.demux())]

    clip = decode(remux(encode("mpegts", times=range(3)), "mpegts", join), 4)
    assert clip.shape == (4, 3, HEIGHT, WIDTH) and numbers(clip) == [0, 1, 2, 255]


@pytest.mark.parametrize("pixel_format", ["yuv420p", "yuv444p", "yuv420p10le"])
@pytest.mark.parametrize("color_range", [1, 2], ids=["limited", "full"])
@pytest.mark.parametrize("size", [None, (8, 8)])
def test_colours_follow_the_tags(pixel_format, color_range, size):
    colour, file = np.array([200, 40, 90], np.uint8), io.BytesIO()
    with av.open(file, "w", "mp4") as output:
        stream = output.add_stream("libx264", 25, width=32, height=32, pix_fmt=pixel_format)
        stream.colorspace, stream.color_range = 1, color_range
        frame = av.VideoFrame.from_ndarray(np.tile(colour, (32, 32, 1)), format="rgb24")
        frame = frame.reformat(
            format=pixel_format, dst_colorspace="ITU709", dst_color_range=color_range
        )
        output.mux([*stream.encode(frame), *stream.encode()])
    clip = decode(file.getvalue(), 1, size=size)
    assert np.abs(clip[0] - colour.astype(int)[:, None, None]).max() <= 3
