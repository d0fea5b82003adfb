"""`al.datasets.open`. In this module that name is not the built-in."""

import inspect
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from asyncloader._util import checks, filenames, folders
from asyncloader.datasets._audio_folder import AudioFolder
from asyncloader.datasets._dataset import Dataset
from asyncloader.datasets._formats import cifar, headers
from asyncloader.datasets._formats.hdf5 import calibration
from asyncloader.datasets._formats.hdf5.calibration import CalibrationDataset
from asyncloader.datasets._formats.hdf5.dataset import HDF5Dataset
from asyncloader.datasets._formats.idx import IDXDataset
from asyncloader.datasets._formats.megatron.dataset import MegatronDataset
from asyncloader.datasets._formats.npy import NpyDataset
from asyncloader.datasets._formats.tables.datasets import (
    ArrowDataset,
    CSVDataset,
    JSONLDataset,
    ParquetDataset,
)
from asyncloader.datasets._formats.tables.search import is_json
from asyncloader.datasets._formats.tar.dataset import TarDataset
from asyncloader.datasets._formats.tokens import TokenDataset
from asyncloader.datasets._formats.zarr.dataset import ZarrDataset
from asyncloader.datasets._image_folder import ImageFolder
from asyncloader.datasets._io import opening
from asyncloader.datasets._io.file import File
from asyncloader.datasets._open import companions, media, sniff, survey, zarr_stores
from asyncloader.datasets._open.sniff import Kind
from asyncloader.datasets._streams.jsonl import JSONLStream
from asyncloader.datasets._video_folder import VideoFolder
from asyncloader.errors import DataError, MissingFileError, OptionError, OptionTypeError

_DATASETS: dict[Kind, type] = {
    "npy": NpyDataset,
    "IDX": IDXDataset,
    "token": TokenDataset,
    "HDF5": HDF5Dataset,
    "tar": TarDataset,
    "Parquet": ParquetDataset,
    "CSV": CSVDataset,
    "JSONL": JSONLDataset,
    "Arrow": ArrowDataset,
    "Megatron": MegatronDataset,
    "Zarr": ZarrDataset,
}
_FOLDERS: dict[Kind, type] = {"image": ImageFolder, "audio": AudioFolder, "video": VideoFolder}
_TABLES = ("Parquet", "CSV", "JSONL", "Arrow")
_ONE_PATH = (str, bytes, os.PathLike)
_KNOWN = (
    "open knows npy, npz, IDX, HDF5, tar, Parquet, Arrow, CSV, TSV, JSON, JSONL, Megatron's pairs, "
    "token files with a header, Zarr, and folders of images, audio, video, MNIST or CIFAR."
)


