"""The layout of a job: the ranks and batch sizes on which a saved position may depend."""

from collections.abc import Mapping
from typing import Any

from asyncloader._order.state_packing import damaged
from asyncloader.errors import OptionError, StateError
from asyncloader.samplers._shard import Shard

Layout = dict[str, Any]

RANK_KEYS = ("rank", "world_size", "replica")  # they say whose samples these are
STEP_KEYS = (*RANK_KEYS, "batch_size", "sampler_batch_size", "uneven")  # and how they are batched

LIST_ADVICE = (
    "To go on with another layout, pass the states of all ranks that saved, as a list: "
    "load_state_dict([state, ...])."
)


def process_replica() -> list[int] | None:
    """This process's rank and the number of ranks, if it is one of several."""
    try:
        shard = Shard.from_env()
    except OptionError:
        return None
    return [shard.rank, shard.world_size] if shard.world_size > 1 else None


def select(layout: Layout, keys: tuple[str, ...]) -> Layout:
    return {key: layout[key] for key in keys if key in layout}


def differences(saved: Mapping[str, Any], own: Mapping[str, Any], prefix: str = "") -> str:
    """How `saved` differs in the keys of `own`, for a message. Empty if it does not."""
    names = {"length": "the dataset's length", "replica": "[rank, number of ranks]"}
    return "; ".join(
        f"{prefix}{names.get(key, key)} is {saved.get(key)!r} there and {value!r} here"
        for key, value in own.items()
        if saved.get(key) != value
    )


def check(saved: Any, own: Layout, owner: str, cause: str, *, merges: bool = False) -> None:
    """Refuse a state that needs another layout. `cause` names what ties a state to one.

    With `merges`, the states of all ranks together would serve.
    """
    if not isinstance(saved, Mapping):
        raise damaged("layout", saved)
    own = {key: own.get(key) for key in saved if key != "in_order"}
    if not (found := differences(saved, own)):
        return
    message = f"The state belongs to another layout: {found}. With {cause}, it needs the same one."
    if differences(saved, select(own, ("rank", "replica"))):
        message += (
            " Each rank then has a state of its own. Save each under its own key, as in "
            f'{{f"{owner}_{{rank}}": {owner}.state_dict()}}, since torch.distributed.checkpoint '
            "keeps only one rank's value of a key that several save."
        )
    raise StateError(f"{message} {LIST_ADVICE}" if merges else message)
