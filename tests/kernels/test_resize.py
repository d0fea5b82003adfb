import numpy as np
import pytest

from asyncloader._codecs.images import resample
from asyncloader._codecs.images.geometry import Box
from asyncloader._kernels import gather

pytest.importorskip("asyncloader._kernels._native")


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize("channels", [(), (3,), (4,)])
def test_resizing_gives_the_bits_of_pillow(interpolation, channels, monkeypatch):
    rng = np.random.default_rng(0)
    for _ in range(100):
        rows, columns, height, width = rng.choice([1, 2, 3, 17, 40, 131], 4).tolist()
        pixels = rng.choice(np.uint8([0, 255, 90]), (rows, columns, *channels))[::-1]
        sides = rng.choice([1.0, 0.875, rng.uniform(0.1, 1)], 2)
        box = Box(*rng.random(2) * (1 - sides), *sides)
        got = resample.filtered(pixels, height, width, interpolation, box)
        with monkeypatch.context() as patch:
            patch.setattr(gather, "native", None)
            wanted = resample.filtered(pixels, height, width, interpolation, box)
        assert got.shape == (height, width, *channels)
        assert np.array_equal(got, wanted)
