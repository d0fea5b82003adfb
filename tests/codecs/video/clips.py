"""Videos whose frames show their own numbers, and the full decode to compare with."""

import functools
import io
from fractions import Fraction

import av
import numpy as np

import asyncloader as al

COUNT, HEIGHT, WIDTH = 40, 48, 64
_GOP = "keyint=12:min-keyint=12:scenecut=0:b-adapt=0:bframes="
_X264 = "no-asm=1:" + _GOP  # Its assembly encodes such small frames differently each time.
CODECS = {
    "h264": ("libx264", {"x264-params": _X264 + "3"}),
    "h264 without B-frames": ("libx264", {"x264-params": _X264 + "0"}),
    "h264 open GOP": ("libx264", {"x264-params": _X264 + "3:open-gop=1"}),
    "h264 interlaced": ("libx264", {"x264-params": _X264 + "3:tff=1"}),
    "h264 intra refresh": ("libx264", {"x264-params": _X264 + "0:intra-refresh=1"}),
    "hevc": ("libx265", {"x265-params": _GOP + "3:log-level=none:pools=none"}),
    "vp8": ("libvpx", {"g": "12"}),
    "vp9": ("libvpx-vp9", {"g": "12", "cpu-used": "8"}),
    "mpeg4": ("mpeg4", {"g": "12", "bf": "2"}),
    "mpeg2": ("mpeg2video", {"g": "12", "bf": "2"}),
}
_TEXTURE = np.random.default_rng(0).integers(0, 256, (HEIGHT // 8, WIDTH // 4, 3), np.uint8)


def picture(number):
    """Eight bars with the number's bits, above colours that move."""
    bars = np.repeat(np.unpackbits(np.uint8(number)) * 255, WIDTH // 8)
    pixels = np.empty((HEIGHT, WIDTH, 3), np.uint8)
    pixels[: HEIGHT // 2] = bars[:, None]
    pixels[HEIGHT // 2 :] = np.roll(_TEXTURE.repeat(4, 0).repeat(4, 1), number, axis=1)
    return pixels


def numbers(clip):
    """What the frames of a (T, 3, H, W) clip show."""
    step = clip.shape[3] // 8
    return np.packbits(clip[:, 1, 2, step // 2 :: step] > 127, axis=1)[:, 0].tolist()


@functools.cache
def encode(container="mp4", codec="h264", times=range(COUNT), rotation=None, sound=False, **muxing):
    """`times` are in 25ths of a second, and `rotation` is the degrees and whether to mirror."""
    file = io.BytesIO()
    with av.open(file, "w", container, container_options=muxing) as output:
        name, options = CODECS[codec]
        stream = output.add_stream(name, 25, options, width=WIDTH, height=HEIGHT)
        audio = output.add_stream("mp2" if container == "avi" else "aac", 16000) if sound else None
        if rotation:
            stream.set_display_rotation(rotation[0], hflip=rotation[1])
        for number, time in enumerate(times):
            frame = av.VideoFrame.from_ndarray(picture(number), format="rgb24")
            frame.pts, frame.time_base = time, Fraction(1, 25)
            output.mux(stream.encode(frame))
            if audio:
                chunk = av.AudioFrame.from_ndarray(np.zeros((1, 640), np.int16), layout="mono")
                chunk.pts, chunk.sample_rate = 640 * number, 16000
                output.mux(audio.encode(chunk))
        for each in output.streams:
            output.mux(each.encode())
    return file.getvalue()


def remux(data, container, change):
    """The same packets in a new file, after `change(list of packets)`."""
    file = io.BytesIO()
    with av.open(io.BytesIO(data)) as source, av.open(file, "w", container) as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        for packet in change([packet for packet in source.demux(video=0) if packet.size]):
            packet.stream = stream
            output.mux(packet)
    return file.getvalue()


def decode(data, *arguments, **options):
    return al.transforms.DecodeVideo(*arguments, **options)((data,))[0]


def decode_all(data):
    with av.open(io.BytesIO(data)) as container:
        frames = [f.to_ndarray(format="gbrp", threads=1) for f in container.decode(video=0)]
    return np.array(frames).transpose(0, 3, 1, 2)
