"""A user's document as arrays of ids and labels."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from asyncloader._util import dtypes
from asyncloader._util.dtypes import Array
from asyncloader.errors import DataError

_LOSS_MASKS = ("completion_mask", "assistant_masks")  # of TRL, and of a chat template


class Document(NamedTuple):
    ids: Array
    labels: Array | None  # None where the ids are the labels


def parse(sample: Any, name: Callable[[], str]) -> Document:
    """Check a document. `name` gives what a message calls it."""
    if not isinstance(sample, Mapping):
        return Document(_integers(sample, "it", name), None)
    if "input_ids" not in sample:
        raise DataError(
            f'Pack cannot read {name()}: it has the keys {list(sample)!r:.200}, but no "input_ids".'
            " Tokenise the documents with .map(), or take the field that holds the ids."
        )
    ids, labels = _integers(sample["input_ids"], '"input_ids"', name), sample.get("labels")
    if labels is not None and len(labels := _integers(labels, '"labels"', name)) != len(ids):
        raise DataError(
            f"Pack cannot read {name()}: it has {len(ids)} input_ids but {len(labels)} labels. "
            "Give each token its own label, unshifted, or -100."
        )
    for key in _LOSS_MASKS if labels is None else ():
        if _has_zeros(sample.get(key)):
            raise DataError(
                f"Pack cannot read {name()}: its {key} has zeros, but only labels keep a token out "
                'of the loss. Give it "labels" that are -100 there.'
            )
    if _has_zeros(sample.get("attention_mask")):
        raise DataError(
            f"Pack cannot read {name()}: its attention_mask has zeros, so its padding would be "
            "packed as text. Tokenise without padding."
        )
    return Document(ids, labels)


def _has_zeros(mask: Any) -> bool:
    return mask is not None and not (all(mask) if type(mask) is list else np.asarray(mask).all())


def _integers(value: Any, field: str, name: Callable[[], str]) -> Array:
    try:
        array = dtypes.from_tensor(value) if dtypes.is_tensor(value) else np.asarray(value)
    except ValueError:  # The lists are ragged.
        array = np.array(None)
    if array.dtype.kind == "u" and array.itemsize == 8 and array.max(initial=0) >= 2**63:
        raise DataError(
            f"Pack cannot read {name()}: {field} has {array.max()}, which is past int64."
        )
    if array.ndim == 1 and (array.dtype.kind in "iu" or not array.size):
        return array
    found = f"{array.dtype} of shape {array.shape}" if array.ndim else f"{value!r:.80}"
    raise DataError(
        f"Pack cannot read {name()}: {field} is {found}, not integers along one axis. A document "
        'is a list, array or tensor of ids, or a mapping with "input_ids" and perhaps "labels".'
    )
