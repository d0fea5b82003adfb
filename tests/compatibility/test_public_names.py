"""Programs are written against these names and parameters. Add to them; never change one."""

import ast
import pkgutil
from pathlib import Path

import pytest

import asyncloader as al
from tests import ROOT
from tools import surface

REMOTE = "storage_options=None, cache=None, cache_bytes=None"
DOWNLOADED = 'root, train=True, *, download=False, mirror=None, layout="CHW"'
# Each error, and the built-in errors that it derives from.
ERRORS = {
    "BatchTimeoutError": (TimeoutError,),
    "CastError": (OverflowError, ValueError),
    "CollateError": (ValueError,),
    "ContractError": (AssertionError,),
    "DataError": (ValueError,),
    "DeviceError": (RuntimeError,),
    "DownloadError": (OSError,),
    "LoaderError": (Exception,),
    "MissingFileError": (FileNotFoundError,),
    "MissingPackageError": (ImportError,),
    "OptionError": (ValueError,),
    "OptionTypeError": (TypeError,),
    "OutOfMemory": (MemoryError,),
    "Overloaded": (RuntimeError,),
    "SampleIndexError": (IndexError,),
    "StateError": (ValueError,),
    "UsageError": (RuntimeError,),
    "WorkerError": (RuntimeError,),
}
PARAMETERS = {
    "al": {
        "Batcher": """model, *, max_batch_size=64, max_delay=0.0, max_queue=1024, collate_fn=None,
            dtype=None, device=None, backend=None, concurrency=1, key=None, cost=None,
            max_cost=None, isolate_errors=True, batch_timeout=None""",
        "DataLoader": """dataset, batch_size=1, *,
            shuffle=False, seed=0, drop_last=False, sampler=None, batch_sampler=None, shard=None,
            transform=None, num_workers=None, executor=None, concurrency=None, on_error=None,
            collate_fn=None, batch_transform=None,
            dtype=None, device=None, backend=None, memory=None, device_memory=None,
            prefetch=None, in_order=True, timeout=None, background=False""",
        "Dataset": "",
        "LoaderError": "",
        "OutOfMemory": "",
        "Overloaded": "",
        "Pipeline": "source, max_in_flight=None",
        "RayExecutor": "num_actors=None, *, retries=3, actor_options=None",
        "Shard": 'rank, world_size, uneven="pad"',
        "Skip": "max_errors=100, replace=False",
        "record_stream": "batch, stream",
        "rng": "",
    },
    "al.datasets": {
        "ArrayDataset": "*arrays, **named",
        "ArrowDataset": f"paths, columns=None, *, split=None, fill_null=None, {REMOTE}",
        "BlockDataset": "block_sizes, fields, *, files=(), nbytes=None",
        "AudioFolder": f"""root, sample_rate=None, seconds=None, crop=None, *, mono=True,
            extensions=None, {REMOTE}""",
        "CIFAR10": DOWNLOADED,
        "CIFAR100": DOWNLOADED,
        "CSVDataset": f"""paths, columns=None, *, types=None, fill_null=None, null_values=(),
            encoding="utf-8", separator=None, quoted=None, skip_lines=0, names=None, decimal=None,
            date_format=None, {REMOTE}""",
        "CalibrationDataset": f"path, model=None, *, {REMOTE}",
        "ChunkDataset": "reader, *, window=1, preloaders=None, cache_chunks=None, preprocess=None",
        "Concat": "datasets",
        "Dataset": "",
        "Enumerate": "dataset",
        "FashionMNIST": DOWNLOADED,
        "Field": "shape, dtype",
        "File": "",
        "open_files": f"paths, *, {REMOTE}",
        "FileDataset": f"paths, *, {REMOTE}",
        "HDF5Dataset": f"paths, keys=None, *, {REMOTE}",
        "ZarrDataset": f"path, keys=None, *, {REMOTE}",
        "IDXDataset": f"path, *, {REMOTE}",
        "ImageFolder": """root, size=None, crop=None, antialias=True, *, layout="CHW",
            extensions=None, max_pixels=89000000, exif=True, icc=True,
            scale=(0.08, 1.0), ratio=(0.75, 1.3333333333333333), crop_pct=1.0,
            interpolation="bilinear", decoder="cpu",
            storage_options=None, cache=None, cache_bytes=None""",
        "JSONLDataset": f"""paths, columns=None, *, types=None, fill_null=None, encoding="utf-8",
            {REMOTE}""",
        "JSONLStream": f"paths, columns=None, *, partitions=64, length=None, {REMOTE}",
        "MNIST": DOWNLOADED,
        "MegatronDataset": f"paths, *, {REMOTE}",
        "Mix": "datasets, weights, length=None",
        "NpyDataset": f"paths, *, {REMOTE}",
        "Pack": (
            'documents, seq_len, *, strategy="split", window=1000, lengths=None, eos_id=None, '
            "pad_id=0, length=None"
        ),
        "ParquetDataset": f"paths, columns=None, *, filters=None, fill_null=None, {REMOTE}",
        "RowDataset": "length, fields, *, files=(), blocks=None",
        "SlidingWindows": "dataset, size, stride=1",
        "Subset": "dataset, indices",
        "TarDataset": f"""paths, fields=None, *, skip_incomplete=False,
            max_unpacked_bytes=2147483648, {REMOTE}""",
        "TextDataset": "text, seq_len, *, alphabet=None",
        "TokenDataset": f"""paths, seq_len, stored_dtype=None, offset=None, stride=None, *,
            {REMOTE}""",
        "VideoFolder": f"""root, frames, stride=1, size=None, crop=None, *, clip="center",
            extensions=None, max_pixels=40000000, {REMOTE}""",
        "open": "path, **options",
    },
    "al.samplers": {
        "BlockShuffle": "dataset, *, window=None, seed=None",
        "ByLength": """lengths, batch_size=None, *, max_tokens=None, shuffle=True, drop_last=False,
            tolerance=0.1, seed=None""",
        "Random": "size, *, replacement=False, num_samples=None, seed=None",
        "Sequential": "size",
        "Weighted": "weights, num_samples=None, *, replacement=True, seed=None",
    },
    "al.collate": {
        "Pad": """value=0, *, fields=None, axis=0, side="right", multiple_of=1, lengths=False,
            mask=False""",
        "pack_field": "sample, path, matrix, column",
        "pack_fields": "samples, matrices",
    },
    "al.transforms": {
        "DecodeAudio": """sample_rate=None, seconds=None, crop=None, *, mono=True, field=0,
            root=None""",
        "DecodeImage": """size=None, crop=None, antialias=True, *, field=0, mode="rgb",
            layout="CHW", max_pixels=89000000, exif=True, icc=True,
            scale=(0.08, 1.0), ratio=(0.75, 1.3333333333333333), crop_pct=1.0,
            interpolation="bilinear", decoder="cpu", root=None""",
        "DecodeVideo": """frames, stride=1, size=None, crop=None, *, clip="center", field=0,
            root=None, max_pixels=40000000""",
        "Normalize": 'mean, std, *, field=0, axis=1, dtype="float32"',
        "Torchvision": "transform, *, field=0",
        "OneHot": 'num_classes, *, field=-1, dtype="float32"',
        "RandomFlip": 'p=0.5, *, field=0, layout="CHW"',
    },
    "al.memory": {
        "Buffer": "ptr, nbytes, owner=None",
        "Device": "type, index=None",
        "DeviceMemory": 'device="cuda"',
        "HostMemory": "",
        "Limited": "upstream, max_bytes",
        "ManagedMemory": 'device="cuda"',
        "MemoryResource": "",
        "PinnedMemory": 'device="cuda"',
        "Pooled": "upstream, max_idle_bytes=None",
        "SharedMemory": "pinned=False",
        "TorchMemory": 'device="cuda"',
        "Tracked": "upstream",
    },
    "al.testing": {
        "check_dataset": "dataset, *, samples=64, concurrent=True",
        "check_memory_resource": "resource",
    },
    "al.torch": {
        "DataLoader": """dataset, batch_size=1, shuffle=None, sampler=None, batch_sampler=None,
            num_workers=0, collate_fn=None, pin_memory=False, drop_last=False, timeout=0,
            worker_init_fn=None, multiprocessing_context=None, generator=None, *,
            prefetch_factor=None, persistent_workers=False, pin_memory_device="", in_order=True,
            device=None""",
        "TrainerMixin": "",
        "prepare": "accelerator, loader",
    },
    "al.errors": dict.fromkeys(ERRORS, ""),
}

