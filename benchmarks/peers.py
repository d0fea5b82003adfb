"""Other loaders, each in two forms that any workload can use.

`*_samples(dataset, ...)` reads and collates sample by sample, as people usually write it.
`*_batches(load, size, ...)` hands arrays of indices to one function that loads a whole batch.
Every loader reshuffles for each epoch. Libraries are imported only when asked for.
"""

import importlib
import itertools
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np

MODULES = {
    "torch": "torch.utils.data",
    "torchdata": "torchdata.nodes",
    "spdl": "spdl.pipeline",
    "grain": "grain",
    "trl": "trl.data_utils",
    "webdataset": "webdataset",
    "datasets": "datasets",
    "batched": "batched.aio",
}


class Epochs:
    """Makes a loader of a function that returns the iterator of one epoch."""

    def __init__(self, epoch, close=lambda: None):
        self.epoch = epoch
        self.close = close

    def __iter__(self):
        return iter(self.epoch())


class IndexBatches:
    """Arrays of indices, in a new order on each pass."""

    def __init__(self, size, batch_size):
        self.size = size
        self.batch_size = batch_size
        self.rng = np.random.default_rng(0)

    def __iter__(self):
        order = self.rng.permutation(self.size)
        for start in range(0, self.size, self.batch_size):
            yield order[start : start + self.batch_size]


class _Lookup:
    def __init__(self, load):
        self.load = load

    def __getitem__(self, indices):
        return self.load(indices)


def stack(samples):
    """Collate arrays, or pairs of an array and a label, as fast as NumPy allows."""
    if isinstance(samples[0], tuple):
        arrays, labels = zip(*samples, strict=True)
        return np.array(arrays), np.array(labels)
    return np.array(samples)


def thread_pool(read, size, batch_size, threads):
    """A bare loader, in which each thread calls `read(index)` for a whole batch."""
    batches, pool = IndexBatches(size, batch_size), ThreadPoolExecutor(threads)
    return Epochs(
        lambda: pool.map(lambda indices: stack(list(map(read, indices))), batches), pool.shutdown
    )


def _indices(size):
    rng = np.random.default_rng(0)
    return Epochs(lambda: rng.permutation(size).tolist())


def _torch(dataset, workers, module=MODULES["torch"], **options):
    if workers:
        warnings.filterwarnings("ignore", "This DataLoader will create")  # more workers than cores
        # Forking is torch's default on Linux, but this process inherits another start method.
        options |= {"persistent_workers": True, "multiprocessing_context": "fork"}
    return importlib.import_module(module).DataLoader(dataset, num_workers=workers, **options)


def torch_samples(dataset, batch_size, workers=0, module=MODULES["torch"]):
    return _torch(dataset, workers, module, batch_size=batch_size, shuffle=True)


def torch_batches(load, size, batch_size, workers=0, **options):
    sampler = IndexBatches(size, batch_size)
    return _torch(_Lookup(load), workers, batch_size=None, sampler=sampler, **options)


def torchcodec_failure():
    """A sentence for the report if torchcodec cannot decode here, and otherwise nothing."""
    try:
        importlib.import_module("torchcodec.decoders").VideoDecoder(b"probe")
    except Exception as error:
        if "Invalid data" not in str(error):  # which is FFmpeg's own answer to those bytes
            return (
                f"torchcodec was not run, because it cannot load ({type(error).__name__}). "
                "It needs FFmpeg's shared libraries, such as Debian's or conda-forge's `ffmpeg`."
            )
    return ""


def nodes_samples(dataset, batch_size, threads):
    import torchdata.nodes as tn

    node = tn.SamplerWrapper(_indices(len(dataset)))
    node = tn.ParallelMapper(node, dataset.__getitem__, num_workers=threads)
    node = tn.Mapper(tn.Batcher(node, batch_size, drop_last=False), stack)
    return tn.Loader(tn.Prefetcher(node, prefetch_factor=2))


def nodes_batches(load, size, batch_size, threads):
    import torchdata.nodes as tn

    node = tn.SamplerWrapper(IndexBatches(size, batch_size))
    if not threads:
        return tn.Loader(tn.Mapper(node, load))
    return tn.Loader(tn.ParallelMapper(node, load, num_workers=threads, snapshot_frequency=0))


def spdl_samples(dataset, batch_size, concurrency):
    from spdl.pipeline import PipelineBuilder

    indices = _indices(len(dataset))

    def epoch():
        pipeline = (
            PipelineBuilder()
            .add_source(indices)
            .pipe(dataset.__getitem__, concurrency=concurrency)
            .aggregate(batch_size)
            .pipe(stack)
            .add_sink(3)
            .build(num_threads=2)
        )
        with pipeline.auto_stop():
            yield from pipeline

    return Epochs(epoch)


def spdl_batches(load, size, batch_size, concurrency):
    from spdl.pipeline import PipelineBuilder

    batches = IndexBatches(size, batch_size)
    # A continuous pipeline would otherwise start its next epoch in another contestant's turn.
    turns = threading.Semaphore(0)

    def source():
        turns.acquire()
        yield from batches

    pipeline = (
        PipelineBuilder()
        .add_source(Epochs(source), continuous=True)
        .pipe(load, concurrency=concurrency, output_order="input")
        .add_sink(4)
        .build(num_threads=concurrency, max_failures=0, use_thread_output_queue=True)
    )
    pipeline.start()

    def epoch():
        turns.release()
        return pipeline.get_iterator()

    def close():
        pipeline.stop()
        turns.release()

    return Epochs(epoch, close)


def grain_samples(dataset, batch_size, **read_options):
    import grain

    seeds = itertools.count()
    source = grain.MapDataset.source(dataset)
    options = grain.ReadOptions(**read_options)
    return Epochs(lambda: source.shuffle(next(seeds)).to_iter_dataset(options).batch(batch_size))


def grain_batches(load, size, batch_size, threads):
    import grain

    batches = IndexBatches(size, batch_size)
    options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=2 * threads)
    return Epochs(lambda: grain.MapDataset.source(list(batches)).map(load).to_iter_dataset(options))
