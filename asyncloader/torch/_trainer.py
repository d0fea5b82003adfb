"""`TrainerMixin`, which gives either loader to Hugging Face's `Trainer`."""

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch.utils.data

from asyncloader._loader.loader import DataLoader as NativeLoader
from asyncloader._loader.loader import known_length
from asyncloader._util.exceptions import warn
from asyncloader.datasets._dataset import CheckedDataset
from asyncloader.datasets._readers import readers_of
from asyncloader.datasets._streams.base import PartitionedStream
from asyncloader.errors import OptionTypeError
from asyncloader.torch import _state_files
from asyncloader.torch._accelerate import is_prepared, prepare

if TYPE_CHECKING:
    _Trainer = Any
else:
    _Trainer = object

_GETTERS = ("get_train_dataloader", "get_eval_dataloader", "get_test_dataloader")
_EXTENDED = ("get_resumed_dataloader", "_get_dataloader", "_init_training_state", "_save_rng_state")
_VERSION = 1


class TrainerMixin(_Trainer):  # type: ignore[misc]
    """List this before `transformers.Trainer` in your bases, to load its batches with asyncloader.

    The batches do not change. You may also pass either kind of `DataLoader` in place of a dataset,
    or return an `al.DataLoader` from a method such as `get_train_dataloader`. Checkpoints hold the
    training loader's state, so a resume within an epoch reads no earlier sample.
    """

    _loader_for_training: Any = None
    _loader_was_restored = False
    _skipped_in_epoch: int | None = None  # in it, a loader from skip_first_batches runs instead

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        place = cls.__mro__.index(TrainerMixin)
        theirs = [base.__module__.startswith("transformers.") for base in cls.__mro__]
        if any(theirs[:place]):
            raise OptionTypeError(
                f"List TrainerMixin before the Trainer in {cls.__name__}'s bases."
            )
        if not any(theirs):
            return  # another mixin
        for name in _EXTENDED:
            if not any(name in vars(base) for base in cls.__mro__[place + 1 :]):
                raise OptionTypeError(
                    f"TrainerMixin needs Trainer.{name}, which this release of transformers lacks. "
                    "It is tested with 5.27."
                )
        for name in _GETTERS:  # a subclass's own getter comes before any method of ours
            setattr(cls, name, _adopting(getattr(cls, name)))

    def _get_dataloader(self, dataset: Any, *arguments: Any, **options: Any) -> Any:
        if isinstance(dataset, NativeLoader | torch.utils.data.DataLoader) or is_prepared(dataset):
            return prepare(self.accelerator, dataset)
        _refuse_without_our_loader(dataset, self.data_collator)
        return super()._get_dataloader(dataset, *arguments, **options)

    def set_initial_training_values(self, args: Any, dataloader: Any, *more: Any) -> Any:
        self._loader_for_training, self._loader_was_restored = dataloader, False
        self._skipped_in_epoch = None
        return super().set_initial_training_values(args, dataloader, *more)

    def _save_rng_state(self, output_dir: str) -> None:
        """Every rank calls this for each checkpoint from which training can resume."""
        super()._save_rng_state(output_dir)
        loader = self._loader_for_training
        idle = self._skipped_in_epoch is not None and loader.iteration <= self._skipped_in_epoch
        if is_prepared(loader) and not idle:
            state = {"version": _VERSION, "steps": self._steps(), "loader": loader.state_dict()}
            _state_files.write(output_dir, "train", self.args.process_index, state)

    def _init_training_state(
        self, max_steps: int, per_epoch: int, epochs: int, checkpoint: str | None, trial: Any
    ) -> tuple[int, int]:
        epoch, batches = super()._init_training_state(
            max_steps, per_epoch, epochs, checkpoint, trial
        )
        loader = self._loader_for_training
        if checkpoint is not None and is_prepared(loader) and not self.args.ignore_data_skip:
            saved = _state_files.read(checkpoint, "train", self.args.process_index)
            if saved is not None and saved["version"] == _VERSION and self._fits(saved["steps"]):
                state = saved["loader"]
                if _is_native(loader):
                    others = (s["loader"] for s in _state_files.read_all(checkpoint, "train"))
                    state = loader._format.completed(state, others)
                loader.load_state_dict(state)
                self._loader_was_restored = True
                if (
                    known_length(loader) is None
                ):  # then the trainer does not know how many passes ended
                    epoch = loader.iteration
            elif saved is not None and _is_native(loader) and loader._core.order.per_world:
                self._warn_of_other_blocks(saved["steps"][1], batches)
        self._resumed_epoch = epoch
        return epoch, batches

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """Without a state that fits, go to the batch that the trainer has counted."""
        from asyncloader.torch import _prepared_drop_in as drop_in

        if self._loader_was_restored:
            return dataloader
        if _is_native(dataloader):
            dataloader.seek(self._resumed_epoch, num_batches)
            return dataloader
        resumed = super().get_resumed_dataloader(dataloader, num_batches)
        if not drop_in.is_wrapper(resumed):
            return resumed
        self._skipped_in_epoch = self._resumed_epoch
        return drop_in.move_to_our_engine(resumed, dataloader.base_dataloader.device)

    def _steps(self) -> list[Any]:
        """What decides how the trainer's count of steps maps to the loader's batches."""
        loader, args = self._loader_for_training, self.args
        kind = "native" if _is_native(loader) else "drop-in"
        return [kind, args.world_size, args.gradient_accumulation_steps, known_length(loader)]

    def _fits(self, saved: list[Any]) -> bool:
        """Whether a state with these `_steps` is at the batch that the trainer has counted."""
        own, loader = self._steps(), self._loader_for_training
        if _is_native(loader) and loader._core.order.merges:  # on any number of ranks
            own[1] = saved[1]
        return saved == own

    def _warn_of_other_blocks(self, ranks: int, batches: int) -> None:
        if batches and ranks != self.args.world_size:
            warn(
                f"The checkpoint is of {ranks} ranks and another step size, so the block shuffle "
                "repeats and misses samples in this epoch. Keep batch_size * world_size and "
                "gradient_accumulation_steps as they were, and it resumes exactly."
            )

    def evaluation_loop(self, dataloader: Any, *arguments: Any, **options: Any) -> Any:
        """The trainer weighs each batch's loss by its own batch size, so give it the loader's."""
        args, size = self.args, self.args.per_device_eval_batch_size
        if is_prepared(dataloader) and isinstance(dataloader.batch_size, int):
            args.per_device_eval_batch_size = dataloader.batch_size
        try:
            return super().evaluation_loop(dataloader, *arguments, **options)
        finally:
            args.per_device_eval_batch_size = size

    def prediction_step(self, *arguments: Any, **options: Any) -> Any:
        """Of a short step, which all ranks share, the trainer keeps the first ranks' losses."""
        loss, *others = super().prediction_step(*arguments, **options)
        loader = self.accelerator.gradient_state.active_dataloader
        if loss is not None and hasattr(loader, "_mean_of_last_step"):
            loss = loader._mean_of_last_step(self.accelerator, loss)
        return loss, *others