# Syntax, attributes and methods, with semicolons between them.
LOOPS = "for; async for; with; async with; close(); await aclose()"
STATE = "state_dict(); load_state_dict(state)"
DATASET = "[]; +; map(function); filter(predicate); split(sizes, *, seed=0)"
BUILTIN = f"{DATASET}; len(); schema; get_batch(indices); read_into(indices, out)"
ROWS = f"{BUILTIN}; read_rows(indices, out); locate(index); release()"
BLOCKS = f"{ROWS}; read_block(block, out); blocks"
LABELLED = f"{ROWS}; classes; mean; std; train"
SAMPLER = f"for; len(); epoch; position; set_epoch(epoch); {STATE}"
RESOURCE = """device; host_accessible; device_accessible;
    allocate(nbytes, *, alignment=256, stream=None); deallocate(buffer, *, stream=None)"""
MEMBERS = {
    "Batcher": """async with; await __call__(sample, *, priority=0, timeout=None); stats();
        await aclose(timeout=1.0); with; stream(sample);
        await many(samples, *, priority=0, timeout=None, return_exceptions=False);
        submit(sample, *, priority=0, timeout=None)""",
    "DataLoader": f"""{LOOPS}; {STATE}; len(); epoch(num_batches=None); await peek(batch_size=None);
        position; set_epoch(epoch); reset(); dataset; batch_size; sampler; options; stats();
        batch_sampler; trace(path); seek(epoch, batch)""",
    "Dataset": DATASET,
    **dict.fromkeys(ERRORS, ""),
    "Pipeline": f"""{LOOPS}; {STATE}; stats();
        map(function, *, concurrency=1, in_order=True, on_error=None, executor=None);
        flat_map(function, *, concurrency=1);
        filter(predicate, *, concurrency=1);
        batch(size, *, max_delay=None, collate_fn=None, drop_last=False);
        to(device=None, *, dtype=None, backend=None)""",
    "RayExecutor": "num_actors; retries; actor_options",
    "Shard": 'rank; world_size; uneven; from_env(uneven="pad")',
    "Skip": "max_errors; replace",
    # al.datasets
    "ArrayDataset": ROWS,
    "ArrowDataset": f"{BLOCKS}; lengths",
    "BlockDataset": BLOCKS,
    "CIFAR10": LABELLED,
    "CIFAR100": LABELLED,
    "CSVDataset": BLOCKS,
    "CalibrationDataset": f"{ROWS}; num_inputs(i); read_input(i, j, out=None)",
    "ChunkDataset": "reader; window; preloaders; cache_chunks; preprocess",
    "Concat": f"{BUILTIN}; datasets",
    "Enumerate": BUILTIN,
    "FashionMNIST": LABELLED,
    "Field": "shape; dtype; nbytes; batched(rows)",
    "File": """path; size; version; remote; open(*, decompress=False); read_ranges(starts, lengths);
        gather(indices, out, *, offset=0, stride=None); release()""",
    "FileDataset": BUILTIN,
    "HDF5Dataset": ROWS,
    "ZarrDataset": BLOCKS,
    "IDXDataset": ROWS,
    "AudioFolder": f"{BUILTIN}; classes; paths; targets",
    "ImageFolder": f"{BUILTIN}; classes; paths; targets",
    "JSONLDataset": BLOCKS,
    "JSONLStream": "for; map(function); filter(function); partitions; length",
    "MNIST": LABELLED,
    "MegatronDataset": f"{ROWS}; lengths; modes",
    "Mix": f"{BUILTIN}; datasets; weights",
    "NpyDataset": ROWS,
    "Pack": BUILTIN,
    "ParquetDataset": BLOCKS,
    "RowDataset": ROWS,
    "SlidingWindows": BUILTIN,
    "Subset": f"{BUILTIN}; dataset; indices",
    "TarDataset": f"{ROWS}; fields",
    "TextDataset": f"{ROWS}; seq_len; alphabet; encode(text); decode(ids)",
    "TokenDataset": f"{ROWS}; seq_len; stride; num_tokens",
    "VideoFolder": f"{BUILTIN}; classes; paths; targets",
    # al.samplers
    "BlockShuffle": f"{SAMPLER}; reset()",
    "ByLength": f"{SAMPLER}; reset()",
    "Random": f"{SAMPLER}; reset(size=None)",
    "Sequential": f"{SAMPLER}; reset(size=None)",
    "Weighted": f"{SAMPLER}; reset()",
    # al.collate and al.transforms
    "Pad": "__call__(samples); thread_safe",
    "DecodeAudio": "__call__(sample); thread_safe",
    "DecodeImage": "__call__(sample); thread_safe",
    "DecodeVideo": "__call__(sample); thread_safe",
    "Normalize": "__call__(batch); thread_safe",
    "Torchvision": "__call__(sample); thread_safe",
    "OneHot": "__call__(batch); thread_safe",
    "RandomFlip": "__call__(sample); thread_safe",
    # al.memory
    "Buffer": "ptr; nbytes; owner",
    "Device": "type; index",
    "DeviceMemory": RESOURCE,
    "HostMemory": RESOURCE,
    "Limited": f"{RESOURCE}; upstream; max_bytes",
    "ManagedMemory": RESOURCE,
    "MemoryResource": RESOURCE,
    "PinnedMemory": RESOURCE,
    "Pooled": f"{RESOURCE}; upstream; release()",
    "SharedMemory": RESOURCE,
    "TorchMemory": RESOURCE,
    "Tracked": f"{RESOURCE}; upstream; stats",
    "torch.DataLoader": """for; async for; len(); state_dict(); load_state_dict(state_dict);
        stats(); device; in_order""",
    # Returned objects, whose own names are private.
    "CheckedDataset": BUILTIN,
    "BatchIterator": "for; async for; close(); await aclose()",
    "Options": """batch_size; shuffle; seed; drop_last; sampler; batch_sampler; shard; transform;
        num_workers; executor; concurrency; on_error; collate_fn; batch_transform; dtype; device;
        backend; memory; device_memory; prefetch; in_order; timeout; background;
        batched; mixed_precision; pinned""",
    "Stats": """stages; plan; items; batches; consumer_busy; consumer_waited; bottleneck; advice;
        skipped; prefetch; worst_stall; kernel; decoded_on_gpu; decoded_on_cpu""",
    "StageStats": "items; batches; busy; waited; queue_depth; peak_queue_depth",
    "Skipped": "epoch; index; file; error",
    "BatcherStats": """requests; answered; failed; rejected; expired; cancelled; queue_depth;
        batches; batch_sizes; mean_batch_size; queue_time; latency""",
    "Percentiles": "p50; p90; p99; max",
    "MemoryStats": "current_bytes; peak_bytes; total_bytes; allocations; deallocations",
}

