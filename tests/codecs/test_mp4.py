"""What the boxes of an MP4 file claim is checked for audio and video alike."""

import io
import struct

import av
import numpy as np
import pytest

from asyncloader.errors import DataError
from asyncloader.transforms import DecodeAudio, DecodeVideo
from tests.codecs.video.clips import encode


@pytest.mark.parametrize("decode", [DecodeAudio(), DecodeVideo(2)], ids=["audio", "video"])
@pytest.mark.parametrize("find", [bytearray.index, bytearray.rindex], ids=["frames", "sound"])
def test_an_absurd_count_of_samples_is_refused_before_it_is_indexed(decode, find, monkeypatch):
    data = bytearray(encode(sound=True))
    at = find(data, b"stsz") + 8  # With one size for all samples, no table has to list them.
    data[at : at + 8] = (1).to_bytes(4) + (50_000_000).to_bytes(4)
    monkeypatch.delattr(av, "open")
    with pytest.raises(DataError, match="claims 50,000,000 samples"):
        decode((data,))


def test_quicktime_sound_may_have_more_samples_than_bytes():
    file, count = io.BytesIO(), 64_000
    with av.open(file, "w", "mov") as output:
        stream = output.add_stream("adpcm_ima_qt", 16000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, count), np.int16), "s16p", "mono")
        frame.pts, frame.sample_rate = 0, 16000
        output.mux([*stream.encode(frame), *stream.encode()])
    data = bytearray(file.getvalue())
    # FFmpeg's tables count packets, and Apple's count samples.
    tables = (b"stsz", 8, [1, count]), (b"stts", 12, [count, 1]), (b"stsc", 16, [count])
    for box, offset, values in tables:
        struct.pack_into(f">{len(values)}I", data, data.index(box) + offset, *values)
    assert len(data) < count
    assert DecodeAudio()((data,))[0].shape == (1, count)
