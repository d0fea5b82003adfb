"""Audio files for the tests."""

import functools
import io

import av
import numpy as np
import soundfile

SNDFILE = {
    "wav": ("WAV", "PCM_16"),
    "float.wav": ("WAVEX", "FLOAT"),
    "adpcm.wav": ("WAV", "IMA_ADPCM"),
    "rf64": ("RF64", "PCM_24"),
    "w64": ("W64", "PCM_16"),
    "flac": ("FLAC", "PCM_16"),
    "aiff": ("AIFF", "PCM_16"),
    "au": ("AU", "ULAW"),
    "caf": ("CAF", "PCM_16"),
    "sph": ("NIST", "PCM_16"),
    "ogg": ("OGG", "VORBIS"),
    "opus": ("OGG", "OPUS"),
    "mp3": ("MP3", "MPEG_LAYER_III"),
}
# The muxer, the codec, and the muxer's options.
FFMPEG = {
    "ffmpeg.mp3": ("mp3", "libmp3lame", {}),
    "bare.mp3": ("mp3", "libmp3lame", {"write_xing": "0"}),
    "m4a": ("ipod", "aac", {}),
    "fragments.m4a": ("mp4", "aac", {"movflags": "empty_moov", "frag_duration": "500000"}),
    "alac.m4a": ("ipod", "alac", {}),
    "aac": ("adts", "aac", {}),
    "webm": ("webm", "libopus", {}),
    "live.webm": ("webm", "libopus", {"live": "1"}),
    "vorbis.webm": ("webm", "vorbis", {}),
    "ffmpeg.opus": ("ogg", "libopus", {}),
}
KINDS = [*SNDFILE, *FFMPEG]


def signal(frames, channels=2):
    """A rising tone in noise, so that no two parts are alike."""
    time = np.arange(frames)[:, None] / 48000
    tone = np.sin(2 * np.pi * (200 * (1 + np.arange(channels)) + 300 * time) * time)
    return (0.4 * tone + np.random.default_rng(0).normal(0, 0.05, tone.shape)).astype("f4")


class Pipe(io.BytesIO):
    def seekable(self):
        return False


def with_ffmpeg(samples, rate, muxer, codec, options=None, file=None, **tuning):
    file = io.BytesIO() if file is None else file
    layout = ("mono", "stereo")[samples.shape[1] - 1]
    with av.open(file, "w", muxer, container_options=options) as container:
        # AAC's noise substitution is random, so no two decodes of it would be equal.
        tuning |= {"aac_pns": "0", "aac_coder": "fast"} if codec == "aac" else {"strict": "-2"}
        stream = container.add_stream(codec, rate, tuning, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples.T), "fltp", layout)
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode()])
    return file.getvalue()


@functools.cache
def encoded(kind, frames=144_123, rate=48000, channels=2):
    if kind in FFMPEG:
        return with_ffmpeg(signal(frames, channels), rate, *FFMPEG[kind])
    container, subtype = SNDFILE[kind]
    soundfile.write(file := io.BytesIO(), signal(frames, channels), rate, subtype, format=container)
    return file.getvalue()


def reference(kind, data):
    """The library's own full decode, as `(channels, samples)`."""
    if kind in SNDFILE and kind not in ("mp3", "opus"):
        return soundfile.read(io.BytesIO(data), dtype="float32", always_2d=True)[0].T
    with av.open(io.BytesIO(data)) as container:
        to_float = av.AudioResampler("fltp")
        frames = [out for each in container.decode(audio=0) for out in to_float.resample(each)]
        return np.concatenate([frame.to_ndarray() for frame in frames], axis=1)