def open(path: filenames.Paths, **options: Any) -> Any:
    """The built-in dataset that fits a file, a folder, a URL, a pattern or a list of files.

    Content decides where it can, and the name otherwise. `options` go to the dataset, as
    `columns=` or `size=` might; `seq_len=` asks for a `TokenDataset`, and `stream=True` for a
    `JSONLStream`. If no dataset fits, or several do, the error says what was found.
    """
    if isinstance(path, Iterator) and filenames.is_several(path):
        path = list(path)
    storage = {name: options[name] for name in opening.STORAGE if name in options}
    if "split" in options and companions.kind_of(path, storage) == "Arrow":
        return _make(ArrowDataset, path, options)
    if isinstance(path, _ONE_PATH):
        name = filenames.text(path)
        if os.path.isdir(name):
            return _folder(os.path.abspath(name), options)
        is_named = filenames.is_url(name) and zarr_stores.has_the_name(name)
        if is_named and zarr_stores.is_remote_folder(name, storage):  # Its chunks are not listed.
            return _make(ZarrDataset, name, options)
        if os.path.isfile(name) and (dataset := cifar.ARCHIVES.get(os.path.basename(name))):
            return _make(dataset, os.path.dirname(os.path.abspath(name)), options)
    try:
        files, empty = opening.find_files(path, **storage)
    except (MissingFileError, OptionError):
        if (implied := companions.kind_of(path, storage)) is None:
            raise
        return _make(_DATASETS[implied], path, options)
    found: dict[Kind | None, list[str]] = {}
    try:
        # Each look at a remote file is a request. The dataset checks the others as it opens them.
        local = [file for file in files if not file.remote]
        for file in [min(files, key=_data_first)] if files[0].remote else local:
            kind = sniff.kind_of(file) or sniff.named_table(file.path)
            if kind is None and "seq_len" not in options:
                kind = media.kind_of(file) or ("Zarr" if zarr_stores.is_archive(file) else None)
            if "seq_len" in options:
                kind = None if kind in ("Arrow", "Megatron") else kind
            elif not file.remote and sniff.has_megatron_index(file.path):
                kind = "Megatron"
            elif kind is None and not (file.remote and (kind := companions.kind_of(path, storage))):
                error = headers.wrong_format(repr(file.path), "a dataset", file._head(64))
                raise DataError(f"{error} {_KNOWN} Raw tokens need seq_len= and stored_dtype=.")
            found.setdefault(kind or "token", []).append(file.path)
    finally:
        for file in files:
            file.release()
    if len(found) > 1:
        raise _several("The files are of several kinds", _described(found))
    ((kind, paths),) = found.items()
    assert kind is not None
    if kind == "Megatron":
        return _make(MegatronDataset, path, options)
    if kind == "Zarr":
        stores = filenames.entries(path) if files[0].remote else paths
        if len(stores) > 1:
            raise _not_one(ZarrDataset, stores)
        return _make(ZarrDataset, stores[0], options)
    if kind in _FOLDERS:
        kind = media.asked_for(options) or kind
        return _listed_folder(kind, path, [file.path for file in files], options)
    if empty and kind not in _TABLES:
        raise opening.empty_error(empty[0])
    # A file's `path` lacks a URL's signature, so URLs are passed on as they were given.
    is_remote = any(file.remote for file in files)
    source = path if is_remote or empty else folders.Found(paths, filenames.entries(path))
    return _of_kind(kind, source, [file.path for file in files], files[0], options)


def _listed_folder(
    kind: Kind, path: Any, paths: list[str], options: dict[str, Any]
) -> Dataset[Any]:
    """Media are opened by their folder, and only a remote folder comes here as its files."""
    root = filenames.entries(path)[0].rstrip("/") + "/"
    if not (isinstance(path, _ONE_PATH) and all(each.startswith(root) for each in paths)):
        a = "a" if kind == "video" else "an"
        raise OptionError(
            f"{paths[0]!r} is {a} {kind} file. Open a folder of them, or use FileDataset for bytes."
        )
    return _media_folder(kind, root, paths, options)


def _media_folder(kind: Kind, root: str, paths: list[str], options: dict[str, Any]) -> Dataset[Any]:
    folders.refuse_splits(root, paths, classes=_FOLDERS[kind].__name__)
    return _make(_FOLDERS[kind], root, options)


def _data_first(file: File) -> tuple[bool, ...]:
    """Orders the files of a listing, so that the notes on a table come after its data."""
    is_note = file.path.lower().endswith((*survey.NOTES, "/license", "/readme"))
    return is_note, folders.is_set_aside("", file.path), is_json(file.path)