MODULES = {surface.prefix(module): module for module in surface.MODULES}
SUBMODULES = {name.removeprefix("al.") for name in PARAMETERS} - {"al"}
CLASSES = {cls.__name__: cls for cls in surface.RETURNED} | {
    f"torch.{name}" if module is al.torch else name: thing
    for module in surface.MODULES
    for name, thing in surface.names(module).items()
    if isinstance(thing, type) and thing not in surface.MIXINS
}


def one_line(text):
    return " ".join(text.split())


def test_every_other_module_is_private():
    def public(package):
        return {m.name for m in pkgutil.iter_modules(package) if not m.name.startswith("_")}

    assert public(al.__path__) == SUBMODULES | {"cli"}  # `cli` is the command, and no API
    for name in public(al.__path__):
        assert public([str(Path(al.__file__).with_name(name))]) == set(), name


@pytest.mark.parametrize("prefix", PARAMETERS)
def test_a_module_has_these_names_and_no_others(prefix):
    module = MODULES[prefix]
    expected = set(PARAMETERS[prefix]) | (SUBMODULES if module is al else set())
    assert {name for name in dir(module) if not name.startswith("_")} - {"cli"} == expected
    assert set(module.__all__) == expected - {"open", "torch"}  # a star import must hide neither


@pytest.mark.parametrize("prefix", PARAMETERS)
def test_parameters_keep_their_names_order_and_defaults(prefix):
    things = surface.names(MODULES[prefix])
    found = {name: ", ".join(surface.parameters(thing)) for name, thing in things.items()}
    assert found == {name: one_line(text) for name, text in PARAMETERS[prefix].items()}


