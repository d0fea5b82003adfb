"""Packing a Megatron corpus into shuffled rows, with labels, positions and document offsets.

Packers make different rows, so a sample here is a document. Only a document's first id is at least
`FIRST`, and the consumer gets those ids from the places where a batch says that a segment starts.
"""

import struct

import numpy as np

import asyncloader as al

from .. import peers
from ..harness.case import BOUND, OURS, Case, Contestant, faster
from ..harness.consumer import WrongOutput

BATCH = 32
SEQ_LEN = 2048
DOCUMENTS = 50_000
FIRST = 32_768
FULL = 0.99


class Corpus:
    """Log-normal documents of about 667 tokens. No id is 0, which is the padding."""

    def __init__(self, folder, count):
        self.prefix = folder / f"packing-{count}"
        self.lengths = np.random.default_rng(0).lognormal(6, 1, count).astype("<i4") + 1
        self.bounds = np.append(0, self.lengths.cumsum()).astype("<i8")
        if not self.prefix.with_suffix(".idx").exists():
            folder.mkdir(parents=True, exist_ok=True)
            self._write(count)
        self.ids = np.asarray(np.memmap(self.prefix.with_suffix(".bin"), "<u2", "r"))
        parts = np.array_split(self.ids, 256)
        self.counts = sum(np.bincount(part, minlength=2 * FIRST) for part in parts)

    def _write(self, count):
        ids = np.random.default_rng(1).integers(1, FIRST, self.bounds[-1], np.uint16)
        ids[self.bounds[:-1]] += FIRST
        ids.astype("<u2").tofile(self.prefix.with_suffix(".bin"))
        header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, count, count + 1)
        arrays = self.lengths, self.bounds[:-1] * 2, np.arange(count + 1, dtype="<i8")
        self.prefix.with_suffix(".idx").write_bytes(header + b"".join(map(bytes, arrays)))


class FirstIds:
    """Runs `epoch()`, which packs afresh. The first epoch, which is not timed, is checked whole."""

    def __init__(self, corpus, epoch, full=FULL):
        self.corpus, self.epoch, self.full, self.checked = corpus, epoch, full, False

    def __iter__(self):
        batches, self.checked = self.epoch() if self.checked else self._checking(), True
        for batch in batches:
            starts = batch["input_ids"].take(batch["cu_seq_lens_q"][:-1])
            if len(firsts := starts[starts >= FIRST]):
                yield firsts

    def _checking(self):
        counts = np.zeros(2 * FIRST, np.int64)
        for batch in self.epoch():
            ids, offsets = batch["input_ids"].ravel(), batch["cu_seq_lens_q"]
            positions = np.arange(len(ids)) - offsets[:-1].repeat(np.diff(offsets))
            labels = np.where((positions == 0) | (ids == 0), -100, ids)
            for key, right in (("input_ids", ids), ("labels", labels), ("position_ids", positions)):
                found = batch[key]
                if found.dtype != np.int64 or not np.array_equal(found, right.reshape(-1, SEQ_LEN)):
                    raise WrongOutput(f"{key} is wrong")
            counts += np.bincount(ids, minlength=len(counts))
            yield batch
        fill = 1 - counts[0] / counts.sum()
        if (counts != self.corpus.counts)[1:].any():
            raise WrongOutput("tokens were lost or repeated")
        if len(self.corpus.lengths) >= DOCUMENTS // 20 and fill < self.full:
            raise WrongOutput(f"the rows are only {fill:.1%} full")


def batch_of(ids, offsets, padded=True):
    """The batch of int64 rows whose segments start at these offsets."""
    labels = np.where(ids == 0, -100, ids) if padded else ids.copy()
    labels.ravel()[offsets[:-1]] = -100
    positions = np.arange(ids.size)
    positions -= offsets[:-1].repeat(np.diff(offsets))
    return {
        "input_ids": ids,
        "labels": labels,
        "position_ids": positions.reshape(ids.shape),
        "cu_seq_lens_q": offsets.astype(np.int32),
    }


def collate(rows):
    """The batch of rows that each have their ids, and the lengths of their documents."""
    ids, sizes = np.zeros((len(rows), SEQ_LEN), np.int64), [0]
    for out, (tokens, lengths) in zip(ids, rows, strict=True):
        out[: len(tokens)] = tokens
        sizes += [*lengths, SEQ_LEN - len(tokens)]
    return batch_of(ids, np.unique(np.cumsum(sizes)))


