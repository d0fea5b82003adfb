"""The stored form of a loader's state.

It has the same two keys whatever it holds, because `torch.distributed.checkpoint` loads only the
keys of a fresh state. "position" is a text, or a tuple of that and users' objects such as tensors.
"""

import copy
from collections.abc import Mapping
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from asyncloader._order import state_packing, third_party
from asyncloader.errors import StateError
from asyncloader.torch._keys import load_between_passes
from asyncloader.torch._position import ranks
from asyncloader.torch._sources import source_of

_FORMAT = "asyncloader.torch/1"


def capture(loader: DataLoader[Any], epoch: dict[str, Any] | None) -> dict[str, Any]:
    """All that a state says. `epoch` is from `Position.save`, or None before the first loop."""
    source = source_of(loader)
    between = epoch is None or epoch["finished"]
    holders = source.holders() if between else []
    return {
        "layout": _layout(loader),
        "randomness": source.randomness.get(own_only=True),
        "dataset": [copy.deepcopy(d.state_dict()) for d in _indexed_holders(loader)],
        "source": [copy.deepcopy(holder.state_dict()) for holder in holders],
        "epoch": epoch,
    }


def encode(details: dict[str, Any]) -> dict[str, Any]:
    return {"format": _FORMAT, "position": state_packing.pack(details)}


def restore(loader: DataLoader[Any], state: Mapping[str, Any]) -> dict[str, Any] | None:
    """Load what lasts from epoch to epoch, and return the epoch that `capture` was given."""
    details = _decode(state)
    epoch: dict[str, Any] | None = details["epoch"]
    source = source_of(loader)
    if epoch and (not epoch["finished"] or loader.persistent_workers):
        for name, now in _layout(loader).items():
            if (then := details["layout"][name]) != now:
                raise StateError(
                    f"The state was saved with {name}={then}, but this loader has {name}={now}."
                )
    if epoch:
        _refuse_after_error(loader, epoch)
    if "loader" in details["randomness"] and loader.generator is None:
        raise StateError("The state was saved with a generator=, but this loader has none.")
    source.randomness.set(details["randomness"])
    for dataset, saved in zip(_indexed_holders(loader), details["dataset"], strict=False):
        dataset.load_state_dict(saved)
    load_between_passes(source.holders(), details["source"])
    return epoch


def _refuse_after_error(loader: DataLoader[Any], epoch: dict[str, Any]) -> None:
    """An error ends a generator, but its owner's state looks like a place to read on from."""
    raised = [source_of(loader).layers[-1]] if epoch.get("raised") else []
    workers_go_on = loader.persistent_workers or not epoch["finished"]
    if workers_go_on and (epoch["workers"] or {}).get("raised"):
        raised = [loader.dataset]
    if raised and not (epoch["finished"] and third_party.starts_from_epoch(raised[0])):
        raise StateError(
            f"The state was saved after {type(raised[0]).__name__} had raised an error, and its "
            "state_dict() cannot say whether that ended its iteration. Load an earlier state."
        )


def _decode(state: Mapping[str, Any]) -> dict[str, Any]:
    found = state.get("format") if isinstance(state, Mapping) else None
    if found != _FORMAT:
        raise StateError(
            f"This is not a state of asyncloader.torch.DataLoader: its format is {found!r:.40}, "
            f"not {_FORMAT!r}. Pass what this class's state_dict() gave, or upgrade asyncloader."
        )
    details = state_packing.unpack({"version": state.get("position")})
    if missing := {"layout", "randomness", "dataset", "source", "epoch"} - details.keys():
        raise StateError(f"The state is damaged: it lacks {', '.join(sorted(missing))}.")
    return details


def _layout(loader: DataLoader[Any]) -> dict[str, Any]:
    """What must be the same for a position to mean the same."""
    indexed = not isinstance(loader.dataset, IterableDataset)
    sized = indexed and hasattr(loader.dataset, "__len__")
    return {
        "IterableDataset": not indexed,
        "len(dataset)": len(loader.dataset) if sized else None,  # type: ignore[arg-type]
        "batch_size": loader.batch_size,
        "drop_last": loader.drop_last,
        "num_workers": loader.num_workers,
        "persistent_workers": loader.persistent_workers,
        "world_size": ranks()[1],
    }


def _indexed_holders(loader: DataLoader[Any]) -> list[Any]:
    """The dataset, if it is indexed, has a state, and is read in this process."""
    elsewhere = loader.num_workers or isinstance(loader.dataset, IterableDataset)
    return [loader.dataset] if not elsewhere and third_party.has_state(loader.dataset) else []
