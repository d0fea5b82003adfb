"""Decoding a chunk on the calling thread, in place of zarr's event loop and its pool of threads."""

import bz2
import functools
import lzma
import math
import struct
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from asyncloader._util.dtypes import Array
from asyncloader.datasets._formats.zarr.stores import MAX_BYTES

Step = Callable[[Any], Any]

# These codecs of version 3 store what numcodecs' codecs of the same names do.
_NUMCODECS = ("blosc", "crc32c", "gzip", "vlen-bytes", "vlen-utf8", "zstd")
_SLACK = 256  # Filters and inner shards may add this many bytes to each value of a chunk.
# These formats do not state their decoded size, and numcodecs sets no limit on it.
_DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {
    "gzip": lambda _: zlib.decompressobj(16 + zlib.MAX_WBITS),
    "zlib": lambda _: zlib.decompressobj(),
    "bz2": lambda _: bz2.BZ2Decompressor(),
    "lzma": lambda codec: lzma.LZMADecompressor(codec.format, filters=codec.filters),
}


def names_pickle(config: Any) -> bool:
    """Whether the JSON of an array's codecs names pickle at any depth."""
    if isinstance(config, dict):
        names = [str(config.get(key)).rpartition(".")[2] for key in ("id", "name")]
        return "pickle" in names or names_pickle(list(config.values()))
    return isinstance(config, list) and any(map(names_pickle, config))


def decode(steps: Sequence[Step], data: Any) -> Array:
    for step in steps:
        data = step(data)
    return np.asarray(data)


def version2(metadata: Any, spec: Any) -> list[Step]:
    """The steps from the stored bytes to the array that zarr's `ArraySpec` describes."""
    from numcodecs.compat import ensure_ndarray

    dtype = spec.dtype.to_native_dtype()

    def shaped(data: Any) -> Any:
        flat = ensure_ndarray(data).reshape(-1, order="A")
        if flat.dtype.hasobject or dtype.hasobject:
            if not flat.dtype.hasobject:
                raise ValueError("no codec turns its bytes into objects")
            return flat.astype(dtype).reshape(spec.shape, order=metadata.order)
        return flat.view(dtype).reshape(spec.shape, order=metadata.order)

    codecs = [metadata.compressor, *reversed(metadata.filters or ())]
    return [*(_checked(codec, spec) for codec in codecs if codec), shaped]


def version3(codecs: Sequence[Any], spec: Any) -> list[Step]:
    steps = []
    for codec in codecs:
        steps.append(_step(codec, spec))
        spec = codec.resolve_metadata(spec)
    return steps[::-1]


def _step(codec: Any, spec: Any) -> Step:
    import numcodecs
    from zarr.abc.codec import BytesBytesCodec

    name, dtype = codec.to_dict()["name"], spec.dtype.to_native_dtype()
    if name == "bytes":
        if hasattr(spec.dtype, "endianness"):
            dtype = dtype.newbyteorder(codec.endian.value if codec.endian else "=")
        return lambda data: np.frombuffer(data, dtype).reshape(spec.shape)
    if name == "transpose":
        return functools.partial(np.transpose, axes=np.argsort(codec.order))
    if name in _NUMCODECS or hasattr(codec, "codec_config"):
        config = {"id": name, "location": "end"} if name == "crc32c" else {"id": name}
        step = _checked(numcodecs.get_codec(getattr(codec, "codec_config", config)), spec)
        if isinstance(codec, BytesBytesCodec):
            return step
        return lambda data: step(data).reshape(spec.shape)
    return functools.partial(_through_zarr, codec, spec)


def _through_zarr(codec: Any, spec: Any, data: Any) -> Any:
    """Any other codec runs on zarr's own loop, which zarr starts anew after a fork."""
    from zarr.abc.codec import ArrayArrayCodec
    from zarr.core.sync import sync

    if isinstance(codec, ArrayArrayCodec):
        given = spec.prototype.nd_buffer.from_numpy_array(data)
    else:
        given = spec.prototype.buffer.from_bytes(bytes(data))
    (decoded,) = sync(codec.decode([(given, spec)]))
    return decoded.as_numpy_array()


def _checked(codec: Any, spec: Any) -> Step:
    """A codec's `decode`, after a check of the sizes that numcodecs would take on trust."""
    name, items = getattr(codec, "codec_id", None) or "", math.prod(spec.shape)
    dtype = spec.dtype.to_native_dtype()
    most = MAX_BYTES if dtype.hasobject else items * (dtype.itemsize + _SLACK) + (1 << 20)

    def checked(data: Any) -> Any:
        if name in _DECOMPRESSORS:
            return _decompressed(codec, data, most)
        if name.startswith("vlen-") and (claimed := struct.unpack_from("<I", data)[0]) != items:
            raise ValueError(f"it claims {claimed} values in place of {items}")
        if name == "blosc":  # It would read past the end of a chunk that is cut short.
            (claimed,), size = struct.unpack_from("<I", data, 12), memoryview(data).nbytes
            if not 16 <= claimed <= size:
                raise ValueError(f"it has {size} bytes, but its Blosc header says {claimed}")
        if (claimed := _decoded_size(name, data)) > most:
            raise ValueError(f"it claims to hold {claimed} bytes, in {items} values")
        return codec.decode(data)

    return checked


def _decompressed(codec: Any, data: Any, most: int) -> bytes:
    """Decode each member of the data in turn, and stop once there are more than `most` bytes."""
    content = b""
    while len(data):
        member = _DECOMPRESSORS[codec.codec_id](codec)
        content += member.decompress(data, most + 1 - len(content))
        if len(content) > most:
            raise ValueError(f"it decompresses to more than {most} bytes")
        if not member.eof:
            raise ValueError(f"its {codec.codec_id} data is cut short")
        data = member.unused_data.lstrip(b"\0")
    return content


def _decoded_size(name: str, data: Any) -> int:
    """What a compressor's header says that it holds, or 0 if that is unknown or little."""
    form = {"blosc": "<4xI", "lz4": "<I"}.get(name)
    if name == "zstd":  # The flags give the widths of the fields (RFC 8878, section 3.1.1.1).
        magic, flags = struct.unpack_from("<IB", data)
        if magic == 0xFD2FB528 and flags & 128:
            start = 5 + (not flags & 32) + (0, 1, 2, 4)[flags & 3]
            form = f"<{start}x{'Q' if flags & 64 else 'I'}"
    return struct.unpack_from(form, data)[0] if form else 0