def ours(strategy):
    def open_(corpus):
        def epoch():
            rows = al.datasets.Pack(documents, SEQ_LEN, strategy=strategy)
            with al.DataLoader(rows, BATCH, shuffle=True) as loader:
                yield from loader

        documents = al.datasets.MegatronDataset(corpus.prefix)
        return FirstIds(corpus, epoch)

    return open_


def bare(corpus):
    def epoch():
        bounds, whole = np.append(0, corpus.lengths.cumsum()), len(corpus.ids) // SEQ_LEN
        stored = corpus.ids[: whole * SEQ_LEN].reshape(whole, SEQ_LEN)
        for rows in peers.IndexBatches(whole, BATCH):
            begins = rows * SEQ_LEN
            lows, highs = bounds.searchsorted(begins), bounds.searchsorted(begins + SEQ_LEN)
            counts, origins = highs - lows, np.arange(len(rows) + 1) * SEQ_LEN
            inside = np.arange(counts.sum()) + (highs - counts.cumsum()).repeat(counts)
            starts = bounds[inside] + (origins[:-1] - begins).repeat(counts)
            yield batch_of(stored[rows].astype(np.int64), np.union1d(starts, origins), False)
        if len(rest := corpus.ids[whole * SEQ_LEN :]):
            ends = bounds[bounds > whole * SEQ_LEN]
            yield collate([(rest, np.diff(ends, prepend=whole * SEQ_LEN))])

    return FirstIds(corpus, epoch)


def with_trl(corpus):
    import datasets
    import pyarrow as pa
    from trl.data_utils import pack_dataset

    datasets.disable_progress_bars()
    column = pa.ListArray.from_arrays(corpus.bounds.astype(np.int32), corpus.ids)
    documents = datasets.Dataset(pa.table({"input_ids": column}), fingerprint="corpus")

    def epoch():
        table = pack_dataset(documents, SEQ_LEN, "bfd_split").data.table.combine_chunks()
        ids, lengths = table["input_ids"].chunk(0), table["seq_lengths"].to_pylist()
        values, bounds = ids.values.to_numpy(), ids.offsets.to_pylist()
        for rows in peers.IndexBatches(len(lengths), BATCH):
            yield collate([(values[bounds[r] : bounds[r + 1]], lengths[r]) for r in rows.tolist()])

    return FirstIds(corpus, epoch)


def with_grain(strategy):
    def open_(corpus):
        import grain

        documents = np.split(corpus.ids, corpus.bounds[1:-1])
        if strategy == "best_fit":  # Its packer refuses a document that is longer than a row.
            documents = [d[i : i + SEQ_LEN] for d in documents for i in range(0, len(d), SEQ_LEN)]
        source = grain.MapDataset.source(documents).shuffle(0).map(lambda ids: {"ids": ids})
        source = source.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
        options = {"length_struct": {"ids": SEQ_LEN}}
        if strategy == "best_fit":
            rows = grain.experimental.FirstFitPackIterDataset(
                source, num_packing_bins=128, **options
            )
        else:
            rows = grain.experimental.ConcatThenSplitIterDataset(source, **options)

        def epoch():
            for batch in rows.batch(BATCH):
                segments = batch["ids_segment_ids"]
                starts = np.flatnonzero(np.diff(segments, prepend=-1))
                yield batch_of(batch["ids"].astype(np.int64), np.append(starts, segments.size))

        return FirstIds(corpus, epoch, full=0)

    return open_


def reference(corpus):
    yield corpus.ids[corpus.bounds[:-1]].astype(np.int64)


def cases(settings):
    size = settings.size(DOCUMENTS)

    def case(strategy, rival, target):
        return Case(
            f"packing, {strategy}",
            f"{size:,} documents of about 667 uint16 ids in a cached Megatron pair, packed in each "
            f"epoch into shuffled rows of {SEQ_LEN}, batch {BATCH}. A sample is a document.",
            size,
            lambda count: Corpus(settings.cache, count),
            reference,
            [
                rival,
                Contestant(OURS, ours(strategy)),
                Contestant("grain", with_grain(strategy), samples=size // 5),
            ],
            [target],
        )

    return [
        case(
            "split", Contestant(BOUND, bare), faster("at least 1.5 times the bound", 1.5, [BOUND])
        ),
        case("best_fit", Contestant("trl", with_trl), faster("at least 3 times TRL", 3, ["trl"])),
    ]
