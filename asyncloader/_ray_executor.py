"""The settings of the Ray executor."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from asyncloader import _checks
from asyncloader._errors import OptionError, OptionTypeError


@dataclass(frozen=True)
class RayExecutor:
    """An `executor` that fetches, transforms and collates on the actors of a Ray cluster.

    The batches are those of threads. Call `ray.init()` first; each loader starts its own actors.

    Args:
        num_actors: By default the loader's `num_workers`, or else this machine's cores.
        retries: How often a batch is tried again after its actor died.
        actor_options: For `ray.remote`, such as `num_cpus` (1 by default) or `resources`.
    """

    num_actors: int | None = None
    _: KW_ONLY
    retries: int = 3
    actor_options: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.num_actors is not None:
            count = _checks.integer("num_actors", self.num_actors, minimum=1)
            object.__setattr__(self, "num_actors", count)
        object.__setattr__(self, "retries", _checks.integer("retries", self.retries))
        if not isinstance(self.actor_options, Mapping | None):
            raise OptionTypeError(f"actor_options must be a dict, not {self.actor_options!r}.")
        if ours := {"max_concurrency", "max_task_retries"} & set(self.actor_options or ()):
            raise OptionError(
                f"actor_options cannot set {min(ours)}: an actor loads one batch at a time, and "
                "retries= says how often."
            )
