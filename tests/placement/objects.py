"""Subclasses of the kinds that users have."""

import numpy as np
import torch


class Boxes(torch.Tensor):
    """Like torchvision's `tv_tensors`, of which any operation gives a plain tensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl


class Measured(np.ndarray):
    """It has no `__array_finalize__`, so NumPy's copies lose its attributes."""


def boxes(values, canvas=(8, 8)):
    made = (values if torch.is_tensor(values) else torch.tensor(values)).as_subclass(Boxes)
    made.canvas = canvas
    return made


def measured(values, canvas=(8, 8)):
    made = np.asarray(values).view(Measured)
    made.canvas = canvas
    return made


def described(value):
    return type(value), vars(value), value.tolist()


def images(*shape):
    """A channels-last tensor whose values all differ."""
    layout = torch.channels_last if len(shape) == 4 else torch.channels_last_3d
    return torch.arange(float(np.prod(shape))).reshape(shape).contiguous(memory_format=layout)
