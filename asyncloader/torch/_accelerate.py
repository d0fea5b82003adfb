"""`prepare`, which gives either loader to Hugging Face's Accelerate."""

import functools
import weakref
from typing import Any

import torch.utils.data

from asyncloader._loader.loader import DataLoader as NativeLoader
from asyncloader._util.exceptions import warn
from asyncloader.errors import OptionError, OptionTypeError
from asyncloader.torch import _state_files

_with_hooks: "weakref.WeakSet[Any]" = weakref.WeakSet()


def prepare(accelerator: Any, loader: Any) -> Any:
    """Use this in place of `accelerator.prepare(loader)`, for either kind of `DataLoader`.

    Each rank gets its share of the data. Gradient accumulation, `gather_for_metrics` and
    `load_state` work with the result, which also has the loader's attributes, such as `stats()`.
    An `al.DataLoader` is changed in place: it gets a `shard` and `backend="torch"`, unless you set
    them. An option of the accelerator that the loader cannot follow is refused.
    """
    if not hasattr(accelerator, "prepare_data_loader"):
        kind = type(accelerator).__name__
        raise OptionTypeError(f"prepare takes an Accelerator and then a loader, not a {kind}.")
    # These import Accelerate, and so does whoever has an accelerator.
    from asyncloader.torch import _prepared_drop_in, _prepared_native

    if accelerator.distributed_type in ("XLA", "MEGATRON_LM"):
        raise OptionError(
            f"prepare does not support distributed_type {accelerator.distributed_type.value}, "
            "which has loaders of its own. Use accelerator.prepare with torch's DataLoader."
        )
    prepared: Any
    if isinstance(loader, _prepared_native.PreparedLoader):
        loader = loader.base_dataloader
    if isinstance(loader, NativeLoader):
        prepared = _prepared_native.prepared(accelerator, loader)
    elif isinstance(loader, torch.utils.data.DataLoader):
        prepared = _prepared_drop_in.prepared(accelerator, loader)
    else:
        raise OptionTypeError(
            f"prepare takes one DataLoader, not a {type(loader).__name__}. "
            "Give models, optimizers and schedulers to accelerator.prepare."
        )
    if accelerator not in _with_hooks:
        _with_hooks.add(accelerator)
        owner = weakref.proxy(accelerator)
        accelerator.register_save_state_pre_hook(functools.partial(_save, owner))
        accelerator.register_load_state_pre_hook(functools.partial(_load, owner))
    return prepared


def is_prepared(loader: Any) -> bool:
    """Whether it is a result of `prepare`."""
    return getattr(type(loader), "_on_our_engine", False)


def _named_loaders(accelerator: Any) -> dict[str, Any]:
    loaders = filter(is_prepared, accelerator._dataloaders)
    return {f"loader_{number}": loader for number, loader in enumerate(loaders)}


def _save(accelerator: Any, _models: Any, _weights: Any, folder: str) -> None:
    """Accelerate's own way has all ranks write one file, which cannot hold a state for each."""
    for name, loader in _named_loaders(accelerator).items():
        _state_files.write(folder, name, accelerator.process_index, loader.state_dict())


def _load(accelerator: Any, _models: Any, folder: str) -> None:
    for name, loader in _named_loaders(accelerator).items():
        if (state := _state_files.read(folder, name, accelerator.process_index)) is not None:
            if isinstance(base := loader.base_dataloader, NativeLoader):
                state = base._format.completed(state, _state_files.read_all(folder, name))
            loader.load_state_dict(state)
        else:
            warn(
                f"The checkpoint {str(folder)!r} has no state of {name}, so that loader stays "
                "where it is. Prepare the same loaders, in the same order, as the run that saved."
            )
