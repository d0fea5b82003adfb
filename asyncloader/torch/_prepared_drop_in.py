"""The drop-in under Accelerate: Accelerate's own wrapper, with our loader inside."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch.utils.data
from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard
from accelerate.state import PartialState

from asyncloader.errors import OptionError, StateError, UsageError
from asyncloader.torch import _state
from asyncloader.torch._loader import DataLoader

_VERSION = 1
_COPIED = (
    "num_workers",
    "collate_fn",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "generator",
    "prefetch_factor",
    "persistent_workers",
    "in_order",
)


def prepared(accelerator: Any, loader: Any) -> Any:
    if is_wrapper(loader):
        loader._is_accelerate_prepared = True  # so that it is not sharded again
        return move_to_our_engine(accelerator.prepare_data_loader(loader))
    if getattr(loader, "_is_accelerate_prepared", False):
        raise OptionError("prepare shards the loader itself. Leave out _is_accelerate_prepared.")
    if isinstance(loader, DataLoader) and loader._history.loaded is not None:
        raise UsageError(
            "This loader has a loaded state, which would not fit its share of the batches. "
            "Save and load the state of what prepare returns, after prepare."
        )
    config = accelerator.dataloader_config
    # Ours always has a state. With this option Accelerate would first start torchdata's loader.
    stateful, config.use_stateful_dataloader = config.use_stateful_dataloader, False
    try:
        wrapper = accelerator.prepare_data_loader(loader)
    finally:
        config.use_stateful_dataloader = stateful
    wrapper._is_accelerate_prepared = True
    return move_to_our_engine(wrapper, getattr(loader, "_batch_device", None))


def is_wrapper(loader: Any) -> bool:
    return isinstance(loader, DataLoaderShard | DataLoaderDispatcher)


def move_to_our_engine(wrapper: Any, device: Any = None) -> Any:
    """Change the wrapper in place, since the accelerator and the trainer may already hold it."""
    if isinstance(wrapper, _Resumable):
        return wrapper
    wrapper.base_dataloader = _rebuilt(wrapper.base_dataloader, device)
    wrapper.use_stateful_dataloader = False  # `prepare` saves a state for each rank instead
    kind = _Dispatcher if isinstance(wrapper, DataLoaderDispatcher) else _Shard
    # The wrapper hides `__class__` behind a property, to pass for the loader inside.
    vars(object)["__class__"].__set__(wrapper, kind)
    return wrapper


def _rebuilt(plain: "torch.utils.data.DataLoader[Any]", device: Any) -> "DataLoader[Any]":
    options = {name: getattr(plain, name) for name in _COPIED if hasattr(plain, name)}
    if plain.batch_size is None and plain.batch_sampler is not None:
        options["batch_sampler"] = plain.batch_sampler
    else:
        options |= {"batch_size": plain.batch_size, "drop_last": plain.drop_last}
        if not isinstance(plain.dataset, torch.utils.data.IterableDataset):
            options["sampler"] = plain.sampler
    return DataLoader(plain.dataset, device=device, **options)


class _Place(NamedTuple):
    epoch: int
    within_epoch: bool
    loader: dict[str, Any]


class _Resumable:
    """A state that counts the batches delivered, though the wrapper reads ahead of them."""

    _on_our_engine = True
    _delivered: _Place | None = None
    _will_resume = False  # a loaded state waits for the next loop
    base_dataloader: "DataLoader[Any]"
    end_of_dataloader: bool
    iteration: int  # the epoch that the wrapper gives the sampler

    def state_dict(self) -> dict[str, Any]:
        place = self._delivered or self._place(self.iteration, within=False)
        return {
            "prepared": _VERSION,
            "epoch": place.epoch,
            "within_epoch": place.within_epoch,
            "sharing": self._sharing(),
            "loader": _state.encode(place.loader),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping) or state.get("prepared") != _VERSION:
            raise StateError("This is not a state of a prepared loader. Pass what it gave.")
        if state["within_epoch"] and state["sharing"] != self._sharing():
            raise StateError(
                "The state was saved within an epoch with [ranks, batch size, split_batches] = "
                f"{state['sharing']}, but here that is {self._sharing()}. Resume with the same, "
                "or from an epoch's end."
            )
        # A dispatcher reads on rank 0 alone, so the other ranks' loaders never end an epoch.
        idle = isinstance(self, _Dispatcher) and not PartialState().is_main_process
        if state["within_epoch"] or not idle:
            self.base_dataloader.load_state_dict(state["loader"])
        self.iteration, self._will_resume = state["epoch"], state["within_epoch"]
        self._delivered = self._place(self.iteration, within=self._will_resume)

    def begin(self) -> None:
        self._will_resume = False
        super().begin()  # type: ignore[misc]

    def end(self) -> None:
        self._delivered = None
        super().end()  # type: ignore[misc]

    @property
    def torch_device_mesh(self) -> Any:
        """Only `skip_first_batches` reads this, when it makes another loader to take our place."""
        if self._will_resume:
            raise UsageError(
                "The loaded state already takes this loader to its place in the epoch. Leave out "
                "skip_first_batches, and loop over the loader itself."
            )
        return vars(self)["torch_device_mesh"]

    def _update_state_dict(self) -> None:
        """Accelerate calls this for every batch, so encoding waits until a state is asked for."""
        ended = self.end_of_dataloader
        self._delivered = self._place(self.iteration + ended, within=not ended)

    def _place(self, epoch: int, *, within: bool) -> _Place:
        base = self.base_dataloader
        return _Place(epoch, within, base._history.capture(base))

    def _sharing(self) -> list[Any]:
        base = self.base_dataloader
        parts = (self, base.batch_sampler, base.sampler, base.dataset)
        split = any(getattr(part, "split_batches", False) is True for part in parts)
        sizes = (getattr(part, "batch_size", None) for part in parts)
        size = next((size for size in sizes if isinstance(size, int)), None)
        return [PartialState().num_processes, size, split]


class _Shard(_Resumable, DataLoaderShard):  # type: ignore[misc]
    pass


class _Dispatcher(_Resumable, DataLoaderDispatcher):  # type: ignore[misc]
    def _fetch_batches(self, iterator: Any) -> Any:
        super()._update_state_dict()  # before it reads ahead, one batch for each rank
        return super()._fetch_batches(iterator)

    def _update_state_dict(self) -> None:
        if self.end_of_dataloader:
            super()._update_state_dict()
