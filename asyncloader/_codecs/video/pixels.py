"""A decoded frame to upright RGB planes."""

from typing import Any

import av
import numpy as np

from asyncloader._codecs.images import geometry
from asyncloader._util.dtypes import Array


def orientation_of(frame: Any) -> int:
    """The EXIF orientation that is nearest to the frame's display matrix."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return 1
    a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()
    if abs(b) > abs(a):
        return (5 if c > 0 else 6) if b > 0 else (8 if c > 0 else 7)
    return (1 if d >= 0 else 4) if a >= 0 else (2 if d >= 0 else 3)


class Converter:
    """Crops, resizes and converts frames in one pass, and turns them when they are smallest."""

    def __init__(self, box: geometry.Box, size: tuple[int, int], orientation: int) -> None:
        self._box, self._orientation = box, orientation
        self._size = size[::-1] if geometry.is_sideways(orientation) else size
        self._graphs: dict[tuple[int, int, str], Any] = {}  # a stream may change its size

    def write(self, frame: Any, out: Array) -> None:
        """Fill `out`, which has the shape (3, H, W)."""
        key = frame.height, frame.width, frame.format.name
        if key not in self._graphs:
            self._graphs[key] = self._graph(*key)
        self._graphs[key].vpush(frame)
        height, width = self._size
        for channel, plane in zip((1, 2, 0), self._graphs[key].vpull().planes, strict=True):
            rows = np.frombuffer(plane, np.uint8).reshape(height, -1)
            out[channel] = geometry.upright(rows[:, :width], self._orientation)

    def _graph(self, height: int, width: int, pixel_format: str) -> Any:
        # Cropping views of each pixel's row and column tells where the box lies in stored pixels.
        rows, columns = (
            geometry.as_stored(
                self._box.of(geometry.upright(grid, self._orientation)), self._orientation
            )
            for grid in np.broadcast_arrays(*np.ogrid[:height, :width])
        )
        graph = av.filter.Graph()
        graph.threads = 1
        source = f"video_size={width}x{height}:pix_fmt={pixel_format}:time_base=1"
        crop = f"{rows.shape[1]}:{rows.shape[0]}:{columns[0, 0]}:{rows[0, 0]}:exact=1"
        # Resizing blends the two fields of an interlaced frame. Otherwise each keeps its colours.
        fields = -1 if rows.shape == self._size else 0
        return graph.link_nodes(
            graph.add("buffer", source),
            graph.add("crop", crop),
            graph.add("scale", f"{self._size[1]}:{self._size[0]}:flags=bilinear:interl={fields}"),
            graph.add("format", "gbrp"),
            graph.add("buffersink"),
        )
