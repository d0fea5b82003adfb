"""Whether the program uses Hugging Face's Accelerate. Asking does not import it."""

import sys


def has_accelerator() -> bool:
    """Whether an `Accelerator` has been made."""
    return _is_set_up("AcceleratorState")


def has_accelerate_ranks() -> bool:
    """Whether Accelerate has set up the ranks, as `TrainingArguments` does before a `Trainer`."""
    return _is_set_up("PartialState")


def _is_set_up(name: str) -> bool:
    state = getattr(sys.modules.get("accelerate.state"), name, None)
    return bool(getattr(state, "_shared_state", None))