def _adopting(getter: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(getter)
    def get(trainer: Any, *arguments: Any, **options: Any) -> Any:
        from asyncloader.torch._prepared_drop_in import is_wrapper

        loader = getter(trainer, *arguments, **options)
        # A torch loader that the getter did not prepare may have a sampler that shards it.
        ours = isinstance(loader, NativeLoader) or is_wrapper(loader)
        return prepare(trainer.accelerator, loader) if ours else loader

    return get


def _refuse_without_our_loader(dataset: Any, collator: Any) -> None:
    advice = "Give the Trainer al.DataLoader(dataset, batch_size, shuffle=True) in its place."
    if isinstance(dataset, PartitionedStream):
        raise OptionTypeError(f"The Trainer's own loader cannot read this stream. {advice}")
    theirs = getattr(collator, "__module__", "").startswith("transformers.")
    if theirs and isinstance(dataset, CheckedDataset) and len(dataset):
        row = dataset[0] if readers_of(dataset).packings else None
        if isinstance(row, Mapping) and "use_cache" in row:
            raise OptionTypeError(
                "The collators of transformers fail on the rows of a Pack, or let their documents "
                f"attend to each other. {advice}"
            )


def _is_native(loader: Any) -> bool:
    return isinstance(getattr(loader, "base_dataloader", None), NativeLoader)