def _folder(root: str, options: dict[str, Any]) -> Dataset[Any]:
    if survey.is_zarr_store(root, "keys" in options):
        return _make(ZarrDataset, root, options)
    named, found = survey.named_datasets(root), survey.files_by_kind(root)
    unknown = found.pop(None, [])
    recordings = {kind: found.pop(kind) for kind in media.KINDS if kind in found}
    if recordings and (asked := media.asked_for(options)):
        return _media_folder(asked, root, [p for own in recordings.values() for p in own], options)
    if not (named or found):  # Beside other data, audio and video count only when asked for.
        found.update(recordings.items())
    if named:  # Their own files are not another dataset.
        others = {
            kind: [path for path in paths if os.path.basename(path) not in cifar.ARCHIVES]
            for kind, paths in found.items()
        }
        found = {
            k: own for k, own in others.items() if own and k not in ("IDX", "Megatron", "Arrow")
        }
    visible = [k for k, own in found.items() if not all(folders.is_set_aside(root, p) for p in own)]
    if len(visible) == 1 and visible[0] in _TABLES:
        found = {visible[0]: found[visible[0]]}
    if len(named) + len(found) > 1:
        seen = [*(dataset.__name__ for dataset in named), *_described(found)]
        raise _several(f"{root!r} holds several kinds of data", seen)
    if named:
        ((dataset, defaults),) = named.items()
        return _make(dataset, root, defaults | options)
    if not found:
        inner = (entry.path for entry in folders.visible_entries(root))
        if stores := list(filter(zarr_stores.is_folder, inner)):
            raise MissingFileError(
                f"{root!r} is no dataset, but holds Zarr stores. Open one, such as {stores[0]!r}."
            )
        counts = Counter(os.path.splitext(path)[1].lower() for path in unknown).most_common(8)
        seen = [f"{count} with the extension {extension!r}" for extension, count in counts]
        raise MissingFileError(
            f"{root!r} holds no dataset. Its files: "
            f"{', '.join(seen) or 'none, apart from any hidden ones'}. {_KNOWN}"
        )
    ((kind, paths),) = found.items()
    assert kind is not None
    if kind in _TABLES:
        return _make(_DATASETS[kind], folders.Found(paths, [root]), options)
    if kind in _FOLDERS:
        return _media_folder(kind, root, paths, options)
    folders.refuse_splits(root, paths)
    if kind == "Megatron":
        return _make(MegatronDataset, root, options)
    return _of_kind(kind, paths, paths, opening.open_files(paths[0])[0], options)


def _of_kind(
    kind: Kind, source: Any, paths: list[str], first: File, options: dict[str, Any]
) -> Dataset[Any]:
    """The dataset for the `source` argument, which stands for `paths`, of which `first` is one."""
    dataset = _DATASETS[kind]
    if kind == "npy" and "seq_len" in options:
        dataset = TokenDataset
    elif kind == "HDF5" and "keys" not in options and calibration.has_layout(first):
        dataset = CalibrationDataset
    if dataset not in (IDXDataset, CalibrationDataset):
        return _make(dataset, source, options)
    if len(paths) > 1:
        raise _not_one(dataset, paths)
    return _make(dataset, filenames.entries(source)[0], options)


def _not_one(dataset: type, paths: list[str]) -> OptionError:
    return OptionError(
        f"{dataset.__name__} reads one file, and there are {len(paths)}, such as "
        f"{filenames.shown(paths[0])!r} and {filenames.shown(paths[1])!r}. Open one of them."
    )


def _make(dataset: type, path: Any, options: dict[str, Any]) -> Dataset[Any]:
    options, name = dict(options), filenames.shown(filenames.entries(path)[0])
    if checks.flag("stream", options.pop("stream", False)):
        if dataset is not JSONLDataset:
            raise OptionError(
                f"Only JSON Lines is read as a stream, and {name!r} is read by "
                f"{dataset.__name__}. Leave stream out."
            )
        dataset = JSONLStream
    signature = inspect.signature(dataset)
    try:
        signature.bind(path, **options)
    except TypeError as error:
        raise OptionTypeError(
            f"{name!r} is read by {dataset.__name__}: {error}. "
            f"Its options, which open passes on, are {list(signature.parameters)[1:]}."
        ) from None
    made: Dataset[Any] = dataset(path, **options)
    return made


def _described(found: Mapping[Kind | None, list[str]]) -> list[str]:
    return [
        f"{len(paths)} {kind} file{'s' * (len(paths) > 1)} such as {paths[0]!r}"
        for kind, paths in found.items()
    ]


def _several(start: str, seen: Iterable[str]) -> OptionError:
    return OptionError(
        f"{start}: {'; '.join(seen)}. Open one kind by a glob or by its folder, "
        "or use its class in al.datasets."
    )
