"""The settings of the Ray executor."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from asyncloader._util import checks
from asyncloader.errors import OptionError, OptionTypeError

_OURS = {
    "max_concurrency": "an actor loads one batch at a time",
    "max_pending_calls": "prefetch= bounds the work in flight",
    **dict.fromkeys(("max_restarts", "max_task_retries"), "the loader does that; pass retries="),
    **dict.fromkeys(("name", "get_if_exists", "lifetime"), "the actors belong to one loader"),
}


@dataclass(frozen=True)
class RayExecutor:
    """An `executor` that fetches, transforms and collates on the actors of a Ray cluster.

    It gives the same batches as threads do. Call `ray.init()` first, because the loader never
    starts a cluster.

    Args:
        num_actors: By default the loader's `num_workers`, or else this rank's share of the cores.
        retries: How often to try again to start an actor, or to load a batch that one died on.
        actor_options: Options for `ray.remote`, such as `num_cpus` (1 by default) or `runtime_env`.
            Those for restarts, names, lifetime and concurrency are refused.
    """

    num_actors: int | None = None
    _: KW_ONLY
    retries: int = 3
    actor_options: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        count = checks.optional_integer("num_actors", self.num_actors, minimum=1)
        object.__setattr__(self, "num_actors", count)
        object.__setattr__(self, "retries", checks.integer("retries", self.retries))
        if not isinstance(self.actor_options, Mapping | None):
            raise OptionTypeError(f"actor_options must be a dict, not {self.actor_options!r}.")
        for name in self.actor_options or ():
            if name in _OURS:
                raise OptionError(f"actor_options cannot set {name}: {_OURS[name]}.")
