"""`Pack`, which turns documents into rows of one length."""

import dataclasses
import inspect
import zlib
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from asyncloader._util.dtypes import Array
from asyncloader._util.progress import Progress
from asyncloader.collate._stacking import build
from asyncloader.datasets._dataset import CheckedDataset
from asyncloader.datasets._pack.indexed import packed
from asyncloader.datasets._pack.lengths import lengths_of
from asyncloader.datasets._pack.rows import Packing
from asyncloader.datasets._pack.stream import PackedStream
from asyncloader.datasets._readers import Readers, mixture_of, readers_of
from asyncloader.datasets._streams.base import partitioned
from asyncloader.errors import OptionError

_AT_ONCE = 1 << 16  # lengths that are widened for the checksum


class Pack(CheckedDataset):
    """Rows of `seq_len` tokens that hold every token of `documents` once.

    A `Pack` of an indexed dataset is indexed, and a `Pack` of a stream is a stream. A row is a dict
    of `input_ids`, `labels`, `position_ids` and `use_cache`. Pass a batch of them to a transformers
    model as `model(**batch)`, and the documents do not attend to each other.

    Args:
        documents: An indexed dataset or a `JSONLStream`. A document is a list, array or tensor of
            ids, or a mapping with `input_ids` and perhaps `labels`.
        seq_len: The number of tokens in a row.
        strategy: `"split"` joins the documents and cuts wherever a row ends. `"best_fit"` puts
            each, longest first, in the row where it fits most tightly. It cuts only documents that
            are longer than a row, and leaves a little padding.
        window: How many documents `"best_fit"` packs at a time. More fill the rows better.
        lengths: The number of ids in each indexed document. The default is `documents.lengths`.
            Without either, the constructor reads every document, unless the dataset is async, which
            is an error.
        eos_id: A token to append to each document that is not empty.
        pad_id: The token that fills a short row. Its label is -100.
        length: For a stream, the number of rows in an epoch. The stream then repeats for ever.
    """

    def __init__(
        self,
        documents: Any,
        seq_len: int,
        *,
        strategy: Literal["split", "best_fit"] = "split",
        window: int = 1000,
        lengths: Any = None,
        eos_id: int | None = None,
        pad_id: int = 0,
        length: int | None = None,
    ) -> None:
        self._options = Packing.checked(seq_len, strategy, window, eos_id, pad_id)
        if mixture_of(documents):
            raise OptionError(
                "Pack cannot be applied to a Mix of indexed datasets, whose samples change from "
                "epoch to epoch. Pack each dataset and mix the Packs, whose weights count tokens."
            )
        readers = readers_of(documents, plain=True)
        if length is not None:
            raise OptionError(
                "length is for streams, and a Pack of indexed documents knows its own. For an "
                f"epoch of another length, pass al.datasets.Mix([rows], [1], length={length})."
            )
        self._documents = documents
        self._lengths = lengths_of(documents, readers, lengths)
        with Progress("Packing", len(self._lengths)) as progress:
            self._layout = self._options.layout(self._lengths, progress)
        self._al_length = self._layout.length
        self._identity = self._options.identity() | {"lengths": _checksum(self._lengths)}

    def __new__(cls, documents: Any = None, *arguments: Any, **options: Any) -> Any:
        if cls is not Pack or (stream := partitioned(documents)) is None:
            return super().__new__(cls)
        bound = inspect.signature(cls).bind(documents, *arguments, **options)
        bound.apply_defaults()
        given = bound.arguments
        if given["lengths"] is not None:
            raise OptionError("lengths is for indexed documents. A stream's are found on the way.")
        names = (field.name for field in dataclasses.fields(Packing))
        return PackedStream(stream, Packing.checked(*map(given.get, names)), given["length"])

    __new__.__wrapped__ = __init__  # type: ignore[attr-defined]  # It gives the signature.

    def _al_readers(self, plain: bool) -> Readers:
        base = readers_of(self._documents, plain=True)
        readers = packed(base, self._options, self._layout, self._lengths)
        return dataclasses.replace(readers, packings=(self._identity,), filters=base.filters)

    def _al_batch_reader(self) -> Callable[[Array], Any] | None:
        if (read := self._al_reading.get_columns) is None:
            return None
        return lambda rows: build(read(rows, len(rows))[0], lambda f: np.empty(f.shape, f.dtype))

    def _al_details(self) -> list[str]:
        options = self._options
        return [f"{options.seq_len} tokens", options.strategy, f"of {len(self._lengths)} documents"]


def _checksum(lengths: Array) -> str:
    crc = 0
    for first in range(0, len(lengths), _AT_ONCE):
        crc = zlib.crc32(lengths[first : first + _AT_ONCE].astype("<u4").data, crc)
    return f"{crc:08x}"
