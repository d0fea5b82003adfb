"""All checks by name. As a script it runs them on a rank of a job, and notes those that pass.

Arguments: a folder, and optionally text that the names must contain.
"""

import gc
import sys
import warnings
from pathlib import Path

import torch.distributed

from tests.frameworks import accelerate_checks, lightning_checks, trainer_checks

MODULES = {
    "accelerate": accelerate_checks,
    "trainer": trainer_checks,
    "lightning": lightning_checks,
}
CHECKS = {
    f"{framework}: {name}": check
    for framework, module in MODULES.items()
    for name, check in module.CHECKS.items()
}
ON_TWO_RANKS = CHECKS | {"refusals": accelerate_checks.what_two_ranks_cannot_do_is_refused}


def main(folder, part=""):
    warnings.filterwarnings("error", ".*al.DataLoader")
    gc.freeze()  # each Trainer collects garbage, which takes half a second otherwise
    torch.distributed.init_process_group("gloo")
    for number, (name, check) in enumerate(ON_TWO_RANKS.items()):
        if part in name:
            print("Checking", name, flush=True)
            check(Path(folder, str(number)))
            torch.distributed.barrier()
            Path(folder, f"{number}.passed").touch()


if __name__ == "__main__":
    main(*sys.argv[1:])
