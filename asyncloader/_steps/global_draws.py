"""Telling the user that their code draws from a global random generator on our threads."""

import pickle
import sys
from dataclasses import replace
from typing import Any

import numpy as np

from asyncloader._engine.job import Job, Step
from asyncloader._util.exceptions import warn


class GlobalDrawCheck:
    """Watches a loader's first batch. The consumer waits for that one, and so draws nothing."""

    def __init__(self) -> None:
        self._checked = False
        self._warned = False

    def watching(self, steps: list[Step]) -> list[Step]:
        if self._checked:
            return steps
        return [self._watch(s) if s.user_code and s.runs_on == "threads" else s for s in steps]

    def _watch(self, step: Step) -> Step:
        def run(job: Job[Any]) -> Any:
            if job.number or self._warned:
                return step.run(job)
            self._checked, before = True, _states()
            value = step.run(job)
            if moved := [name for name, now in _states().items() if before.get(name, now) != now]:
                self._warned = True
                warn(
                    f"Code in the {step.stage} stage draws from the global generator of "
                    f"{' and '.join(moved)} on one of the loader's threads. If the model or "
                    "another thread draws from it too, runs with the same seed will differ. Draw "
                    'from al.rng() instead, or pass executor="process", whose workers are seeded '
                    "for each batch. Wrap torchvision's transforms in al.transforms.Torchvision."
                )
            return value

        return replace(step, run=run)


def _states() -> dict[str, bytes]:
    """Not that of `random`: models do not use it, and libraries do, to spread their retries."""
    states = {"np.random": pickle.dumps(np.random.get_state(legacy=False))}
    if generator := getattr(sys.modules.get("torch"), "default_generator", None):
        states["torch"] = generator.get_state().numpy().tobytes()
    return states