@pytest.mark.parametrize("name", CLASSES | MEMBERS)
def test_a_class_has_these_members_and_no_others(name):
    cls = CLASSES[name]
    members = surface.members(cls)
    found = {*surface.syntax(cls), *(member.label for member in members)}
    assert found == set(filter(None, one_line(MEMBERS[name]).split("; ")))
    # Members are found in the source, so look for any that came another way.
    bases = cls.__bases__ if name == "torch.DataLoader" else ERRORS.get(name, [object])
    standard = {member for base in bases for member in dir(base)}
    others = set(dir(cls)) - {*standard, *(member.name for member in members)}
    assert [other for other in others if not other.startswith("_")] == []


@pytest.mark.parametrize("name", ERRORS)
def test_errors_are_caught_as_ours_and_as_the_built_in_that_fits(name):
    ours = () if name == "LoaderError" else (al.LoaderError,)
    error = getattr(al.errors, name)
    assert error.__bases__ == (*ours, *ERRORS[name])
    assert getattr(al, name, error) is error


def test_the_examples_use_nothing_private():
    examples = sorted((ROOT / "examples").glob("*.py"))
    assert examples
    for path in examples:
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom | ast.Attribute):
                words = ast.unparse(node).replace(".", " ").split()
                if "al" in words or "asyncloader" in words:
                    assert not any(word.startswith("_") for word in words), (path, node.lineno)
