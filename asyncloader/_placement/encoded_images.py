"""Fields of images that are still encoded when their batch is placed."""

from collections.abc import Collection
from typing import Any

import numpy as np

from asyncloader._codecs.images.encoded import EncodedImage, images_in
from asyncloader._codecs.undecodable import Undecodable
from asyncloader._placement.cuda.image_copy import EncodedField
from asyncloader.errors import CollateError, DataError


class BadImages(DataError):
    """Files that neither decoder can read, found only in the transfer stage. It names the first."""

    errors: dict[int, Undecodable]  # by row


def field_of(leaf: Any) -> EncodedField | None:
    """What a leaf will be when it is decoded. None unless it holds encoded images."""
    if not (images := images_in(leaf)):
        return None
    first = next(image for image in images if type(image) is EncodedImage)
    expected = first.shape, first.size
    for image in images:
        if type(image) is not EncodedImage or (image.shape, image.size) != expected:
            raise CollateError(
                f"One field holds both {first!r} and {image!r:.80}. Give all its images "
                'decoder="cuda", one size and one layout.'
            )
    return EncodedField((len(images), *first.shape) if images is leaf else first.shape, np.uint8)


def overwrite_rows(leaves: list[Any], bad: Collection[int], count: int, *, in_place: bool) -> None:
    """Copy good rows over the bad ones, or else move them to the front. There must be one."""
    good = [row for row in range(count) if row not in bad]
    if in_place:
        rows = [good[row % len(good)] if row in bad else row for row in range(count)]
    else:
        rows = good + good[:1] * len(bad)
    for leaf in leaves:
        leaf[:] = [leaf[row] for row in rows] if type(leaf) is list else leaf[rows]
