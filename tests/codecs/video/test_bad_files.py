"""A file that cannot give the right clip is an error."""

import io
import socket
import struct

import av
import numpy as np
import pytest

from asyncloader.errors import DataError

from .clips import COUNT, decode, encode, numbers, remux

FILES = {
    "mp4": lambda: encode(),
    "fragments": lambda: encode(movflags="frag_keyframe+empty_moov"),
    "mov": lambda: encode("mov", "hevc"),
    "mkv": lambda: encode("matroska", "h264 open GOP", sound=True),
    "webm": lambda: encode("webm", "vp9"),
    "avi": lambda: encode("avi", "mpeg4"),
    "ts": lambda: encode("mpegts"),
}


def places(data):
    with av.open(io.BytesIO(data)) as container:
        return [(packet.pos, packet.size) for packet in container.demux(video=0) if packet.size]


def patched(data, at, new):
    return data[:at] + new + data[at + len(new) :]


@pytest.mark.parametrize("name", FILES)
def test_a_cut_is_refused_even_if_the_clip_lies_before_it(name):
    data = FILES[name]()
    for at, size in places(data):
        with pytest.raises(DataError, match=r"cut short|not a whole"):
            decode(data[: at + min(size // 2, 100)], 1)


@pytest.mark.parametrize("container", ["mp4", "matroska", "avi"])
def test_a_cut_between_two_frames_is_refused(container, tmp_path):
    data = encode(container)
    if container == "mp4":  # with its index first, so that the rest would still play
        path, options = str(tmp_path / "a.mp4"), {"movflags": "faststart"}
        with av.open(io.BytesIO(data)) as source, av.open(path, "w", options=options) as output:
            output.add_stream_from_template(source.streams.video[0])
            output.mux([packet for packet in source.demux() if packet.size])
        data = (tmp_path / "a.mp4").read_bytes()
    with pytest.raises(DataError, match="cut short"):
        decode(data[: places(data)[24][0]], 1)


@pytest.mark.parametrize("name", ["mp4", "mov", "mkv", "avi", "ts"])
def test_a_frame_that_was_wiped_is_never_replaced_by_another(name):
    data = FILES[name]()
    for at, size in places(data):
        with pytest.raises(DataError):
            decode(patched(data, at, bytes(size)), COUNT)


def test_a_frame_that_ffmpeg_repairs_is_refused():
    def shorten(packets):
        short = av.Packet(bytes(packets[12])[: packets[12].size // 2])
        short.pts, short.dts, short.time_base = (
            packets[12].pts,
            packets[12].dts,
            packets[0].time_base,
        )
        return [*packets[:12], short, *packets[13:]]

    data = remux(encode("mpegts"), "mpegts", shorten)
    with av.open(io.BytesIO(data)) as container:
        assert len(list(container.decode())) == COUNT
    with pytest.raises(DataError, match="cannot be decoded in full"):
        decode(data, 1)  # frame 19, which only depends on the damaged one


def test_a_lost_cluster_or_packet_does_not_move_the_clip():
    data = encode("matroska")
    with pytest.raises(DataError, match="damaged"):
        decode(patched(data, places(data)[30][0], b"\x85"), 1)  # a track that does not exist
    data = encode("mpegts")
    at = places(data)[30][0]
    with pytest.raises(DataError, match="packets are missing"):
        decode(data[:at] + data[at + 188 :], 1)


@pytest.mark.parametrize("name", FILES)
def test_random_damage_gives_a_data_error_or_a_whole_clip(name):
    data, rng, refused = FILES[name](), np.random.default_rng(0), 0
    for _ in range(100):
        at, length = rng.integers(len(data)), rng.choice([1, 8, 300])
        try:
            clip = decode(patched(data, at, rng.bytes(length)), 8, 2, (8, 8))
            assert clip.shape == (8, 3, 8, 8)
        except DataError:
            refused += 1
    assert refused > 15


@pytest.mark.parametrize(
    ("data", "reason"),
    [(b"", "it is empty"), (b"<html>Not found</html>", "not a whole MP4.*<html>")],
)
def test_what_is_no_video_is_refused(data, reason):
    with pytest.raises(DataError, match=reason):
        decode(data, 1)


def test_too_few_frames_are_never_repeated():
    assert numbers(decode(encode(), 14, 3)) == list(range(0, COUNT, 3))
    with pytest.raises(DataError, match="it has 40 frames, and frames=21 with stride=2 needs 41"):
        decode(encode(), 21, 2)
    with pytest.raises(DataError, match="it has 40 frames"):
        decode(encode(), 41, clip="uniform")


def test_an_absurd_size_is_refused():
    data = encode()
    at = data.rindex(b"avc1") + 28
    with pytest.raises(DataError, match="16000 by 15000 pixels, and max_pixels is 40,000,000"):
        decode(patched(data, at, struct.pack(">2H", 15000, 16000)), 1)
    with pytest.raises(DataError, match="48 by 64 pixels"):  # though its header claims 8 by 8
        decode(patched(data, at, struct.pack(">2H", 8, 8)), 1, max_pixels=64)
    assert decode(data, 1, max_pixels=48 * 64).shape == (1, 3, 48, 64)


def test_the_decoder_allocates_no_frame_of_a_size_that_only_the_stream_claims():
    data = encode("webm", "vp8")
    huge = patched(data, data.index(b"\x9d\x01\x2a") + 3, struct.pack("<2H", 12000, 12000))
    with pytest.raises(DataError, match="FFmpeg: Invalid argument"):
        decode(huge, COUNT)


def test_playlists_open_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.ts").write_bytes(encode("mpegts"))
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        for target in ("a.ts", f"http://127.0.0.1:{server.getsockname()[1]}/a.ts"):
            for text in (
                f"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{target}\n#EXT-X-ENDLIST\n",
                f"ffconcat version 1.0\nfile {target}\n",
            ):
                with pytest.raises(DataError, match="not a whole MP4"):
                    decode(text.encode(), 1)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_reference_to_another_file_is_not_followed(tmp_path):
    whole = encode("mov")
    (tmp_path / "a.mov").write_bytes(whole)
    path = b"/a.mov"
    alias = bytes(134) + struct.pack(">2H16x2H", 1, 1, 2, len(path)) + path + b"\xff\xff\0\0"
    at = whole.rindex(b"url ")
    data = bytearray(whole[:at] + b"alis" + alias + whole[at + 8 :])
    for name in (b"moov", b"trak", b"mdia", b"minf", b"dinf", b"dref", b"alis"):
        at = data.rindex(name) - 4
        data[at : at + 4] = (int.from_bytes(data[at : at + 4]) + len(alias) - 4).to_bytes(4)
    for at, size in places(whole):
        data[at : at + size] = bytes(size)
    (tmp_path / "b.mov").write_bytes(data)
    with av.open(tmp_path / "b.mov", container_options={"enable_drefs": "1"}) as following:
        assert len(list(following.decode())) == COUNT
    with pytest.raises(DataError):
        decode(bytes(data), 1)
